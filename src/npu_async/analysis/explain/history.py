"""Folds a log into plain facts, in one pass and in memory that does not grow with its length."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from npu_async.analysis.explain import episodes
from npu_async.analysis.explain.episodes import Episode, Sign, Timeout
from npu_async.analysis.explain.meetings import Latecomer
from npu_async.analysis.explain.ranks import Issued, Process, Snapshot
from npu_async.analysis.explain.resources import shortage
from npu_async.analysis.explain.timers import is_timeout
from npu_async.analysis.explain.tracking import JobTracker, ProcessTracker
from npu_async.events import derived, inputs
from npu_async.events.base import Event, RunStart
from npu_async.events.schema import EVENT_TYPES

_MAX_EPISODES = 1000
_MAX_TEXTS = 100  # of notices, of limits and of exceptions outside the ranks
_NOT_STUCK = ("completed", "withdrawn", "dropped")
# These say what the emulator knows, and not what a rank did.
_UNSEEN = (
    inputs.FaultArmed,
    inputs.Landed,
    derived.FaultInjected,
    derived.FaultMissed,
    derived.WorkBlocked,
    derived.RankRecovered,
)
_WAITS = (inputs.Synchronize, inputs.WaitWork, inputs.SynchronizeEvent, inputs.Launches)
_ON_MEMORY = (inputs.Free, inputs.BlockBatch, inputs.MarkSafe, inputs.LoadStorage)
_SETTING_UP = (
    inputs.NewGroup,
    inputs.DestroyGroup,
    inputs.SetEnvironment,
    inputs.SetMemoryFraction,
    derived.CommCreated,
    derived.CommDestroyed,
)
# These may name a rank, but do not come from a process that uses a device.
_OF_THE_JOB = (derived.ProcessRaised, derived.Stacks, derived.LimitReached)


@dataclass(frozen=True, slots=True)
class History:
    """All that an explanation rests on."""

    end: Snapshot
    processes: tuple[Process, ...]  # at the end, with those that were replaced
    last: Event
    status: int | None  # None if the log has no end
    abort: inputs.RunAbort | None
    episodes: tuple[Episode, ...]
    ongoing: Episode | None  # the last, unless work went on after it
    moved_on: Mapping[int, Issued]  # by `seq`, the ops that held up a stall but went on later
    is_timer_the_last_word: bool  # No device has restarted since one fired.
    raised: tuple[derived.ProcessRaised, ...]
    stacks: tuple[derived.Stacks, ...]
    limits: tuple[derived.LimitReached, ...]
    notices: Mapping[str, Mapping[int | None, int]]  # by text and rank, the first one's `seq`
    skipped_ns: int
    slowest: Latecomer | None
    is_a_bystander: bool = False  # Another world's explanation says how the job has ended.

    def with_episodes(self, is_kept: Callable[[Episode], bool]) -> "History":
        """Return the history as if it had had only some of its episodes."""
        ongoing = self.ongoing if self.ongoing is not None and is_kept(self.ongoing) else None
        return replace(self, episodes=tuple(filter(is_kept, self.episodes)), ongoing=ongoing)


class HistoryReader:
    """Is fed a log's events, and keeps what a `History` needs of them."""

    def __init__(self) -> None:
        self.job = JobTracker()
        self._last = Event()
        self._status: int | None = None
        self._abort: inputs.RunAbort | None = None
        self._episodes: list[Episode] = []
        self._ongoing: Episode | None = None
        self._holding_up: set[int] = set()
        self._moved_on: dict[int, Issued] = {}
        self._timeout_seq = self._restart_seq = -1
        self._raised: dict[object, derived.ProcessRaised] = {}
        self._stacks: dict[int | None, derived.Stacks] = {}
        self._limits: dict[object, derived.LimitReached] = {}
        self._notices: dict[str, dict[int | None, int]] = {}
        self._skipped_ns = 0
        rare = (kind for kind in EVENT_TYPES.values() if not kind._routine and kind not in _UNSEEN)
        self._handlers: dict[type, Callable[[ProcessTracker, Any], None]] = {
            **dict.fromkeys((*rare, inputs.ProgramEnd), self._on_process_event),
            **dict.fromkeys(_SETTING_UP, ProcessTracker.see),
            **dict.fromkeys(_WAITS, ProcessTracker.wait),
            **dict.fromkeys(_ON_MEMORY, ProcessTracker.touch_memory),
            **dict.fromkeys((inputs.LaunchCall, inputs.Collective), ProcessTracker.issue),
            **dict.fromkeys((derived.KernelEnded, derived.WorkEnded), self._on_op_ended),
            **dict.fromkeys(_OF_THE_JOB, lambda _, event: self._on_job_event(event)),
            derived.WorkStarted: self._on_work_started,
        }

    def feed(self, event: Event) -> None:
        """Pass an event to its handler, with the tracker of the process that logged it."""
        self._last = event
        handler = self._handlers.get(type(event))
        if handler is None:
            return
        tracker = self.job.by_attempt.get((event.rank, event.attempt))
        if tracker is not None:
            handler(tracker, event)
        elif event.attempt is None or type(event) in _OF_THE_JOB:
            self._on_job_event(event)
        else:
            handler(self.job.admit(event), event)

    def history(self) -> History:
        """Return the facts so far."""
        end = self.job.snapshot()
        history = History(
            end=end,
            processes=(*self.job.replaced(), *end.processes.values()),
            last=self._last,
            status=self._status,
            abort=self._abort,
            episodes=tuple(self._episodes),
            ongoing=self._ongoing,
            moved_on=self._moved_on,
            is_timer_the_last_word=self._timeout_seq > self._restart_seq,
            raised=tuple(self._raised.values()),
            stacks=tuple(self._stacks.values()),
            limits=tuple(self._limits.values()),
            notices=self._notices,
            skipped_ns=self._skipped_ns,
            slowest=self.job.meetings.slowest,
        )
        return history.with_episodes(lambda episode: not self._is_a_dismissal(episode, end))

    def _is_a_dismissal(self, episode: Episode, end: Snapshot) -> bool:
        """Return whether an episode is only the end of idle processes in a job that has succeeded.

        A launcher may end its workers by a signal while they still have their groups.
        """
        if self._status != 0 or episode is not self._ongoing or not episode.is_mere_loss:
            return False
        process = end.processes.get(episode.sign.event.rank or 0)
        was_replaced = process is None or process.death is not episode.sign.event
        is_idle = not any(other.pending for other in end.processes.values())
        return is_idle and not was_replaced and all(map(episodes.is_loss, episode.sequels.values()))

    def _on_job_event(self, event: Event) -> None:
        """Handle an event that comes from no process that uses a device."""
        match event:
            case RunStart():
                self.job.settings = event.settings
            case derived.Notice():
                self._keep_notice(event.text, event)
            case derived.TimeSkipped():
                self._skipped_ns += event.skipped_ns
            case derived.ProcessRaised() if len(self._raised) < _MAX_TEXTS:
                self._raised.setdefault((event.rank, event.error, event.source), event)
            case derived.LimitReached() if len(self._limits) < _MAX_TEXTS:
                self._limits.setdefault((event.limit, event.decided), event)
            case derived.Stacks():
                self._stacks[event.rank] = event
            case derived.FailedEarly() if self._ongoing is None:
                self._begin_episode(Sign(event, [event.rank or 0]))
            case derived.RankFailed(rank=int(rank)) if rank in self.job.latest:
                self.job.latest[rank].exit_status = event.status
            case inputs.RunAbort():
                self._abort = event
                # The launcher ends the processes before the log hears why.
                if self._ongoing is None or self._ongoing.is_mere_loss:
                    self._begin_episode(episodes.abort_sign(event, self.job.snapshot()))
            case inputs.RunClose():
                self._status = event.status
        self._add_to_episode(event)

    def _on_process_event(self, tracker: ProcessTracker, event: Event) -> None:
        """Handle a rare event of a process, which may begin an episode or belong to one."""
        if isinstance(event, derived.HostRaised):
            if text := shortage(event, tracker.memory_fraction):
                self._keep_notice(text, event)
        elif isinstance(event, derived.Notice):
            self._keep_notice(event.text, event)
        elif isinstance(event, derived.DeviceRestarted):
            self._restart_seq = event.seq
        if episodes.is_fault(event):
            if self._ongoing is None or not self._ongoing.takes_in(event):
                self._begin_episode(Sign(event, [tracker.rank], tracker.snapshot()))
        elif self._ongoing is None and episodes.may_be_a_sign(event):
            self._begin_episode(episodes.first_sign(event, tracker.snapshot(), self.job.snapshot))
        if is_timeout(event):
            self._timeout_seq = event.seq
            tracker.has_timed_out = True
            if self._ongoing is not None and tracker.rank not in self._ongoing.timeouts:
                self._ongoing.timeouts[tracker.rank] = Timeout(event, tracker.snapshot())
        self._add_to_episode(event)
        tracker.see(event)

    def _on_work_started(self, tracker: ProcessTracker, event: derived.WorkStarted) -> None:
        """Note that a work has started, and so was not stuck if it had held others up."""
        op = tracker.start(event)
        if op is not None and op.call.seq in self._holding_up:
            self._moved_on[op.call.seq] = op

    def _on_op_ended(
        self, tracker: ProcessTracker, event: derived.KernelEnded | derived.WorkEnded
    ) -> None:
        """Note that an op has ended, which may show that the ongoing episode is over."""
        op, episode = tracker.pending.pop(event.op, None), self._ongoing
        if op is None:
            return
        if op.call.seq in self._holding_up and event.state in _NOT_STUCK:
            self._moved_on[op.call.seq] = op
        if episode is None or op.started_ns is None or event.state != "completed":
            return
        if episode.is_ended_by(op.call):
            episode.sequels[op.rank, "resumed"] = event
            self._ongoing = None

    def _begin_episode(self, sign: Sign | None) -> None:
        """Begin an episode, and remember the ops that were holding others up."""
        if sign is None:
            return
        self._ongoing = Episode(sign)
        if len(self._episodes) >= _MAX_EPISODES:
            return
        self._episodes.append(self._ongoing)
        for rank in sign.graph.ends if sign.graph else ():
            if (process := sign.job.processes.get(rank)) and process.pending:
                self._holding_up.add(process.pending[0].call.seq)

    def _add_to_episode(self, event: Event) -> None:
        """Add an event to the ongoing episode, if it is its rank's first of that stage."""
        if self._ongoing is not None and (stage := episodes.stage_of(event)):
            self._ongoing.sequels.setdefault((event.rank or 0, stage), event)

    def _keep_notice(self, text: str, event: Event) -> None:
        """Keep a notice, with each rank's first event that gave it."""
        if len(self._notices) < _MAX_TEXTS or text in self._notices:
            self._notices.setdefault(text, {}).setdefault(event.rank, event.seq)
