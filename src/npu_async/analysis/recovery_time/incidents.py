"""Reads from a log what each rank did between a fault and its first good collective."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from npu_async.analysis.explain.result import Timer
from npu_async.analysis.recovery_time.processes import FollowedProcess, Stretch
from npu_async.analysis.recovery_time.signs import Sign, Signs
from npu_async.events import derived, inputs
from npu_async.events.base import Event, RunStart
from npu_async.faults.fault import SLOWDOWNS, Fault

# A job can live with these, so one that it never notices is no incident.
_BEARABLE = ("bitflip", "delay", "oom", *SLOWDOWNS)
Mark = Literal[
    "killed", "ended", "stopped", "reinitialised", "cleared", "restarted", "replaced", "recovered"
]


class DriverCall(NamedTuple):
    """A recovery call, or its first part. The core's timers are exact, so its length is too."""

    name: str
    length_ns: int


Act = Mark | DriverCall | Timer | inputs.OwnWait


@dataclass
class Incident:
    """A fault, any others that fired before the job had restarted, and what each rank then did."""

    faults: list[Fault] = field(default_factory=list)
    first_sign: Sign | None = None
    noticed_after: list[inputs.OwnWait] = field(default_factory=list)  # by that sign's process
    acts: dict[int, list[Act]] = field(default_factory=dict)  # by rank
    before: dict[int, Stretch] = field(default_factory=dict)  # in which the fault met each rank
    after: dict[int, Stretch] = field(default_factory=dict)  # in which each had a good collective

    @property
    def fault(self) -> Fault:
        """The fault from which the stages are timed."""
        grave = (fault for fault in self.faults if fault.kind not in _BEARABLE)
        return next(grave, self.faults[-1])

    @property
    def matters(self) -> bool:
        return self.first_sign is not None or self.fault.kind not in _BEARABLE

    @property
    def is_over(self) -> bool:
        return bool(self.acts) and all("recovered" in acts for acts in self.acts.values())

    def has_mark(self, mark: Mark) -> bool:
        return any(mark in acts for acts in self.acts.values())


class IncidentReader:
    """Is fed a log's events. It keeps nothing of a job that has values, or no faults."""

    def __init__(self) -> None:
        self.run: RunStart | None = None  # only if it goes by shapes
        self.incidents: list[Incident] = []
        self._unfired = 0
        self._has_ended = False
        self._signs = Signs()
        self._processes: dict[tuple[int | None, int | None], FollowedProcess] = {}
        self._latest: dict[int, FollowedProcess] = {}  # by rank
        self._open: Incident | None = None
        self._fault_ns = 0  # on the log's clock, as is the next
        self._open_calls: dict[int, tuple[str, int]] = {}  # by rank: a name, and since when
        self._new_works: dict[int, set[int]] = {}  # by rank, since its latest sign

    def feed(self, event: Event) -> None:
        """Take the log's next event."""
        if isinstance(event, RunStart) and event.settings.shapes_only:
            self.run = event
        elif self.run is not None and isinstance(event, inputs.FaultArmed):
            self._unfired += 1
        elif (self._unfired or self.incidents) and not self._has_ended:
            self._follow(event)

    def _follow(self, event: Event) -> None:
        if isinstance(event, inputs.RunAbort):
            self._abort()
        elif isinstance(event, inputs.ProcessStart):
            self._start(event)
        elif (process := self._processes.get((event.rank, event.attempt))) is not None:
            if not event._routine and (self.incidents or type(event) is derived.FaultInjected):
                self._see_rare(process, event)
            else:
                self._see_routine(process, event)
            process.feed(event)

    def _abort(self) -> None:
        """Stop reading, since the processes' ends are no part of a recovery from here on."""
        self._has_ended = True
        if self._open is not None:
            for rank in self._latest:
                self._open.acts.setdefault(rank, [])

    def _start(self, start: inputs.ProcessStart) -> None:
        assert self.run is not None
        if start.was is not None and (process := self._processes.pop(start.was, None)):
            if self._latest.get(process.rank) is process:
                del self._latest[process.rank]
            process.rename(start)
        else:
            process = FollowedProcess(self.run, start)
        former = self._latest.get(process.rank)
        self._processes[start.rank, start.attempt] = self._latest[process.rank] = process
        if former is not None and former.has_ended:
            if self._open is not None and process.rank not in self._open.acts:
                self._add(process, "ended")  # It had finished before the fault showed.
            self._add(process, "replaced")
            self._new_works[process.rank] = set()

    def _see_rare(self, process: FollowedProcess, event: Event) -> None:
        if (sign := self._signs.of(event)) and not process.is_down:
            self._go_down(process, sign)
        match event:
            case derived.FaultInjected():
                self._inject(event)
            case inputs.ReinitGroup():  # No event says when it returns.
                self._add(process, "reinitialised")
            case inputs.ControlCall():
                self._open_calls[process.rank] = _name_of(event), event.t_ns
            case derived.UceChecked():
                self._end_call(process, event)
            case derived.HostRaised(call=name) if self._is_in_call(process, name):
                self._end_call(process, event)
            case derived.DeviceStopped():
                self._end_call(process, event)
                self._add(process, "stopped")
            case derived.WorkmetaCleared():
                if name_of_call := self._end_call(process, event):
                    self._open_calls[process.rank] = name_of_call, event.t_ns
                self._add(process, "cleared")
            case derived.DeviceRestarted():
                self._end_call(process, event)
                self._add(process, "restarted")
                process.restart()
            case derived.RankDied() if not process.has_ended:
                process.has_ended = process.is_down = True
                self._add(process, "killed" if event.reason == "killed" else "ended")

    def _see_routine(self, process: FollowedProcess, event: Event) -> None:
        works = self._new_works.get(process.rank)
        match event:
            case inputs.OwnWait():
                is_training_again = bool(works) and not process.is_down
                if event.t_ns - event.ago_ns >= self._fault_ns and not is_training_again:
                    self._add(process, event)
            case inputs.Collective() if works is not None:
                works.add(event.op)
            case derived.CommCreated() if works is not None:
                process.stretch.has_connected = True
            case derived.WorkEnded(state="completed") if works and event.op in works:
                self._recover(process)
            case inputs.ProgramEnd(error=str()) if self.incidents and not process.is_down:
                self._go_down(process, Sign(event, None, is_from_the_runtime=False))
            case derived.DeviceReleased():
                process.has_ended = True
                if works is not None:
                    self._add(process, "ended")
            case inputs.StepEnded() if not self._unfired and self._open is None:
                process.is_recording = False

    def _inject(self, event: derived.FaultInjected) -> None:
        """Add a fault to the open incident, or begin one with it."""
        self._unfired -= 1
        if self._open is None:
            self._open = Incident()
            self.incidents.append(self._open)
        incident = self._open
        incident.faults.append(Fault.parse(event.spec))
        if not incident.acts:
            self._fault_ns = event.t_ns
            live = (process for process in self._latest.values() if not process.has_ended)
            incident.before = {process.rank: process.stretch for process in live}

    def _go_down(self, process: FollowedProcess, sign: Sign) -> None:
        process.is_down = True
        self._new_works[process.rank] = set()
        if (incident := self._open) is None:
            return
        acts = incident.acts.setdefault(process.rank, [])
        if incident.first_sign is None:
            incident.first_sign = sign
            incident.noticed_after = [act for act in acts if isinstance(act, inputs.OwnWait)]
        if sign.timeout is not None:
            acts.append(process.timer_behind(sign.timeout))

    def _recover(self, process: FollowedProcess) -> None:
        """Note a process's first good collective, and close the incident if it was the last's."""
        del self._new_works[process.rank]
        if (incident := self._open) is not None:
            self._add(process, "recovered")
            if not process.is_down:
                incident.after.setdefault(process.rank, process.stretch)
            if incident.is_over:
                self._open = None

    def _is_in_call(self, process: FollowedProcess, name: str) -> bool:
        return process.rank in self._open_calls and self._open_calls[process.rank][0] == name

    def _end_call(self, process: FollowedProcess, end: Event) -> str | None:
        """Add the time of the recovery call that a process is in, if any, and return its name."""
        if process.rank not in self._open_calls:
            return None
        name, began_ns = self._open_calls.pop(process.rank)
        self._add(process, DriverCall(name, end.t_ns - began_ns))
        return name

    def _add(self, process: FollowedProcess, act: Act) -> None:
        if self._open is not None and self._latest.get(process.rank) is process:
            self._open.acts.setdefault(process.rank, []).append(act)


def _name_of(call: inputs.Call) -> str:
    return call.event.removeprefix("call.")
