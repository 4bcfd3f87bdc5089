"""The one rule for whether a job can still move by itself, and what waits for it not to."""

import time
from typing import NamedTuple

from npu_async.dropin.job import wire
from npu_async.dropin.job.limit_log import LimitLog
from npu_async.dropin.job.members import Members
from npu_async.dropin.job.nodes import Nodes
from npu_async.dropin.job.server import Peer
from npu_async.dropin.job.skipping import Skipper
from npu_async.engine.paced_loop import PacedLoop
from npu_async.events.rank_log import RankLog
from npu_async.settings.limits import SECOND
from npu_async.settings.real_time import LIMITS

_SOON = SECOND // 20
_LOOK_SECONDS = 0.05  # between two looks, unless a step of the clock comes between them


class _Leaver(NamedTuple):
    """Describes a process whose goodbye has not been answered yet."""

    since: float
    log: RankLog


class JobRest:
    """Decides when the job is at rest, and then lets landings go on and the clock skip.

    It is at rest when no process is working, the fabric has nothing due, and no thread of any node
    is running. A landing leaves out that last look if every process waits in the emulator, since
    no other thread can then change where its host is met.
    """

    def __init__(
        self,
        loop: PacedLoop,
        members: Members,
        nodes: Nodes,
        skipper: Skipper,
        limit_log: LimitLog,
    ) -> None:
        self._loop = loop
        self._members = members
        self._nodes = nodes
        self._skipper = skipper
        self._limit_log = limit_log
        self._since: float | None = None  # when the job came to rest, if it is at rest
        self._is_quiet = False  # by the latest look
        self._next_look = 0.0
        self._leaving: dict[Peer, _Leaver] = {}
        self._met_idle: set[tuple[int, int, int]] = set()  # a world, a rank and a count of faults

    def let_leave_at_rest(self, peer: Peer, log: RankLog) -> None:
        """Answer a dead rank's goodbye only once the job is at rest, or has had its time."""
        self._leaving[peer] = _Leaver(time.monotonic(), log)

    def update(self, is_disturbed: bool, fired: list[int]) -> None:
        """Act on the latest statuses. A stop waits only in a job that a fault has disturbed."""
        statuses = [member.current_status for member in self._members]
        activities = {status.activity if status else wire.Activity.WORKING for status in statuses}
        fabric_due = self._loop.next_deadline()
        if fabric_due is not None and fabric_due < self._loop.now_ns + _SOON:
            activities.add(wire.Activity.WORKING)
        is_awaited = bool(self._leaving) or any(
            status and status.awaits_rest is not None for status in statuses
        )
        due = self._skipper.next_timer()
        is_working = wire.Activity.WORKING in activities
        is_idle = wire.Activity.IDLE in activities
        needs_a_look = due is not None or (is_awaited and is_idle)
        if is_working or not needs_a_look:
            self._is_quiet = False
            self._nodes.forget_look()
        else:
            self._look_at_nodes(None if is_awaited else due)
        is_at_rest = not is_working and (self._is_quiet or not is_idle)
        if not is_at_rest:
            self._since = None
        elif self._since is None:
            self._since = time.monotonic()
        if is_awaited:
            self._release_waiters(is_disturbed, fired)

    def _look_at_nodes(self, due: int | None) -> None:
        """Act on what the timekeepers have seen, and order the next look when it is time.

        `due` is the timer that the clock may step towards, if a skip is called for.
        """
        look = self._nodes.take_look()
        if look is not None:
            self._is_quiet = look.is_quiet
            if look.is_quiet and due is not None:
                self._skipper.step(due, look)
            elif due is not None:
                self._skipper.note_running()
        is_time = self._skipper.is_stepping or time.monotonic() >= self._next_look
        if is_time and not self._nodes.are_busy:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            is_first = due is not None and not self._skipper.has_looked
            self._nodes.order(self._loop.skipped, list(self._members) if is_first else None)

    def _release_waiters(self, is_disturbed: bool, fired: list[int]) -> None:
        """Let those go on that wait for the job's rest, if it has come or is of no concern."""
        now, is_at_rest = time.monotonic(), self._since is not None
        seconds = now - (self._since or now)
        waiting = [
            member
            for member in self._members
            if (status := member.current_status) and status.awaits_rest is not None
            if status.awaits_rest <= seconds
        ]
        if is_at_rest and is_disturbed and (waiting or self._leaving):
            self._note_idle_ranks(len(fired))
        if is_at_rest or not is_disturbed:
            for member in waiting:
                member.outbox.append(wire.AtRest(seconds, fired))
        for peer, (since, log) in tuple(self._leaving.items()):
            if is_at_rest or now - since > LIMITS.landing_wait:
                if not is_at_rest:
                    decided = "its process ended while others ran on"
                    self._limit_log.note("landing_wait", decided, log)
                del self._leaving[peer]
                peer.send(None)

    def _note_idle_ranks(self, faults: int) -> None:
        """Log, once for each count of faults, the ranks that are idle outside the emulator."""
        for member in self._members:
            status, key = member.current_status, (member.log.world, member.log.rank, faults)
            if status and status.activity is wire.Activity.IDLE and key not in self._met_idle:
                self._met_idle.add(key)
                decided = "the fault met it where it was idle outside the emulator"
                self._limit_log.note("landing_idle", decided, member.log)
