"""The job's processes as the coordinator knows them, and when they may all skip ahead."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from npu_async.dropin.job import wire
from npu_async.dropin.job.server import Peer
from npu_async.events.inputs import NewGroup
from npu_async.events.rank_log import RankLog
from npu_async.settings.real_time import LIMITS

_FRESH_SECONDS = 1.0


def host_of(node: str) -> str:
    """Name the `run` that a node belongs to, which may have started several torchrun agents."""
    return node.rpartition("/")[0]


@dataclass(eq=False)
class Member:
    """A process that uses a device."""

    peer: Peer
    process_id: int
    log: RankLog
    is_remote: bool
    node: str
    machine: str
    pid: int
    started: float = field(default_factory=time.monotonic)
    last_heard: float = field(default_factory=time.monotonic)
    last_call: float = field(default_factory=time.monotonic)
    left: float | None = None
    has_ended: bool = False  # by its goodbye, or by its events if a signal comes between the two
    t_ns: int = 0
    letters: int = 0
    outbox: list[wire.FromCoordinator] = field(default_factory=list)
    usage_askers: list[Peer] = field(default_factory=list)
    holds: dict[int, int] = field(default_factory=dict)  # bytes, by physical id
    status: wire.Status | None = None  # None once it has done something since
    groups: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @property
    def host(self) -> str:
        return host_of(self.node)

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() - self.last_heard < _FRESH_SECONDS

    @property
    def is_out_of_reach(self) -> bool:
        return self.is_remote and time.monotonic() - self.last_heard > LIMITS.node_silence

    @property
    def current_status(self) -> wire.Status | None:
        """None if it has yet to act on a letter."""
        status = self.status
        return status if status and status.heard == self.letters and not self.outbox else None

    def is_blocked(self, seconds: float) -> bool:
        status = self.status
        if status is None or not self.is_fresh:
            return False
        return status.blocked_for is not None and status.blocked_for >= seconds


class Members:
    """Changed only on the coordinator's thread. The launcher polls `live`."""

    def __init__(self) -> None:
        self.live: dict[Peer, Member] = {}
        self.exited: dict[int, float] = {}  # by rank, as the launcher has told
        self.welcomed: dict[int, float] = {}  # by rank, the last time
        self._by_group: defaultdict[str, dict[int, Member]] = defaultdict(dict)  # by group and rank
        self._last_left = -math.inf

    def __iter__(self) -> Iterator[Member]:
        return iter(tuple(self.live.values()))

    def join_group(self, member: Member, group: NewGroup) -> None:
        member.groups[group.store or ""] = group.ranks
        self._by_group[group.store or ""][group.rank or 0] = member

    def remove(self, member: Member) -> None:
        member.left = self._last_left = time.monotonic()
        del self.live[member.peer]
        self.note_holds(member, dict.fromkeys(member.holds, 0))

    def note_holds(self, member: Member, holds: dict[int, int]) -> None:
        """Tells those who share a device with it."""
        changed = [device for device in holds if holds[device] != member.holds.get(device)]
        member.holds = holds
        for other in self:
            if other is not member and other.node == member.node:
                other.outbox += [
                    self.others(other, each) for each in changed if each in other.holds
                ]

    def others(self, member: Member, device: int) -> wire.OthersHold:
        near = (each for each in self if each is not member and each.node == member.node)
        held = ((each.log.rank, each.holds[device]) for each in near if device in each.holds)
        return wire.OthersHold(device, tuple(held))

    def has_successor(self, member: Member) -> bool:
        log = member.log
        later = (e for e in self if e.log.rank == log.rank and e.log.attempt > log.attempt)
        return any(each.groups for each in later)

    def all_blocked(self, seconds: float) -> list[wire.Status] | None:
        """The blocked processes' states, if no one is left who could release them."""
        if time.monotonic() - self._last_left < seconds:
            return None  # a launcher or a monitor may be about to act on that
        blocked = {member for member in self if member.is_blocked(seconds)}
        if not blocked:
            return None
        for member in self:
            if member in blocked:
                if not all(
                    self._is_out(member, *partner, blocked) for partner in self._partners(member)
                ):
                    return None
            elif member.status is None or member.status.deadline is not None:
                return None  # it is no one's partner, but a skip would fire its timers
        return [member.status for member in self if member in blocked and member.status]

    @staticmethod
    def _partners(member: Member) -> Iterator[tuple[str, int]]:
        return ((store, rank) for store, ranks in member.groups.items() for rank in ranks)

    def _is_out(self, waiter: Member, store: str, rank: int, blocked: set[Member]) -> bool:
        """A rank that has yet to arrive is waited for, also in a later attempt."""
        partner = self._by_group[store].get(rank)
        if partner is not None and partner.left is None:
            return partner in blocked
        successors = [each for each in self if each.log.rank == rank]
        if successors:
            return all(each in blocked for each in successors)
        left = max(partner.left or 0 if partner else 0, self.exited.get(rank, 0))
        return left > waiter.started
