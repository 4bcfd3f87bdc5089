"""Follows every process through a log, and takes snapshots. It keeps only what has not ended."""

from collections import defaultdict

from npu_async.analysis.explain.meetings import Meetings
from npu_async.analysis.explain.ranks import MESSAGES, Group, Issued, Process, Snapshot
from npu_async.analysis.explain.recovery import RecoverySteps
from npu_async.events import derived, inputs
from npu_async.events.base import Event, RunSettings
from npu_async.settings.limits import MAX_RANKS

_WORLD = "0"


class ProcessTracker:
    """Follows one process, and holds the fields of its `Process` as they change."""

    def __init__(self, rank: int, settings: RunSettings, meetings: Meetings) -> None:
        self.rank = rank
        self.is_real = settings.clock == "paced"
        self.is_replacement = True
        self.env = settings.env
        self.groups: dict[str | None, Group] = {}
        self.pending: dict[int, Issued] = {}
        self.memory_fraction: float | None = None
        self.has_timed_out = False
        self.exit_status = 0
        self.meetings = meetings
        self._fold = settings.fold
        self._op_timeout_ns: int | None = None
        self._first_used: dict[str | None, int] = {}
        self._collectives: defaultdict[str | None, int] = defaultdict(int)
        self._last_issued: inputs.LaunchCall | inputs.Collective | None = None
        self._last_wait_seq = -1
        self._threads: dict[str, str] = {}
        self._recovery = RecoverySteps(sees_all_ops=not self.is_real)
        self._returned: inputs.ProgramEnd | None = None
        self._death: derived.RankDied | None = None

    def snapshot(self) -> Process:
        """Return the process as it stands now."""
        return Process(
            rank=self.rank,
            is_real=self.is_real,
            is_replacement=self.is_replacement,
            env=self.env,
            op_timeout_ns=self._op_timeout_ns,
            groups=dict(self.groups),
            first_used=dict(self._first_used),
            collectives=dict(self._collectives),
            pending=tuple(self.pending.values()),
            last_issued=self._last_issued,
            last_wait_seq=self._last_wait_seq,
            threads=self._threads,
            has_timed_out=self.has_timed_out,
            recovery=self._recovery.snapshot(),
            returned=self._returned,
            death=self._death,
            exit_status=self.exit_status,
        )

    def issue(self, call: inputs.LaunchCall | inputs.Collective) -> None:
        """Note that the host has issued an op, which is pending until it ends."""
        self.pending[call.op] = Issued(call)
        self._last_issued = call
        if call.group is not None:
            self._first_used.setdefault(call.group, call.seq)
            if call.name not in MESSAGES:
                self._collectives[call.group] += 1
        if self._recovery.is_watching:
            self._recovery.see(call)

    def start(self, event: derived.WorkStarted) -> Issued | None:
        """Note that a stream has come to a work, and return that work if it is known."""
        op = self.pending.get(event.op)
        if op is not None:
            op = self.pending[event.op] = Issued(op.call, event.t_ns, event.work_seq)
            if op.call.name not in MESSAGES:
                group = self.groups.get(op.call.group)
                self.meetings.start(self.rank, op, len(group.real) if group else 0)
        return op

    def wait(self, call: inputs.Call) -> None:
        """Note that the host has gone on to a wait, or to ops that ran at once."""
        self._last_wait_seq = call.seq

    def touch_memory(self, call: inputs.Call) -> None:
        """Pass on a call that frees, loads or clears a block, if a recovery depends on that."""
        if self._recovery.is_watching:
            self._recovery.see(call)

    def see(self, event: Event) -> None:
        """Take any event that is too rare to have a method of its own."""
        self._recovery.see(event)
        match event:
            case inputs.NewGroup():
                real = event.ranks if self._fold is None else self._fold.real_in(event.ranks)
                self.groups[event.group] = Group(
                    event.ranks,
                    real,
                    event.timeout_ns,
                    event.seq,
                    event.exec_timeout_s,
                    event.expansion_mode,
                )
            # With ops pending the call waits for them, and they may yet need explaining.
            case inputs.DestroyGroup() if not self.pending:
                self.groups.pop(event.group, None)
            case inputs.SetEnvironment() | inputs.ProcessStart():
                self.env = event.env
            case inputs.SetMemoryFraction():
                self.memory_fraction = event.fraction
            case inputs.SetOpTimeout():
                self._op_timeout_ns = event.timeout_ns
            case inputs.Threads():
                self._threads = event.sources
            case inputs.StopDevice():
                self.meetings.forget()
            case inputs.ProgramEnd():
                self._returned = event
            case derived.RankDied():
                self._death = event


class JobTracker:
    """Holds a tracker for each process that the job has had."""

    def __init__(self) -> None:
        self.settings = RunSettings(0, "", 0, "virtual", {})
        self.meetings = Meetings()
        self.by_attempt: dict[tuple[int | None, int | None], ProcessTracker] = {}  # and by rank
        self.latest: dict[int, ProcessTracker] = {}  # by rank

    def snapshot(self) -> Snapshot:
        """Return each rank's latest process as it stands now."""
        processes = {rank: tracker.snapshot() for rank, tracker in self.latest.items()}
        return Snapshot(processes, self.meetings.slips())

    def replaced(self) -> list[Process]:
        """Return the processes that have a successor, as they ended."""
        trackers = dict.fromkeys(self.by_attempt.values())
        return [old.snapshot() for old in trackers if self.latest.get(old.rank) is not old]

    def adopt(self, start: inputs.ProcessStart, former: "JobTracker") -> None:
        """Take over a process that has turned out to be of this world, and not of the former."""
        if start.was is None or (tracker := former.by_attempt.get(start.was)) is None:
            return
        former.by_attempt = {
            key: old for key, old in former.by_attempt.items() if old is not tracker
        }
        if former.latest.get(tracker.rank) is tracker:
            del former.latest[tracker.rank]
        tracker.rank, tracker.meetings = start.rank or 0, self.meetings
        tracker.is_replacement = True
        self._enter(tracker, start)

    def admit(self, event: Event) -> ProcessTracker:
        """Return the tracker for a rank and attempt that this event is the first to name."""
        rank, settings = event.rank or 0, self.settings
        if isinstance(event, inputs.ProcessStart) and event.was in self.by_attempt:
            tracker = self.by_attempt[event.was]
            if self.latest.get(tracker.rank) is tracker:
                del self.latest[tracker.rank]
            tracker.rank = rank
        else:
            tracker = ProcessTracker(rank, settings, self.meetings)
        if not tracker.is_real:
            world = range(min(settings.ranks, MAX_RANKS))
            tracker.groups[_WORLD] = Group(world, world, settings.timeout_ns)
        return self._enter(tracker, event)

    def _enter(self, tracker: ProcessTracker, event: Event) -> ProcessTracker:
        """Make a tracker the latest of the event's rank, and return it."""
        if event.attempt:
            self.meetings.forget()
        else:
            tracker.is_replacement = False
        self.by_attempt[event.rank, event.attempt] = self.latest[tracker.rank] = tracker
        return tracker
