"""Finds the rank that a waiter was waiting for, where the logged cause does not name it.

A rank that never comes to a collective logs nothing. The logged cause of a waiter's error is then
its own call, or another waiter that gave up first. The answer comes from the graph of waits that
`explain` uses.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from npu_async.analysis.explain.history import HistoryReader
from npu_async.analysis.explain.ranks import Process
from npu_async.analysis.explain.timers import is_timeout
from npu_async.analysis.explain.waits import wait_graph
from npu_async.events import derived, inputs
from npu_async.events.base import Event
from npu_async.faults.fault import SLOWDOWNS

_MAX_REMEMBERED = 200_000
_ACTS = frozenset(
    {inputs.LaunchCall, inputs.Launches, inputs.Collective, inputs.ProgramEnd, derived.RankDied}
)
_FRESH_STARTS = frozenset({derived.DeviceRestarted, inputs.Respawn, inputs.ProcessStart})


class Blame:
    """Follows a log, and names the last act of the rank that each wait was for."""

    def __init__(self) -> None:
        self._history = HistoryReader()
        self._not_connected: Sequence[int] = ()
        self._last_act: dict[int | None, Event] = {}  # by rank, as are the next two
        self._faults: dict[int | None, Event] = {}  # that no completed collective has followed
        # A rank that has given up counts as still waiting, so it is kept as it stood then.
        self._gave_up: dict[int, Process] = {}
        # The causes that can stand, by `seq`. With a rank, only for it: it had given up waiting.
        self._explaining: dict[int | None, int | None] = {}
        # A collective's ranks share the answer, until one of the ranks that it rests on moves.
        self._culprit_by_group: dict[str | None, int | None] = {}
        self._awaited: set[int] = set()

    def see(self, event: Event) -> Event | None:
        """Take the next event. If it reports a wait, return a better cause than the logged one."""
        blamed = None if event._routine else self._see_rare(event)
        self._history.feed(event)
        # This goes by `type`, as `isinstance` is slow on a Struct and every event comes here.
        if type(event) in _ACTS:
            self._last_act[event.rank] = event
        elif type(event) is derived.WorkStarted and event.rank in self._awaited:
            self._forget_culprits()
        elif type(event) is derived.WorkEnded and event.state == "completed":
            self._faults.pop(event.rank, None)
            self._begin_afresh(event.rank or 0)
        return blamed

    def _see_rare(self, event: Event) -> Event | None:
        """Do what `see` does for an event that is not routine."""
        rank, gives_up, blamed = event.rank or 0, is_timeout(event), None
        if isinstance(event, derived.HostRaised) and event.absent:
            self._not_connected = event.absent
        is_explained = self._explaining.get(event.cause, -1) in (None, event.rank)
        if not is_explained and (gives_up or isinstance(event, derived.WorkBlocked)):
            blamed = self._blamed_for(event)
        if gives_up and (waiter := self._waiter(rank)):
            self._gave_up[rank] = waiter
        elif isinstance(event, derived.FaultInjected) and event.kind not in SLOWDOWNS:
            self._faults[event.rank] = event
        elif type(event) in _FRESH_STARTS:
            self._begin_afresh(rank)
        if len(self._explaining) < _MAX_REMEMBERED:
            self._explaining[event.seq] = event.rank if event.rank in self._gave_up else None
        return blamed

    def _begin_afresh(self, rank: int) -> None:
        """Forget that a rank gave up, since it has gone on."""
        self._gave_up.pop(rank, None)
        self._forget_culprits()

    def _forget_culprits(self) -> None:
        self._culprit_by_group.clear()
        self._awaited.clear()

    def _waiter(self, rank: int) -> Process | None:
        """Return a rank as it stood when it gave up on a work, or else as it stands now."""
        earlier = self._gave_up.get(rank)
        if earlier is not None and earlier.started:
            return earlier
        tracker = self._history.job.latest.get(rank)
        return None if tracker is None else tracker.snapshot()

    def _blamed_for(self, event: Event) -> Event | None:
        """Return the fault, or else the last act, of the rank that this event's rank waited for."""
        if isinstance(event, derived.HostRaised) and event.reason == "connect-timeout":
            absent = self._not_connected
            culprit = None if event.rank in absent else next(iter(absent), None)
        else:
            culprit = self._culprit_of(event.rank or 0)
        if culprit is None:
            return None
        act = self._faults.get(culprit) or self._last_act.get(culprit)
        return act if act and act.seq < event.seq and act.t_ns <= event.t_ns else None

    def _culprit_of(self, rank: int) -> int | None:
        """Return the rank at the end of this rank's chain of waits. A deadlock has none."""
        waiter = self._waiter(rank)
        if waiter is None or not waiter.started:
            return None
        work = waiter.started[0]
        if not work.is_message and work.call.group in self._culprit_by_group:
            return self._culprit_by_group[work.call.group]
        graph = wait_graph(_Waiters(self._waiter, self._history.job.latest), [rank])
        _, *awaited = graph.path_from(rank)
        culprit = awaited[-1] if awaited and awaited[-1] in graph.ends else None
        if not work.is_message:
            self._culprit_by_group[work.call.group] = culprit
            self._awaited.update(awaited)
        return culprit


class _Waiters(Mapping[int, Process]):
    """The job's processes, each looked at only when asked for, since a message needs only two."""

    def __init__(self, look_at: Callable[[int], Process | None], ranks: Collection[int]) -> None:
        self._look_at = functools.cache(look_at)
        self._ranks = ranks

    def __getitem__(self, rank: int) -> Process:
        if (process := self._look_at(rank)) is None:
            raise KeyError(rank)
        return process

    def __iter__(self) -> Iterator[int]:
        return iter(self._ranks)

    def __len__(self) -> int:
        return len(self._ranks)
