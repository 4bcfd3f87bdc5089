"""Works out from one process's calls which of its ops are sure to be over before which others.

Each stream, each communicator and the host has a vector clock. The clocks follow from the calls
alone, and not from how long anything took, so they are the same in every run.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Hashable
from typing import Any, NamedTuple

from npu_async.events import derived, graphs, inputs
from npu_async.events.base import Event
from npu_async.settings.environment import Settings, read_settings

# A lane is a device and one of its streams. The streams of communicators are numbered downwards
# from -1, so that they never meet the program's.
Lane = tuple[int, int]
Clock = dict[Lane, int]  # each lane's latest tick that is sure to be over
HOST: Lane = (-1, -1)


class Place(NamedTuple):
    """An op's place in the order."""

    lane: Lane
    clock: Clock

    @property
    def tick(self) -> int:
        return self.clock[self.lane]

    def is_before(self, clock: Clock) -> bool:
        """Return whether the op is sure to be over by the time that the clock stands for."""
        return self.lane != HOST and self.tick <= clock.get(self.lane, 0)


def lane_of(call: Event) -> Lane:
    return call.device or 0, call.stream or 0


def join(clock: Clock, other: Clock) -> None:
    """Advance a clock, in place, to all that the other has reached."""
    for lane, tick in other.items():
        if tick > clock.get(lane, 0):
            clock[lane] = tick


class Order:
    """Keeps the clocks of one process, whose events it is fed."""

    def __init__(self, settings: Settings, next_tick: Callable[[], int] | None = None) -> None:
        """Take ticks from `next_tick`, which must give ever larger numbers."""
        self.host: Clock = {}
        self.places: dict[int, Place] = {}  # by op
        self.groups: dict[Lane, str] = {}  # whose works run on each communicator's lane
        self._settings = settings
        self._next_tick = next_tick or itertools.count(1).__next__
        self._lanes: defaultdict[Lane, Clock] = defaultdict(dict)
        self._work_lanes: dict[Hashable, Lane] = {}
        self._buffer_names: dict[str | None, str | None] = {}  # by group
        self._shown_streams: dict[tuple[int | None, str | None], int] = {}  # by device and group
        self._barriers: set[int] = set()
        self._spare_records: dict[int, Clock] = {}  # by external event
        # The lanes that wait for an external event whose record has yet to be issued.
        self._unrecorded_waits: dict[int, list[Lane]] = {}
        self.releasing_lanes: set[Lane] = set()  # that the records for such waits were behind
        self._asked: Event | None = None  # the latest call whose answer matters
        self._handlers: dict[type, Callable[[Any], object]] = {
            inputs.LaunchCall: self._place_op,
            inputs.RecordEvent: self._place_op,
            inputs.ShareStorage: self._place_op,
            inputs.Launches: self._note_lane,
            inputs.NewGroup: self._new_group,
            inputs.Collective: self._collective,
            inputs.WaitEvent: self._wait,
            inputs.WaitWork: self._wait_work,
            graphs.RecordExternal: self._record_external,
            graphs.WaitExternal: self._wait_external,
            inputs.AwaitLaunch: self._host_waits,
            inputs.SynchronizeEvent: self._host_waits,
            inputs.Synchronize: self._synchronize,
            inputs.QueryEvent: self._ask,
            inputs.QueryWork: self._ask,
            inputs.QueryStream: self._ask,
            inputs.GetGroupStream: self._ask,
            derived.HostReturned: self._answer,
            inputs.EmptyCache: lambda _: self.drain(None),
            inputs.DestroyGroup: self._drain_group,
            inputs.AbortComms: self._drain_group,
            inputs.ReinitGroup: self._drain_group,
            # A fault or a stop ends all that is on the device, and what follows it is dropped.
            derived.DeviceFailed: self._drain_device,
            inputs.StopDevice: self._drain_device,
            derived.DeviceStopped: self._drain_device,
            inputs.RestartDevice: self._drain_device,
            derived.DeviceRestarted: self._drain_device,
            derived.WorkEnded: self._work_ended,
            inputs.ProcessStart: self._set_environment,
            inputs.SetEnvironment: self._set_environment,
        }

    def feed(self, event: Event) -> None:
        if handler := self._handlers.get(type(event)):
            handler(event)

    def next_on(self, lane: Lane, *after: Clock) -> Place:
        """Return the place of a new op on the lane, behind the host and the given clocks."""
        clock = self._lanes[lane]
        for other in (self.host, *after):
            join(clock, other)
        clock[lane] = self._next_tick()
        return Place(lane, dict(clock))

    def hold_back(self, lane: Lane, after: Clock) -> Place:
        """Make a stream's later ops wait."""
        return self.next_on(lane, after)

    def place_work(self, op: int, place: Place) -> None:
        """Remember a collective's place."""
        self.places[op] = place

    def advance_host(self, clock: Clock) -> None:
        """Note that the host has waited for all that the clock has reached."""
        join(self.host, clock)

    @property
    def awaits_a_record(self) -> bool:
        """Whether a call that has yet to come will order ops that have been issued already."""
        return bool(self._unrecorded_waits)

    def now(self) -> int:
        """Return a tick that is later than that of every op so far."""
        return self._next_tick()

    def follows_all(self, op: int) -> bool:
        """Return whether an op comes after every work so far."""
        clock = self.places[op].clock
        return all(self._lanes[lane][lane] <= clock.get(lane, 0) for lane in self.groups)

    def forget_reached(self, but: Container[int] = ()) -> None:
        """Forget the ops that the host has waited for, since a wait for one changes nothing."""
        self.places = {
            op: place
            for op, place in self.places.items()
            if op in but or not place.is_before(self.host)
        }

    def drain(self, device: int | None) -> None:
        """Let the host wait for one device, or for all."""
        self._drain([(index, stream) for index, stream in self._lanes if device in (None, index)])

    def _drain(self, lanes: list[Lane]) -> None:
        """Let the host wait for all that has been issued on these lanes."""
        reached = dict.fromkeys(lanes, self._next_tick())
        for lane in lanes:
            join(reached, self._lanes[lane])
        self.advance_host(reached)

    def _drain_device(self, event: Event) -> None:
        self.drain(event.device)
        self._unrecorded_waits.clear()

    def _drain_group(self, call: inputs.Call) -> None:
        self._drain([lane for lane, group in self.groups.items() if call.group in (None, group)])

    def _clock_of(self, op: int) -> Clock:
        return self.places[op].clock if op in self.places else {}

    def _set_environment(self, call: inputs.SetEnvironment | inputs.ProcessStart) -> None:
        self._settings = read_settings(call.env)

    def _place_op(self, call: inputs.LaunchCall | inputs.RecordEvent) -> None:
        """Give an op the next place on its stream."""
        self.places[call.op] = self.next_on(lane_of(call))

    def _note_lane(self, call: inputs.Launches) -> None:
        """Give a stream a clock, so that a wait for its device covers the ops that were counted."""
        self._lanes.setdefault(lane_of(call), {})

    def _new_group(self, call: inputs.NewGroup) -> None:
        self._buffer_names[call.group] = call.buffer_name

    def _work_lane(self, call: inputs.Collective) -> Lane:
        """Return the lane of the stream that the group queues this work on."""
        is_of_a_pair = call.name in ("send", "recv") and self._settings.p2p_communicators
        peers = call.peers if is_of_a_pair else ()
        key = call.device, self._buffer_names.get(call.group) or (call.group, peers)
        if key not in self._work_lanes:
            lane = self._work_lanes[key] = call.device or 0, -1 - len(self._work_lanes)
            self.groups[lane] = call.group or ""
        return self._work_lanes[key]

    def _collective(self, call: inputs.Collective) -> None:
        """Place a collective on its communicator's lane, behind the current stream."""
        lane, after = self._work_lane(call), [self.next_on(lane_of(call)).clock]
        device, _ = lane
        # A program that has asked for the group's stream may queue on it, or wait for it.
        shown = self._shown_streams.get((call.device, call.group))
        if shown is not None:
            after.append(self.next_on((device, shown)).clock)
        place = self.next_on(lane, *after)
        self.place_work(call.op, place)
        if shown is not None:
            self.hold_back((device, shown), place.clock)
        if call.name == "barrier":
            self._barriers.add(call.op)

    def _work_ended(self, ended: derived.WorkEnded) -> None:
        """Count a work that has failed as over, since it touches no bytes any more."""
        if ended.state != "completed" and (place := self.places.get(ended.op)):
            self.advance_host({place.lane: place.tick})

    def _wait(self, call: inputs.CallOnOp) -> None:
        """Make the call's stream wait for the op that the call names."""
        self.hold_back(lane_of(call), self._clock_of(call.target))

    def _wait_work(self, call: inputs.WaitWork) -> None:
        """Order a stream, and for a barrier or a blocking wait the host too, behind a work."""
        self._wait(call)
        if call.target in self._barriers:
            self.drain(call.device)
        elif call.host or self._settings.blocking_wait:
            self._host_waits(call)

    def _record_external(self, call: graphs.RecordExternal) -> None:
        """Give a record to the oldest wait that lacks one, or keep it for the next."""
        if call.is_captured:
            return
        clock = self.next_on(lane_of(call)).clock
        if (waiters := self._unrecorded_waits.get(call.external)) is None:
            self._spare_records[call.external] = clock
            return
        waiter = waiters.pop(0)
        if not waiters:
            del self._unrecorded_waits[call.external]
        known = self.next_on(waiter).clock
        self.releasing_lanes |= {lane for lane, tick in clock.items() if tick > known.get(lane, 0)}
        self.hold_back(waiter, clock)

    def _wait_external(self, call: graphs.WaitExternal) -> None:
        if call.is_captured:
            return
        if call.external in self._spare_records:
            self.hold_back(lane_of(call), self._spare_records.pop(call.external))
            return
        if not self._unrecorded_waits:
            self.releasing_lanes = set()
        self._unrecorded_waits.setdefault(call.external, []).append(lane_of(call))

    def _host_waits(self, call: inputs.CallOnOp) -> None:
        self.advance_host(self._clock_of(call.target))

    def _synchronize(self, call: inputs.Synchronize) -> None:
        if call.at_exit:
            self.drain(None)
        elif call.stream is None:
            self.drain(call.device)
        elif not call.within_op:
            self._drain([lane_of(call)])

    def _ask(self, call: inputs.Call) -> None:
        """Remember a query, which orders something only if its answer says so."""
        self._asked = call

    def _answer(self, returned: derived.HostReturned) -> None:
        """Order the host behind what a query has found to be over, or note a group's stream."""
        call = self._asked
        if call is None or returned.cause != call.seq:
            return
        if isinstance(call, inputs.GetGroupStream):
            self._show_stream(call, int(returned.value))
        elif returned.value and isinstance(call, inputs.CallOnOp):
            self._host_waits(call)
        elif returned.value:
            self._drain([lane_of(call)])

    def _show_stream(self, call: inputs.GetGroupStream, stream: int) -> None:
        """Note that the program knows a group's stream, which so far holds the group's works."""
        self._shown_streams[call.device, call.group] = stream
        for lane, group in self.groups.items():
            if group == call.group:
                device, _ = lane
                self.hold_back((device, stream), self._lanes[lane])
