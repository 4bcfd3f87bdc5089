"""Makes a fault's error, and the stop that follows, land at the same call on every run.

Each rank counts its ops from the fault's point as its own counts give it. The faulty rank's stream
is held until its host has issued enough of them, and then its host until the fault has struck.
Every other host is held after its own number of ops, unless it blocks before. The error is raised,
and a stop begins, only once the whole job is at rest. So whatever the program does about the fault
finds each rank at a place that real time has no part in.
"""

import threading
import time
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple

from npu_async.device.ops import Kernel, Op
from npu_async.dropin.job import wire
from npu_async.dropin.process.core_thread import CoreThread, Request
from npu_async.dropin.process.rest import Rest
from npu_async.dropin.process.stream_hold import StreamHold
from npu_async.events import inputs
from npu_async.events.inputs import STEP
from npu_async.faults.fault import SLOWDOWNS, Fault, is_for_role
from npu_async.faults.landing import LATE, ops_until_landing, seeded_landing
from npu_async.faults.plan import Armed
from npu_async.hccl.work import Work
from npu_async.runtime.injector import HOST_KINDS
from npu_async.settings.real_time import LIMITS

_SILENT_KINDS = ("bitflip", "delay")  # no stop follows them
_QUERIES = (inputs.QueryEvent, inputs.QueryStream, inputs.QueryWork)


def _has_a_landing(fault: Fault) -> bool:
    return fault.at is None and fault.call is None and fault.kind not in SLOWDOWNS


@dataclass(eq=False)
class _Landing:
    """How far this process has come towards the landing of one fault."""

    armed: Armed
    counts: str  # the schedule, as `landing=` gives it
    is_reached: bool = False  # the fault's step, op or collective
    point: int | None = None  # the number of the op that carries the fault, or would on this rank
    carrier: Op | None = None
    hold: StreamHold | None = None


class _HostHold(NamedTuple):
    """The landing for which a host is held."""

    landing: _Landing
    carrier: Op | None  # on the faulty rank, which is held only until the fault has struck


class _AtAnOp(Request):
    """Shows the landings an op, and holds its host if they say so."""

    def __init__(
        self,
        rest: Rest,
        see_op: Callable[[], _HostHold | None],
        may_go_on: Callable[[_HostHold, bool], bool],
    ) -> None:
        """`may_go_on` is also told whether the job has been at rest for too long."""
        super().__init__()
        self._rest, self._see_op, self._may_go_on = rest, see_op, may_go_on
        self._hold: _HostHold | None = None

    def begin(self) -> None:
        self._hold = self._see_op()
        if self._hold is not None:
            self._rest.ask(self, LIMITS.landing_hold)

    def is_over(self) -> bool:
        if self._hold and not self._may_go_on(self._hold, self._rest.has_waited(self)):
            return False
        self._rest.withdraw(self)
        return True


class _UntilAtRest(Request):
    """Holds a thread until the whole job is at rest, or a limit in real time is up."""

    def __init__(self, rest: Rest, then: Callable[[bool], None], is_a_wait: bool = True) -> None:
        """`then` runs just before the thread goes on, and is told whether the job is at rest."""
        super().__init__(is_a_wait)
        self._rest, self._then = rest, then

    def begin(self) -> None:
        self._rest.ask(self, 0)

    def is_over(self) -> bool:
        is_at_rest = self._rest.has_waited(self)
        if not is_at_rest and time.monotonic() - self.began < LIMITS.landing_wait:
            return False
        self._then(is_at_rest)
        self._rest.withdraw(self)
        return True


class Landings:
    """Holds a process's host and streams as the schedules of the job's faults say.

    The program's threads call the methods of a `Pacer`. All else runs on the core's thread.
    """

    def __init__(
        self,
        core: CoreThread,
        rest: Rest,
        fired: Container[int],
        send: Callable[[wire.Reached], None],
    ) -> None:
        self._core, self._rest, self._send = core, rest, send
        self._process = process = core.process
        self._unrun_steps: list[Op] = []
        self._landings = [
            _Landing(armed, armed.fault.landing or seeded_landing(process.job.seed, armed.number))
            for waiting in process.job.plan.waiting.values()
            for armed in waiting
            if armed.number not in fired and _has_a_landing(armed.fault)
        ]
        self._has_schedule = bool(self._landings)
        self._raised: set[int] = set()  # the device errors that the program has got, by event

    def before(self, call: inputs.Call) -> None:
        """Hold a stop until the job is at rest, and an op until its landings let it go."""
        if type(call) is inputs.StopDevice:
            # Another thread's stop is no wait of the program, which runs on beside it.
            is_main = threading.current_thread() is threading.main_thread()
            self._core.ask(_UntilAtRest(self._rest, self._before_stop, is_a_wait=is_main))
        elif self._landings and call.is_an_op:
            self._core.ask(_AtAnOp(self._rest, lambda: self._before_op(call), self._may_go_on))

    def after(self, call: inputs.Call, result: Any) -> None:
        """Note a poll that has failed, or hold the faulty host once it has issued enough ops."""
        if type(call) in _QUERIES and not result:
            self._rest.note_poll()
        elif self._landings and call.is_an_op:
            self._core.ask(_AtAnOp(self._rest, lambda: self._after_op(result), self._may_go_on))

    def before_raising(self) -> None:
        """Hold the first raise of a device's error until the job is at rest."""
        if self._has_schedule and self._unraised_errors():
            self._core.ask(_UntilAtRest(self._rest, self._before_error))

    def free_launches(self) -> int:
        """Return how many ops may pass the gate before a landing has to see one."""
        counts, injector = [LATE], self._process.injector
        for landing in self._in_play():
            if landing.point is not None:
                counts.append(0 if self._is_own(landing) else self._ops_left(landing))
            elif (due := injector.launch_of(landing.armed)) and not landing.is_reached:
                counts.append(due - 1 - injector.counts[Kernel])
        return max(0, min(counts))

    def on_settled(self) -> None:
        """Release the streams whose hosts can issue no more, and finish the fired landings."""
        for landing in tuple(filter(self._is_own, self._landings)):
            if landing.hold and self._rest.has_waited(self) and not self._rest.program_waits:
                decided = f"{landing.armed.fault} struck before its host had issued enough ops"
                self._note_limit("landing_hold", decided)
            if self._rest.program_waits or self._rest.has_waited(self):
                self._release(landing)
            is_failing = landing.armed.fault.kind == "link" and self._process.device.is_healthy
            if self._has_fired(landing) and not (is_failing and landing.carrier is None):
                self._finish(landing)
        if any(landing.hold for landing in self._landings):
            self._rest.ask(self, LIMITS.landing_hold)
        else:
            self._rest.withdraw(self)

    def _in_play(self) -> list[_Landing]:
        """Return the landings that may still hold this process."""
        return list(filter(self._needs_timing, self._landings))

    def _needs_timing(self, landing: _Landing) -> bool:
        """Return whether a fault rides on one of this rank's ops, or may bring it a stop."""
        untimed_kinds = HOST_KINDS if self._is_own(landing) else _SILENT_KINDS
        fault = landing.armed.fault
        return fault.kind not in untimed_kinds and is_for_role(fault, self._process.log.role)

    def _is_own(self, landing: _Landing) -> bool:
        """Return whether the fault is this rank's."""
        fault, log = landing.armed.fault, self._process.log
        return fault.rank == log.rank and is_for_role(fault, log.role)

    def _has_fired(self, landing: _Landing) -> bool:
        return landing.armed not in self._process.job.plan.waiting[landing.armed.fault.rank]

    def _ops_left(self, landing: _Landing) -> int:
        """Return how many more ops this rank issues before the fault lands."""
        assert landing.point is not None
        wanted = ops_until_landing(landing.counts, self._process.log.rank, landing.armed.fault.rank)
        return landing.point + wanted - self._core.ops

    def _is_its_point(self, landing: _Landing, call: inputs.Call) -> bool:
        """Return whether this op carries the fault, or would if the fault were this rank's."""
        fault, injector = landing.armed.fault, self._process.injector
        is_collective = type(call) is inputs.Collective
        if fault.step is not None and getattr(call, "name", None) == STEP:
            self._unrun_steps = [step for step in self._unrun_steps if not step.has_run]
            landing.is_reached |= injector.steps + len(self._unrun_steps) + 1 >= fault.step
        elif count := fault.collective if is_collective else injector.launch_of(landing.armed):
            landing.is_reached |= injector.counts[Work if is_collective else Kernel] + 1 >= count
        needs_collective = landing.armed.waits_for_collective or fault.kind == "link"
        return landing.is_reached and (is_collective or not needs_collective)

    def _before_op(self, call: inputs.Call) -> _HostHold | None:
        """Note the points that this op is, and hold a host that has had its ops since another's."""
        if not self._process.device_at(call.device).is_healthy:
            return None
        hold = None
        for landing in self._in_play():
            if landing.point is None:
                if self._is_its_point(landing, call):
                    landing.point = self._core.ops + 1
                    if self._is_own(landing) and self._ops_left(landing) > 1:
                        landing.hold = StreamHold(self._process, call.device, call.stream)
            elif not self._is_own(landing) and self._ops_left(landing) <= 0:
                hold = _HostHold(landing, carrier=None)
        return hold

    def _after_op(self, op: Op) -> _HostHold | None:
        """Once the faulty rank has issued enough ops, release its stream and hold its host."""
        if op.name == STEP:
            self._unrun_steps.append(op)
        hold = None
        for landing in filter(self._is_own, self._in_play()):
            if landing.point is not None:
                landing.carrier = landing.carrier or op
                if self._ops_left(landing) <= 0:
                    self._release(landing)
                    hold = _HostHold(landing, landing.carrier)
        return hold

    def _may_go_on(self, hold: _HostHold, has_waited_too_long: bool) -> bool:
        """Return whether a held host is let go: by the fault, by a stop, or by the limit."""
        landing, devices = hold.landing, self._process.devices.values()
        if self._has_struck(hold) or not all(device.is_healthy for device in devices):
            if self._is_own(landing) and not self._has_fired(landing):
                landing.is_reached, landing.point, landing.carrier = False, None, None
            return True
        if has_waited_too_long:
            if not (self._is_own(landing) and self._has_fired(landing)):
                why = "its stream did not reach the fault" if hold.carrier else "no stop came"
                decided = f"its host was not held for {landing.armed.fault}, as {why}"
                self._note_limit("landing_hold", decided)
            self._drop(landing)
        return has_waited_too_long

    def _has_struck(self, hold: _HostHold) -> bool:
        """Return whether this rank's own fault has had its effect on the device."""
        if hold.carrier is None:
            return False
        # A link fails the device only once the communicator has heard of both.
        is_link = hold.landing.armed.fault.kind == "link"
        return hold.carrier.done or (self._has_fired(hold.landing) and not is_link)

    def _unraised_errors(self) -> set[int]:
        """Return the events of the device errors that the program has yet to get."""
        devices = tuple(self._process.devices.values())
        errors = (device.error for device in devices if device.stopped is None)
        return {error.event.seq for error in errors if error is not None} - self._raised

    def _before_error(self, is_at_rest: bool) -> None:
        """Count the errors so far as raised."""
        if not is_at_rest:
            self._note_unrest("error")
        self._raised.update(self._unraised_errors())

    def _before_stop(self, is_at_rest: bool) -> None:
        """Finish the landing of each fault that has fired anywhere in the job."""
        if not is_at_rest:
            self._note_unrest("stop")
        for landing in tuple(self._landings):
            if landing.armed.number in self._rest.fired:
                self._finish(landing)

    def _note_unrest(self, what: str) -> None:
        """Log that an error or a stop goes ahead although the job is not at rest."""
        decided = f"a rank kept computing, so where the {what} lands depends on real time"
        self._note_limit("landing_wait", decided)

    @staticmethod
    def _release(landing: _Landing) -> None:
        """Let the landing's stream run, if it is held."""
        hold, landing.hold = landing.hold, None
        if hold is not None:
            hold.release()

    def _drop(self, landing: _Landing) -> None:
        """Stop timing a fault."""
        self._release(landing)
        self._landings = [other for other in self._landings if other is not landing]

    def _finish(self, landing: _Landing) -> None:
        """Log how many ops after its point a fault has landed, and stop timing it."""
        if landing in self._in_play() and self._process.ended is None:
            ops = None if landing.point is None else self._core.ops - landing.point
            self._process.call(inputs.Landed(landing.armed.number, ops))
        self._drop(landing)

    def _note_limit(self, limit: str, decided: str) -> None:
        """Log what a field of `RealTimeLimits` has decided."""
        if self._process.ended is None:
            self._send(wire.Reached(limit, decided))
