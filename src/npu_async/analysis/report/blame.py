"""Finds the rank that a waiter was waiting for, where the logged cause does not name it.

A rank that never comes to a collective logs nothing. The logged cause of a waiter's error is then
its own call, or another waiter that gave up first.
"""

from collections import defaultdict
from collections.abc import Sequence

from npu_async import errors
from npu_async.events import derived, inputs
from npu_async.events.base import Event, RunStart

_MAX_REMEMBERED = 200_000
_SYNC_TIMEOUTS = ("device-sync-timeout", "stream-sync-timeout")


def _gives_up(event: Event) -> bool:
    if isinstance(event, derived.DeviceFailed):
        return event.code in errors.TIMEOUTS
    if isinstance(event, derived.HostRaised):
        return event.reason in ("connect-timeout", *_SYNC_TIMEOUTS)
    return isinstance(event, derived.WatchdogTimeout)


class Blame:
    def __init__(self) -> None:
        self._world: Sequence[int] = ()
        self._groups: dict[str | None, Sequence[int]] = {}
        self._not_connected: Sequence[int] = ()
        self._last_act: dict[int | None, Event] = {}  # by rank, as are the next four
        self._faults: dict[int | None, Event] = {}  # that no completed collective has followed
        self._messages: dict[tuple[int | None, int], tuple[int, ...]] = {}  # and op: the peers
        self._waits: defaultdict[int | None, dict[int, derived.WorkStarted]] = defaultdict(dict)
        self._gave_up: dict[int | None, derived.WorkStarted | None] = {}
        # The causes that can stand, by `seq`. With a rank, only for it: it had given up waiting.
        self._explaining: dict[int | None, int | None] = {}
        self._culprits: dict[str | None, int | None] = {}  # by group, as its ranks share the answer

    def see(self, event: Event) -> Event | None:
        """For an event that reports a wait, the culprit's last act, if that is the better cause."""
        if event._routine:
            self._track(event)
            return None
        gives_up, blamed = _gives_up(event), None
        if isinstance(event, derived.HostRaised) and event.absent:
            self._not_connected = event.absent
        is_explained = self._explaining.get(event.cause, -1) in (None, event.rank)
        if not is_explained and (gives_up or isinstance(event, derived.WorkBlocked)):
            blamed = self._blamed_for(event)
        if gives_up:
            self._gave_up[event.rank] = self._wait_of(event.rank)
        else:
            self._track_rare(event)
        if len(self._explaining) < _MAX_REMEMBERED:
            self._explaining[event.seq] = event.rank if event.rank in self._gave_up else None
        return blamed

    def _track(self, event: Event) -> None:
        rank = event.rank
        # By `type`, as `isinstance` is slow on a Struct and every healthy event comes here.
        if type(event) is inputs.Launch or type(event) is inputs.Launches:
            self._last_act[rank] = event
        elif type(event) is inputs.Collective:
            self._last_act[rank] = event
            if event.peers and len(self._messages) < _MAX_REMEMBERED:
                self._messages[rank, event.op] = event.peers
        elif type(event) is derived.WorkStarted:
            self._waits[rank][event.op] = event
            self._culprits.clear()
        elif type(event) is derived.WorkEnded:
            self._waits[rank].pop(event.op, None)
            if event.state == "completed":
                self._messages.pop((rank, event.op), None)
                self._faults.pop(rank, None)
                self._gave_up.pop(rank, None)
        elif type(event) is inputs.ProgramEnd:
            self._last_act[rank] = event
        elif type(event) is inputs.NewGroup:
            self._groups[event.group] = event.ranks

    def _track_rare(self, event: Event) -> None:
        if isinstance(event, RunStart):
            self._world = range(event.settings.ranks)
        elif isinstance(event, derived.FaultInjected):
            self._faults[event.rank] = event
        elif isinstance(event, derived.RankDied):
            self._last_act[event.rank] = event
            self._waits.pop(event.rank, None)
        elif isinstance(event, derived.DeviceRestarted | inputs.Respawn | inputs.ProcessStart):
            self._gave_up.pop(event.rank, None)

    def _wait_of(self, rank: int | None) -> derived.WorkStarted | None:
        """The collective that it is in, or that it gave up on."""
        return self._gave_up.get(rank) or next(iter(self._waits[rank].values()), None)

    def _blamed_for(self, event: Event) -> Event | None:
        if isinstance(event, derived.HostRaised) and event.reason == "connect-timeout":
            absent = self._not_connected
            culprit = None if event.rank in absent else next(iter(absent), None)
        elif (wait := self._wait_of(event.rank)) is None:
            return None
        elif (wait.rank, wait.op) in self._messages:
            culprit = self._culprit(wait)
        elif wait.group in self._culprits:
            culprit = self._culprits[wait.group]
        else:
            culprit = self._culprits[wait.group] = self._culprit(wait)
        if culprit is None:
            return None
        act = self._faults.get(culprit) or self._last_act.get(culprit)
        return act if act and act.seq < event.seq and act.t_ns <= event.t_ns else None

    def _culprit(self, wait: derived.WorkStarted) -> int | None:
        """Follows who waits for whom to a rank that waits for no one. A deadlock has none."""
        visited = {wait.rank}
        while True:
            absent = (rank for rank in self._partners(wait) if not self._has_come(rank, wait))
            if (rank := next(absent, None)) is None or rank in visited:
                return None
            if (theirs := self._wait_of(rank)) is None:
                return rank
            visited.add(rank)
            wait = theirs

    def _partners(self, wait: derived.WorkStarted) -> Sequence[int]:
        members = self._groups.get(wait.group, self._world)
        peers = self._messages.get((wait.rank, wait.op))
        return [members[n] for n in peers if 0 <= n < len(members)] if peers else members

    def _has_come(self, rank: int, wait: derived.WorkStarted) -> bool:
        is_message = (wait.rank, wait.op) in self._messages
        return any(
            theirs.group == wait.group
            and ((rank, theirs.op) in self._messages) == is_message
            and (not is_message or wait.rank in self._partners(theirs))
            for theirs in (self._gave_up.get(rank), *self._waits[rank].values())
            if theirs is not None
        )
