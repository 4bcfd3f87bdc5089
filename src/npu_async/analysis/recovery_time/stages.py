"""Puts the times of an incident together, from the job's timers, two plays and the constants."""

import itertools
from collections.abc import Collection, Iterable

from npu_async.analysis.explain.result import Timer
from npu_async.analysis.latency import STAGES
from npu_async.analysis.recovery_time import plays
from npu_async.analysis.recovery_time.incidents import Act, DriverCall, Incident, Mark
from npu_async.analysis.recovery_time.plays import Showing
from npu_async.analysis.recovery_time.result import RecoveryTime, Stage, StagePart, Time
from npu_async.engine.engine import HOST_LAG
from npu_async.events.base import RunStart
from npu_async.events.inputs import OwnWait, StopDevice
from npu_async.runtime.recovery import CALL_TIME
from npu_async.settings import failures
from npu_async.settings.limits import SECOND

_OPS = StagePart("predicted", "ops and transfers")
_OWN_CHECK = StagePart("unknown", "the program's own check or timer")
_UNPLAYED = StagePart("unknown", "ops that could not be played")
_DEAD_LINK = StagePart("job", "until the link is back")
_REPORTING = StagePart("constant", "the error's way to the host")
_NOTICING = StagePart("constant", "noticing that a process has ended")
_HANDLING = StagePart("constant", "stopping the job")
_STARTING = StagePart("constant", "starting new processes")


def recovery_time(run: RunStart, incident: Incident) -> RecoveryTime:
    """Return the time from an incident's fault to each stage."""
    timing = _IncidentTiming(run, incident)
    times = (
        timing.detection,
        timing.until("stopped", "ended") if incident.has_mark("stopped") else timing.until_ended(),
        timing.until_cleared(),
        timing.until("restarted", "replaced"),
        timing.until_recovered(),
    )
    return RecoveryTime(str(incident.fault), tuple(map(Stage, STAGES, times)))


class _IncidentTiming:
    """Times the stages of one incident. A rank's acts follow each other, and ranks act at once."""

    def __init__(self, run: RunStart, incident: Incident) -> None:
        self._run, self._incident = run, incident
        self._has_a_kill = incident.has_mark("killed")
        fault, sign = incident.fault, incident.first_sign
        self._link_ns = _ns(fault.seconds) if fault.kind == "link" else 0
        self._acts = {
            rank: _with_one_restart(acts) if self._link_ns else acts
            for rank, acts in sorted(incident.acts.items())
        }
        timers = [timer for acts in self._acts.values() if (timer := _first_timer(acts))]
        showings = []
        if timers or (sign is not None and sign.is_from_the_runtime):
            showings = plays.showings_of(run, incident.before, fault, incident.faults, bool(timers))
        self._timeout, self._first_timer_ns = Time(), 0
        if timers:
            shortest = min(timers, key=lambda timer: timer.seconds or 0)
            self._first_timer_ns, unplayed = _ns(shortest.seconds), Showing(0, shortest)
            self._timeout = _time_of(next((shown for shown in showings if shown.timer), unplayed))
        self._waits_to_detect: Collection[str] = ()
        self.detection = self._detect(showings)

    def until(self, *marks: Mark) -> Time | None:
        """Return when the last rank has first had one of these marks, or None if one never has."""
        ranks = [acts for acts in self._acts.values() if not _is_gone(acts, marks)]
        return self._until_each(ranks, marks)

    def until_ended(self) -> Time | None:
        """Return when the job's processes have all ended, which is how a launcher stops it."""
        return self._until_each(list(self._acts.values()), ("ended", "killed"))

    def until_cleared(self) -> Time | None:
        """Return when the ranks that were stopped in place have cleared their lists of works."""
        stopped = [acts for acts in self._acts.values() if "stopped" in acts]
        return self._until_each(stopped, ("cleared",))

    def until_recovered(self) -> Time | None:
        time = self.until("recovered")
        if time is None:
            return None
        if self._link_ns > time.total():
            time[_DEAD_LINK] = self._link_ns - time.total()
        ops_ns = plays.time_to_good_collectives(self._run, self._incident.after)
        time.update({_UNPLAYED: 0} if ops_ns is None else {_OPS: ops_ns})
        return time

    def _detect(self, showings: list[Showing]) -> Time | None:
        """Return when the program or its launcher first knows of the fault."""
        incident, sign = self._incident, self._incident.first_sign
        if sign is not None and sign.timeout is not None:
            return self._timeout
        if sign is not None and (sign.is_from_the_runtime or incident.fault.kind == "oom"):
            has_failed_to_play = not showings and plays.can_be_played(incident.fault)
            if has_failed_to_play and sign.is_from_the_runtime:
                return Time({_UNPLAYED: 0})
            played_ns = showings[0].after_ns if showings and not showings[0].timer else 0
            return Time({_OPS: played_ns, _REPORTING: HOST_LAG})
        is_a_stop = sign is not None and isinstance(sign.event, StopDevice)
        if self._has_a_kill and not is_a_stop:
            return Time({_NOTICING: _ns(failures.DETECT_SECONDS)})
        if sign is None:
            return None
        waits = incident.noticed_after
        self._waits_to_detect = {wait.source or "" for wait in waits}
        # After a poll, the limit is a number that only the program knows.
        if not waits or any(wait.repeats > 1 for wait in waits):
            return Time({_OWN_CHECK: 0})
        return self._own_waits(waits, left_out=())

    def _until_each(self, ranks: list[list[Act]], marks: tuple[Mark, ...]) -> Time | None:
        prefixes = [_up_to(acts, marks) for acts in ranks]
        if self.detection is None or not prefixes or not all(prefixes):
            return None
        time = max(map(self._walk, prefixes), key=lambda time: (time.total(), sorted(time.items())))
        time.update(self._own_waits(itertools.chain(*prefixes), self._waits_to_detect))
        return time

    def _walk(self, acts: list[Act]) -> Time:
        """Return when a rank has done all this, leaving out the program's own waits."""
        time, first_timer = Time(self.detection), _first_timer(acts)
        for act in acts:
            match act:
                case Timer() if act is first_timer:
                    # A launcher acts on the first timer, but a rank stops itself after its own.
                    is_later = "stopped" in acts and _ns(act.seconds) > self._first_timer_ns
                    time = _time_of(Showing(0, act)) if is_later else Time(self._timeout)
                case Timer():
                    time.update(_time_of(Showing(0, act)))
                case DriverCall(name, length_ns):
                    time[StagePart("constant", name)] += length_ns
                case "reinitialised":
                    time[StagePart("constant", "reinit_process_group")] += CALL_TIME
                case "ended" | "killed":
                    if not self._has_a_kill:
                        time[_NOTICING] += _ns(failures.DETECT_SECONDS)
                    time[_HANDLING] += _ns(failures.HANDLE_SECONDS)
                case "replaced":
                    time[_STARTING] += _ns(failures.RESTART_SECONDS)
        return time

    @staticmethod
    def _own_waits(acts: Iterable[Act], left_out: Collection[str]) -> Time:
        """Return the program's waits. A line counts once, since chance decides on more polls."""
        time = Time()
        for wait in acts:
            if isinstance(wait, OwnWait) and (wait.source or "") not in left_out:
                part = StagePart("job", f"the wait at {wait.source}" if wait.source else "a timer")
                time[part] = max(time[part], wait.length_ns)
        return time


def _ns(seconds: float | None) -> int:
    return round((seconds or 0) * SECOND)


def _time_of(showing: Showing) -> Time:
    """Divide the time until a sign into its timer's length and the rest, which may be negative.

    A timer that runs from a call of the host can have begun before the device met the fault.
    """
    assert showing.timer is not None
    length_ns = _ns(showing.timer.seconds)
    time = Time({StagePart("job", showing.timer.setting): length_ns})
    if showing.after_ns:
        time[_OPS] = showing.after_ns - length_ns
    return time


def _first_timer(acts: list[Act]) -> Timer | None:
    """Return the timer by which a rank first learnt of the fault, if it was by one."""
    first = next((act for act in acts if not isinstance(act, OwnWait)), None)
    return first if isinstance(first, Timer) else None


def _up_to(acts: list[Act], marks: tuple[Mark, ...]) -> list[Act]:
    """Return a rank's acts up to the first of these marks, or none if it has no such mark."""
    end = next((index for index, act in enumerate(acts) if act in marks), -1)
    return acts[: end + 1]


def _is_gone(acts: list[Act], marks: tuple[Mark, ...]) -> bool:
    """Return whether a fault has killed a rank, so that the others reach a stage without it."""
    return "killed" in acts and ("replaced" not in acts or "stopped" in marks)


def _with_one_restart(acts: list[Act]) -> list[Act]:
    """Leave out the later tries of a rank, whose number depends on when a link is back."""
    first_try = _up_to(acts, ("restarted",))
    if not first_try or "replaced" in acts:
        return acts
    return [*first_try, "recovered"] if "recovered" in acts else first_try
