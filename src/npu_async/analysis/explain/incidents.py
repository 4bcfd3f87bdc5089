"""Tells root causes from their consequences, event by event."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from npu_async import errors
from npu_async.analysis.explain import timers
from npu_async.analysis.explain.meetings import Meetings, mismatch
from npu_async.analysis.explain.ranks import Process, at
from npu_async.analysis.explain.result import (
    Finding,
    Step,
    Timer,
    Verdict,
    first_words,
    ranks_named,
)
from npu_async.analysis.explain.stalls import Stall
from npu_async.events import derived, inputs
from npu_async.events.base import Event
from npu_async.settings.environment import read_settings
from npu_async.settings.limits import SECOND

_MAX_INCIDENTS = 1000
_MAX_STEPS = 64
_LONG_WAIT = SECOND  # a stop or a kill that ends a shorter one is no sign of a hang
_SIGNALLED = 128
_CONNECT_SLACK = 5  # seconds
_OWN_DEVICE = (
    "call torch.npu.set_device with the local rank, or give each rank an "
    "ASCEND_RT_VISIBLE_DEVICES of its own"
)
_CAN_RECUR = re.compile(r"(?<=time us=)\d+|(?<=ran for )\d+|\[Rank \d+\] ")


@dataclass(slots=True)
class Incident:
    seq: int
    finding: Finding
    stall: Stall | None = None  # gives the finding, once the log has been read
    is_only_lost: bool = False
    lost_rank: int | None = None  # whose silent end was the first sign
    is_own_word: bool = False  # of a process that may only be a rank's helper
    times: dict[str, dict[int, int]] = field(default_factory=dict)  # by step and rank
    stages: set[tuple[int, str]] = field(default_factory=set)

    def conclude(self) -> Finding:
        finding = self.finding
        if self.stall is not None:
            finding = self.stall.finding(finding.t_ns)
            finding.timer = self.finding.timer
        for what, times in self.times.items():
            finding.chain.append(Step(what, {rank: t - finding.t_ns for rank, t in times.items()}))
        return finding


class Incidents:
    def __init__(self, processes: dict[int, Process], meetings: Meetings) -> None:
        self.all: list[Incident] = []
        self.open: Incident | None = None
        self.timed_out: set[Process] = set()
        self.is_timer_the_last_word = False  # no restart has come since one fired
        self.notes_of: Callable[[int], list[str]] = lambda _: []
        self._processes = processes
        self._meetings = meetings

    def see(self, process: Process, event: Event) -> None:
        match event:
            case derived.DeviceFailed(code=code) if code in errors.TIMEOUTS:
                self._time_out(process, event, timers.device_timer(process, code))
                self._step(event, "timer", f"the device gave up waiting (error {code})")
            case derived.DeviceFailed():
                self._device_fault(process, event)
            case derived.WatchdogTimeout():
                self._time_out(process, event, timers.watchdog_timer(process, event.group))
                self._step(event, "timer", "the watchdog timed out")
            case derived.CommMismatch() if self.open is None:
                if found := mismatch(self._processes, process, event.group, self._meetings):
                    self._add(event, found)
            case derived.CommAsyncError(seen_by="hccl") | derived.CommPollFailed():
                text = f"has the asynchronous HCCL error {event.code} on group {event.group}"
                self._root(process, event, "link-fault", text, merges=True)
            case derived.HostRaised():
                self._raised(process, event)
            case derived.RankDied():
                self._died(process, event)
            case inputs.ProgramEnd(error=str(text)) if self.open is None:
                finding = self._root(process, event, "error", f"raised {first_words(text)}")
                finding.details[:] = [f"raised{at(event.source)}"] * bool(event.source)
                finding.sources[:] = filter(None, [event.source])
                finding.details += self.notes_of(process.rank)
            case inputs.StopDevice():
                self._look_for_a_hang([process], event)
            case derived.DeviceStopped():
                self._step(event, "stop", "stopped")
            case derived.DeviceRestarted():
                self.is_timer_the_last_word = False
                self._step(event, "restart", "restarted")

    def aborted(self, abort: inputs.RunAbort) -> None:
        # The launcher ends the processes before the log hears why.
        self.all = [each for each in self.all if not (each.is_only_lost and each is self.open)]
        self.open = self.open if self.open in self.all else None
        self._look_for_a_hang(self._processes.values(), abort, at_least=0)
        if self.open is None:
            self._add(abort, Finding("error", [], abort.t_ns, first_words(abort.reason)))

    def failed_early(self, event: derived.FailedEarly) -> None:
        rank = event.rank or 0
        if self.open is None:
            what = (
                f"raised {first_words(event.error)}"
                if event.error
                else f"exited with status {event.status}"
            )
            finding = Finding(
                "error", [rank], event.t_ns, f"rank {rank} {what} before it used a device"
            )
            finding.sources += filter(None, [event.source])
            finding.details += [f"raised{at(each)}" for each in finding.sources] + self.notes_of(
                rank
            )
            self._add(event, finding).is_own_word = event.error is not None
        elif event.error is None and rank in self.open.finding.culprits:
            self.open.is_own_word = False

    def failed(self, process: Process, event: derived.RankFailed) -> None:
        """A signal from outside has ended the first rank to fail, whatever it was waiting for."""
        process.exit_status, incident = event.status, self.open
        if incident and incident.lost_rank == process.rank and event.status > _SIGNALLED:
            number = event.status - _SIGNALLED
            text = f"rank {process.rank} was ended by signal {number}, from outside the job"
            incident.stall, incident.is_only_lost = None, False
            incident.finding = Finding("dead", [process.rank], incident.finding.t_ns, text)

    def unfinished(self, last: Event) -> None:
        """The job is still running, or was killed with its log."""
        waiting = [each for each in self._processes.values() if each.started()]
        stall = Stall(self._processes, self._meetings, (each.rank for each in waiting))
        if self.open is None and stall.is_anyone_missing:
            self._add(last, Finding("late", [], last.t_ns, ""), stall)

    def completed(self, call: Event, now: int) -> None:
        """A culprit's collective that was issued since, and has completed, ends an incident."""
        incident = self.open
        assert incident is not None
        culprits = incident.stall.ranks if incident.stall else incident.finding.culprits
        if call.seq > incident.seq and (call.rank in culprits or not culprits):
            incident.times["completed a collective again"] = {call.rank or 0: now}
            self.open = None

    def never_returned(self, process: Process, call: inputs.ControlCall) -> None:
        name = call.event.removeprefix("call.")
        self._root(process, call, "device-fault", f"never returned from {name}{at(call.source)}")

    def _add(self, event: Event, finding: Finding, stall: Stall | None = None) -> Incident:
        self.open = Incident(event.seq, finding, stall)
        if len(self.all) < _MAX_INCIDENTS:
            self.all.append(self.open)
        return self.open

    def _root(
        self, process: Process, event: Event, verdict: Verdict, text: str, merges: bool = False
    ) -> Finding:
        """With `merges`, another rank's report of the same fault is no new one."""
        same = self.open.finding if self.open and merges else None
        is_new_round = self.open is not None and (process.rank, "restart") in self.open.stages
        if same is not None and same.verdict == verdict and not is_new_round:
            same.culprits = sorted({*same.culprits, process.rank})
            return same
        finding = Finding(verdict, [process.rank], event.t_ns, f"rank {process.rank} {text}")
        started = process.started()
        if op := started[0] if started else process.oldest:
            finding.details.append(f"it was in {op.title()}")
            finding.group, finding.sequence_number = op.call.group, op.number
            finding.sources += filter(None, [op.call.source])
        return self._add(event, finding).finding

    def _device_fault(self, process: Process, error: derived.DeviceFailed) -> None:
        is_link = error.code == errors.LINK.number
        text = f"had {error.text.partition(' reason=')[0].rstrip('.')} (error {error.code})"
        finding = self._root(
            process, error, "link-fault" if is_link else "device-fault", text, is_link
        )
        if is_link:
            finding.summary = f"{ranks_named(finding.culprits)} {text}"
        if call := process.recovery.in_progress:
            finding.details[:] = [f"it was in {call.event.removeprefix('call.')}{at(call.source)}"]

    def _raised(self, process: Process, raised: derived.HostRaised) -> None:
        if raised.reason in ("connect-timeout", "root-info-timeout"):
            self._not_connected(process, raised)
        elif raised.reason in ("device-sync-timeout", "stream-sync-timeout"):
            self._time_out(process, raised, timers.sync_timer(process, raised.reason))
        elif raised.reason == "same-device" and self.open is None:
            text = f"rank {raised.holder} uses the same device as another of its group"
            finding = Finding("error", [raised.holder or 0], raised.t_ns, text, [_OWN_DEVICE])
            self._add(raised, finding)
        self._step(raised, "symptom", f"{raised.call} raised {first_words(raised.error)}")

    def _not_connected(self, process: Process, raised: derived.HostRaised) -> None:
        op = next((e for e in process.pending.values() if e.call.group is not None), None)
        group = op.call.group if op else None
        timer, absent = (
            timers.group_timer(process, group),
            list(process.partners(op)[:1] if op else ()),
        )
        limit = timer.seconds or 0
        if raised.reason == "connect-timeout":
            limit = read_settings(process.env).connect_timeout / SECOND
            timer = Timer(
                "HCCL's connect timer, with its 20 s of grace,", "HCCL_CONNECT_TIMEOUT", limit - 20
            )
            absent = list(raised.absent)
        if op is not None:
            op.was_connecting = raised.t_ns - op.call.t_ns <= (limit + _CONNECT_SLACK) * SECOND
        if self.open is None:
            stall = Stall(self._processes, self._meetings, absent, op)
            self._add(raised, Finding("late", [], raised.t_ns, ""), stall)
        self._set_timer(process, timer)

    def _died(self, process: Process, died: derived.RankDied) -> None:
        if died.reason == "killed":
            self._root(process, died, "dead", "was killed")
        elif died.reason == "lost" and self.open is None:
            self._lost(process, died)
        if died.reason in ("watchdog", "lost", "exception"):
            self._step(died, "symptom", f"died ({died.reason})")

    def _lost(self, process: Process, died: derived.RankDied) -> None:
        """A launcher ends the others at once when one rank exits with an error."""
        everyone = self._processes.values()
        left = [each for each in everyone if each.has_returned]
        is_missed = any(each.may_wait_for(gone) for each in everyone for gone in left)
        waited = 0 if is_missed else _LONG_WAIT
        self._look_for_a_hang(everyone, died, waited, is_cut_short=bool(left))
        failed = next((each for each in left if each.exit_status), None)
        if self.open is None and failed is not None:
            self._root(failed, died, "error", f"exited with status {failed.exit_status}")
        elif self.open is None and process.groups and not process.has_returned:
            finding = self._root(process, died, "dead", "ended without a word, as on a signal")
            if left:
                text = "had exited before; if that was a failure, the launcher ended the rest"
                finding.details.append(f"{ranks_named(each.rank for each in left)} {text}")
            if unseen := process.unseen_partners(self._processes):
                text = "had not used a device; if one had failed, the launcher ended the rest"
                finding.details.append(f"{ranks_named(unseen)} {text}")
            self.all[-1].is_only_lost = True
        if self.open is not None and failed is None:
            self.open.lost_rank = process.rank

    def _time_out(self, process: Process, event: Event, timer: Timer) -> None:
        self._look_for_a_hang([process], event, at_least=0)
        self._set_timer(process, timer)

    def _set_timer(self, process: Process, timer: Timer) -> None:
        self.timed_out.add(process)
        self.is_timer_the_last_word = True
        if self.open is not None:
            self.open.is_only_lost = False
            self.open.finding.timer = self.open.finding.timer or timer

    def _look_for_a_hang(
        self,
        processes: Iterable[Process],
        event: Event,
        at_least: int = _LONG_WAIT,
        is_cut_short: bool = False,
    ) -> None:
        if self.open is not None:
            return
        waiting = [
            process.rank
            for process in processes
            if process.death is None
            and any(event.t_ns - op.call.t_ns >= at_least for op in process.pending.values())
        ]
        if waiting:
            stall = Stall(self._processes, self._meetings, waiting, is_cut_short=is_cut_short)
            self._add(event, Finding("late", [], event.t_ns, ""), stall)

    def _step(self, event: Event, stage: str, what: str) -> None:
        """Each rank's first of each stage."""
        incident, rank = self.open, event.rank or 0
        if incident is not None and (rank, stage) not in incident.stages:
            what = _CAN_RECUR.sub("", what)
            if what in incident.times or len(incident.times) < _MAX_STEPS:
                incident.stages.add((rank, stage))
                incident.times.setdefault(what, {})[rank] = event.t_ns
