"""The one rule for whether a job can still move by itself, and what waits for it not to."""

import time
from collections.abc import Callable

from npu_async.dropin.job import wire
from npu_async.dropin.job.members import Members
from npu_async.dropin.job.nodes import Nodes
from npu_async.dropin.job.server import Peer
from npu_async.dropin.job.skipping import Skipping
from npu_async.engine.paced_loop import PacedLoop
from npu_async.settings.limits import SECOND
from npu_async.settings.real_time import LIMITS

_SOON = SECOND // 20
_LOOK_SECONDS = 0.05  # between two looks, unless a step of the clock comes between them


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
        skipping: Skipping,
        note_limit: Callable[[str, str, int | None], None],
    ) -> None:
        self._loop, self._members, self._nodes, self._skipping = loop, members, nodes, skipping
        self._note_limit = note_limit
        self._since: float | None = None
        self._is_quiet = False  # by the latest look
        self._next_look = 0.0
        self._leaving: dict[Peer, tuple[float, int]] = {}  # with when each said goodbye, and who
        self._met_idle: set[tuple[int, int]] = set()  # ranks, with how many faults had fired

    def let_leave_at_rest(self, peer: Peer, rank: int) -> None:
        self._leaving[peer] = time.monotonic(), rank

    def update(self, is_disturbed: bool, fired: list[int]) -> None:
        """Act on the latest statuses. A stop waits only in a job that a fault has disturbed."""
        statuses = [member.current_status for member in self._members]
        activities = {status.activity if status else wire.Activity.WORKING for status in statuses}
        fabric_due = self._loop.next_deadline()
        if fabric_due is not None and fabric_due < self._loop.now_ns + _SOON:
            activities.add(wire.Activity.WORKING)
        is_awaited = any(status and status.awaits_rest is not None for status in statuses)
        is_awaited |= bool(self._leaving)
        due = self._skipping.next_timer()
        is_working, is_idle = wire.Activity.WORKING in activities, wire.Activity.IDLE in activities
        if is_working or not (due is not None or (is_awaited and is_idle)):
            self._is_quiet = False
            self._nodes.forget_look()
        else:
            self._look(None if is_awaited else due)
        is_at_rest = not is_working and (self._is_quiet or not is_idle)
        self._since = (self._since or time.monotonic()) if is_at_rest else None
        if is_awaited:
            self._answer(is_disturbed, fired)

    def _look(self, due: int | None) -> None:
        look = self._nodes.take_look()
        if look is not None:
            self._is_quiet = look.is_quiet
            if look.is_quiet and due is not None:
                self._skipping.step(due, look)
            elif due is not None:
                self._skipping.note_running()
        is_time = self._skipping.is_stepping or time.monotonic() >= self._next_look
        if is_time and not self._nodes.are_busy:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            is_first = due is not None and not self._skipping.has_looked
            self._nodes.order(self._loop.skipped, list(self._members) if is_first else None)

    def _answer(self, is_disturbed: bool, fired: list[int]) -> None:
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
        for peer, (since, rank) in tuple(self._leaving.items()):
            if is_at_rest or now - since > LIMITS.landing_wait:
                if not is_at_rest:
                    self._note_limit("landing_wait", "its process ended while others ran on", rank)
                del self._leaving[peer]
                peer.send(None)

    def _note_idle_ranks(self, faults: int) -> None:
        for member in self._members:
            status, key = member.current_status, (member.log.rank, faults)
            if status and status.activity is wire.Activity.IDLE and key not in self._met_idle:
                self._met_idle.add(key)
                decided = "the fault met it where it was idle outside the emulator"
                self._note_limit("landing_idle", decided, member.log.rank)
