"""Reads a log once, in memory that does not grow with its length."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from npu_async.analysis.explain.ending import ending_of
from npu_async.analysis.explain.incidents import Incidents
from npu_async.analysis.explain.meetings import Meetings
from npu_async.analysis.explain.old_logs import with_facts
from npu_async.analysis.explain.ranks import MESSAGES, Issued, Process
from npu_async.analysis.explain.recovery import ADVICE, RecoverySteps
from npu_async.analysis.explain.resources import out_of_memory, port_in_use
from npu_async.analysis.explain.result import Explanation, Finding, duration, ranks_named
from npu_async.analysis.explain.weights import WeightsCheck
from npu_async.checks.races import Race, RaceDetector
from npu_async.events import derived, inputs
from npu_async.events.base import Event, RunSettings, RunStart
from npu_async.events.reader import LogReader
from npu_async.events.schema import EVENT_TYPES
from npu_async.settings.limits import MAX_RANKS, SECOND

_WORLD = "0"
_MAX_NOTES = 100
_UNFINISHED = "the log has no end, so a rank that is missing in it may have come a moment later"
# These say what the emulator knows, and not what a rank did.
_UNSEEN = (
    inputs.FaultArmed,
    inputs.Landed,
    derived.FaultInjected,
    derived.WorkBlocked,
    derived.RankRecovered,
)
_RARE_BUT_ROUTINE = (inputs.ProgramEnd, derived.CommCreated, derived.CommDestroyed)


def explain(log: str | os.PathLike[str] | Iterable[Event]) -> Explanation:
    """What went wrong in a run, given its log or the path of one."""
    explainer = Explainer()
    for event in LogReader(Path(log)) if isinstance(log, str | os.PathLike) else log:
        explainer.feed(event)
    return explainer.finish()


class Explainer:
    def __init__(self) -> None:
        self._settings = RunSettings(0, "", 0, "virtual", {})
        self._latest: dict[int, Process] = {}  # by rank
        self._processes: dict[tuple[int | None, int | None], Process] = {}
        self._meetings = Meetings()
        self._incidents = Incidents(self._latest, self._meetings)
        self._incidents.notes_of = self._notes_of
        self._weights = WeightsCheck()
        self._abort: str | None = None
        self._races: RaceDetector | None = None
        self._notes: defaultdict[str, list[int]] = defaultdict(list)
        self._status = self._skipped_ns = self._now = 0
        self._last = Event()
        self._is_closed = False
        rare = (k for k in EVENT_TYPES.values() if not k._routine and k not in _UNSEEN)
        waits = (inputs.Synchronize, inputs.WaitWork, inputs.SynchronizeEvent, inputs.Launches)
        in_repair = (inputs.Free, inputs.MarkSafe, inputs.LoadStorage)
        self._handlers: dict[type, Callable[[Process, Any], None]] = {
            **dict.fromkeys((*rare, *_RARE_BUT_ROUTINE), self._rare),
            **dict.fromkeys(waits, self._waited),
            **dict.fromkeys(in_repair, self._during_recovery),
            **dict.fromkeys((inputs.Launch, inputs.Collective), self._issued),
            **dict.fromkeys((derived.KernelEnded, derived.WorkEnded), self._ended),
            derived.WorkStarted: self._started,
            inputs.NewGroup: self._new_group,
            inputs.DestroyGroup: self._destroy_group,
            inputs.SetEnvironment: self._set_environment,
            inputs.SetMemoryFraction: self._set_memory_fraction,
            **dict.fromkeys((inputs.Weights, inputs.DamageKept), self._weighed),
        }

    @property
    def has_races(self) -> bool:
        return bool(self._races and self._races.races)

    def feed(self, event: Event) -> None:
        self._last = event
        if self._races is not None:
            self._races.feed(event)
        handler = self._handlers.get(type(event))
        if handler is None:
            return
        process = self._processes.get((event.rank, event.attempt))
        if process is not None:
            handler(process, event)
        elif event.attempt is None:
            self._of_the_job(event)
        else:
            handler(self._new_process(event), event)

    def finish(self) -> Explanation:
        incidents = self._incidents
        for process in dict.fromkeys(self._processes.values()):
            call, death = process.recovery.in_progress, process.death
            end_ns = death.t_ns if death else self._now
            if call is not None and end_ns - call.t_ns > SECOND // 2:
                incidents.never_returned(process, call)
        if not self._is_closed:
            incidents.unfinished(self._last)
            self._notes[_UNFINISHED] += []
        real = (each for each in incidents.all if self._status or not each.is_own_word)
        findings = [incident.conclude() for incident in real]
        has_failed = bool(self._status) or any(map(_has_failed, self._latest.values()))
        is_back = bool(findings) and not has_failed and self._is_back_in_service()
        corrupted = self._weights.findings(findings)
        for each in corrupted:  # a checkpoint may have gone wrong before all else
            is_first = bool(findings) and each.t_ns < findings[0].t_ns
            findings.insert(0 if is_first else len(findings), each)
        ending = ending_of(self._latest.values(), findings, self._abort, has_failed)
        findings += _race_findings(self._races.races if self._races else [])
        if not findings and self._status:
            text = f"the program failed (status {self._status}) over nothing that a device saw"
            findings.append(Finding("error", [], self._now, text))
        return Explanation(
            findings[0].verdict if findings else "ok",
            tuple(sorted({rank for finding in findings for rank in finding.culprits})),
            is_back and not corrupted,
            tuple(findings),
            (*self._advice(has_failed=not is_back), *self._weights.advice),
            self._all_notes(),
            ending,
        )

    def _is_back_in_service(self) -> bool:
        if self._incidents.open is None:
            return True
        if self._incidents.is_timer_the_last_word:
            return False
        # No collective has completed since, but a job may have had none left to do.
        processes = self._latest.values()
        was_restarted = any(
            each.recovery.was_stopped or each not in self._first_attempts() for each in processes
        )
        is_clear = all(each.recovery.is_back and not each.pending for each in processes)
        return is_clear and (was_restarted or self._incidents.open.finding.verdict == "error")

    def _first_attempts(self) -> set[Process]:
        return {process for (_, attempt), process in self._processes.items() if not attempt}

    def _advice(self, has_failed: bool) -> tuple[str, ...]:
        ranks: defaultdict[str, list[int]] = defaultdict(list)
        processes = dict.fromkeys(self._processes.values())
        any_stopped = any(process.recovery.was_stopped for process in processes)
        for process in processes:
            steps = process.recovery
            steps.finish(has_failed and getattr(process.death, "reason", "") != "killed")
            if any_stopped and not steps.was_stopped and process in self._incidents.timed_out:
                steps.mistakes["not stopped"] = None
            for mistake, source in steps.mistakes.items():
                ranks[ADVICE[mistake] + (f" ({source})" if source else "")].append(process.rank)
        return tuple(f"on {ranks_named(who)}, {text}" for text, who in ranks.items())

    def _all_notes(self) -> tuple[str, ...]:
        notes = [
            f"{ranks_named(who)}: {text}" if who else text for text, who in self._notes.items()
        ]
        if self._skipped_ns:
            notes.append(
                f"the clock skipped {duration(self._skipped_ns)} while every rank was blocked; "
                "if something of yours was about to act, raise --skip-after"
            )
        return (*notes, *self._meetings.slowest_note())

    def _of_the_job(self, event: Event) -> None:
        self._now = event.t_ns
        match event:
            case RunStart(settings=settings):
                self._settings = settings
                self._races = RaceDetector(settings.env) if settings.check_races else None
            case derived.Notice():
                self._note(event)
            case derived.FailedEarly():
                self._incidents.failed_early(event)
            case derived.RankFailed(rank=int(rank)) if rank in self._latest:
                self._incidents.failed(self._latest[rank], event)
            case derived.TimeSkipped():
                self._skipped_ns += event.skipped_ns
            case inputs.RunAbort():
                self._abort = event.reason
                self._incidents.aborted(event)
            case inputs.RunClose():
                self._status, self._is_closed = event.status, True

    def _new_process(self, event: Event) -> Process:
        rank, settings = event.rank or 0, self._settings
        is_real = settings.clock == "paced"
        process = Process(rank, settings.env, is_real, RecoverySteps(sees_all_ops=not is_real))
        if isinstance(event, inputs.ProcessStart):
            if event.was in self._processes:
                process = self._processes[event.was]
                if self._latest.get(process.rank) is process:
                    del self._latest[process.rank]
            process.rank, process.env = rank, event.env
        elif not is_real:
            process.groups[_WORLD] = range(min(settings.ranks, MAX_RANKS))
            process.timeouts_ns[_WORLD] = settings.timeout_ns
        if event.attempt:
            self._meetings.forget()
        self._processes[event.rank, event.attempt] = self._latest[rank] = process
        return process

    def _note(self, notice: derived.Notice) -> None:
        if len(self._notes) < _MAX_NOTES or notice.text in self._notes:
            self._notes[notice.text] += [] if notice.rank is None else [notice.rank]

    def _notes_of(self, rank: int) -> list[str]:
        """The last few, which may name a setting that its error comes from."""
        return [text for text, ranks in self._notes.items() if rank in ranks][-2:]

    def _weighed(self, process: Process, event: inputs.Weights | inputs.DamageKept) -> None:
        self._weights.see(process.rank, event)

    @staticmethod
    def _set_memory_fraction(process: Process, call: inputs.SetMemoryFraction) -> None:
        process.memory_fraction = call.fraction

    def _rare(self, process: Process, event: Event) -> None:
        self._now = event.t_ns
        if isinstance(event, derived.HostRaised):
            event = with_facts(event)
        if isinstance(event, derived.Notice):
            self._note(event)
        elif isinstance(event, inputs.StopDevice):
            self._meetings.forget()
        elif isinstance(event, derived.HostRaised) and event.reason == "out-of-memory":
            self._note(
                derived.Notice(
                    out_of_memory(event.memory, process.memory_fraction), rank=process.rank
                )
            )
        elif isinstance(event, derived.HostRaised) and event.reason == "port-in-use":
            self._note(derived.Notice(port_in_use(event.holder), rank=process.rank))
        elif isinstance(event, inputs.Threads):
            process.threads = event.sources
        elif isinstance(event, inputs.SetOpTimeout):
            process.op_timeout_ns = event.timeout_ns
        self._incidents.see(process, event)
        process.recovery.see(event)
        if isinstance(event, inputs.ProgramEnd):
            process.returned = event
        elif isinstance(event, derived.RankDied):
            process.death = event

    @staticmethod
    def _waited(process: Process, call: inputs.Call) -> None:
        process.last_wait_seq = call.seq

    @staticmethod
    def _during_recovery(process: Process, call: inputs.Call) -> None:
        if process.recovery.is_watching:
            process.recovery.see(call)

    @staticmethod
    def _issued(process: Process, call: inputs.Launch | inputs.Collective) -> None:
        process.pending[call.op] = Issued(call)
        process.last_issued = call
        process.first_used.setdefault(call.group, call.seq)
        if call.group is not None and call.name not in MESSAGES:
            process.issued[call.group] += 1
        if process.recovery.is_watching:
            process.recovery.see(call)

    def _started(self, process: Process, event: derived.WorkStarted) -> None:
        if op := process.pending.get(event.op):
            op.started_ns, op.number = event.t_ns, event.work_seq
            if op.call.name not in MESSAGES:
                self._meetings.start(process, op, event.work_seq, event.t_ns)

    def _ended(self, process: Process, event: derived.KernelEnded | derived.WorkEnded) -> None:
        if op := process.pending.pop(event.op, None):
            op.state = event.state
            if self._incidents.open and op.started_ns is not None and op.state == "completed":
                self._incidents.completed(op.call, event.t_ns)

    @staticmethod
    def _new_group(process: Process, call: inputs.NewGroup) -> None:
        process.groups[call.group], process.timeouts_ns[call.group] = call.ranks, call.timeout_ns
        process.made[call.group] = call.seq

    @staticmethod
    def _destroy_group(process: Process, call: inputs.DestroyGroup) -> None:
        if not process.pending:  # or else it waits for them, and they may yet need explaining
            process.groups.pop(call.group, None)

    @staticmethod
    def _set_environment(process: Process, call: inputs.SetEnvironment) -> None:
        process.env = call.env


def _race_findings(races: list[Race]) -> Iterator[Finding]:
    alike: defaultdict[str, list[Race]] = defaultdict(list)
    for race in races:
        alike[race.text].append(race)
    for text, (first, *others) in alike.items():
        ranks = sorted({race.rank for race in (first, *others)})
        sources = list(filter(None, first.sources))
        yield Finding(
            "race", ranks, first.t_ns, f"on {ranks_named(ranks)}, {text}", sources=sources
        )


def _has_failed(process: Process) -> bool:
    """A launcher such as Ray ends even a process that has done its work with a signal."""
    reason = getattr(process.death, "reason", "lost")
    return reason != "lost" or bool(getattr(process.returned, "error", None))
