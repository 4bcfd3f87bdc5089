"""The job's processes as the coordinator knows them, and when they may all skip ahead."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from npu_async.dropin.job import wire
from npu_async.dropin.job.server import Peer
from npu_async.events.inputs import NewGroup
from npu_async.events.rank_log import Outages, RankLog
from npu_async.settings.fold import Fold
from npu_async.settings.real_time import LIMITS

_FRESH_SECONDS = 1.0


def host_of(node: str) -> str:
    """Name the `run` that a node belongs to, which may have started several torchrun agents."""
    return node.rpartition("/")[0]


@dataclass(eq=False)
class World:
    """Holds what the coordinator knows of the processes whose ranks are numbered together."""

    number: int
    roles: dict[str, str] = field(default_factory=dict)  # by the name that a process gives
    members: list["Member"] = field(default_factory=list)  # with those that have left
    outages: Outages = field(default_factory=dict)
    latest_outage: float = -math.inf  # when it was heard of
    attempts: Counter[int] = field(default_factory=Counter)  # by rank, as are the next two
    exited: dict[int, float] = field(default_factory=dict)  # as the launcher has told
    welcomed: dict[int, float] = field(default_factory=dict)  # the last time

    def live_beside(self, member: "Member | None") -> list["Member"]:
        """Return its live members, without this one."""
        return [other for other in self.members if other.left is None and other is not member]

    def vacated_at(self, rank: int) -> float | None:
        """Return when a process with this rank last left, or None if none has."""
        times = (member.left for member in self.members if member.log.rank == rank)
        return max(filter(None, times), default=None)


@dataclass(eq=False)
class Member:
    """Holds what the coordinator knows of a process that uses a device."""

    peer: Peer
    process_id: int
    log: RankLog
    world: World
    is_remote: bool
    node: str
    machine: str
    origin: wire.Origin
    port: str | None = None  # These two are as in its latest `Hello`.
    store: str | None = None
    started: float = field(default_factory=time.monotonic)
    last_heard: float = field(default_factory=time.monotonic)
    last_call: float = field(default_factory=time.monotonic)
    left: float | None = None
    has_ended: bool = False  # by its goodbye, or by its events if a signal comes between the two
    t_ns: int = 0
    letters: int = 0  # how many it has been sent
    outbox: list[wire.FromCoordinator] = field(default_factory=list)
    usage_askers: list[Peer] = field(default_factory=list)
    holds: dict[int, int] = field(default_factory=dict)  # bytes, by physical id
    status: wire.ProcessStatus | None = None  # None once it has done something since
    groups: dict[str, tuple[int, ...]] = field(default_factory=dict)  # real ranks, by store

    @property
    def pid(self) -> int:
        return self.origin.pids[0]

    @property
    def host(self) -> str:
        return host_of(self.node)

    @property
    def is_fresh(self) -> bool:
        """Return whether it has reported lately, so that its status and clock can be trusted."""
        return time.monotonic() - self.last_heard < _FRESH_SECONDS

    @property
    def is_out_of_reach(self) -> bool:
        """Return whether it is on another machine, and has been silent for too long."""
        return self.is_remote and time.monotonic() - self.last_heard > LIMITS.node_silence

    @property
    def current_status(self) -> wire.ProcessStatus | None:
        """Return its status, or None if it has yet to act on a letter."""
        status = self.status
        return status if status and status.heard == self.letters and not self.outbox else None

    def send_letter(self, t_ns: int) -> None:
        """Send all that is in its outbox as one letter."""
        letter = wire.Letter(t_ns, self.outbox)
        self.outbox = []
        self.letters += 1
        self.peer.send(letter, is_answer=False)

    def is_blocked(self, seconds: float) -> bool:
        """Return whether it has lately reported a wait of at least so long in the emulator."""
        status = self.status
        if status is None or not self.is_fresh:
            return False
        return status.blocked_for is not None and status.blocked_for >= seconds


class Members:
    """Holds the live members. The coordinator's thread changes it, and the launcher polls it."""

    def __init__(self, fold: Fold | None) -> None:
        self._fold = fold
        self.live: dict[Peer, Member] = {}
        self._by_group: defaultdict[str, dict[int, Member]] = defaultdict(dict)  # by group and rank
        self._last_left = -math.inf

    def __iter__(self) -> Iterator[Member]:
        return iter(tuple(self.live.values()))

    def join_group(self, member: Member, group: NewGroup) -> None:
        real = group.ranks if self._fold is None else self._fold.real_in(group.ranks)
        member.groups[group.store or ""] = real
        self._by_group[group.store or ""][group.rank or 0] = member

    def remove(self, member: Member) -> None:
        member.left = self._last_left = time.monotonic()
        del self.live[member.peer]
        self.note_holds(member, dict.fromkeys(member.holds, 0))

    def tell_all(self, message: wire.FromCoordinator) -> None:
        """Put the message in every live member's outbox, to be sent with the next batch."""
        for member in self:
            member.outbox.append(message)

    def note_holds(self, member: Member, holds: dict[int, int]) -> None:
        """Record how much memory a process holds, and tell those who share a device with it."""
        changed = [device for device in holds if holds[device] != member.holds.get(device)]
        member.holds = holds
        for neighbour in self._neighbours(member):
            for device in changed:
                if device in neighbour.holds:
                    neighbour.outbox.append(self.others_on(neighbour, device))

    def others_on(self, member: Member, device: int) -> wire.OthersHold:
        """Return what the other processes of a member's node hold on one of its devices."""
        sharers = (other for other in self._neighbours(member) if device in other.holds)
        held = tuple((other.log.rank, other.holds[device]) for other in sharers)
        return wire.OthersHold(device, held)

    def has_successor(self, member: Member) -> bool:
        """Return whether a later attempt of its rank has already joined a group."""
        log = member.log
        return any(
            other.log.rank == log.rank and other.log.attempt > log.attempt and other.groups
            for other in member.world.live_beside(member)
        )

    def all_blocked(self, seconds: float) -> list[wire.ProcessStatus] | None:
        """Return the blocked processes' statuses if no one is left to release them, or None."""
        if time.monotonic() - self._last_left < seconds:
            return None  # a launcher or a monitor may be about to act on that
        blocked = {member for member in self if member.is_blocked(seconds)}
        if not blocked:
            return None
        for member in self:
            if member in blocked:
                if self._could_be_released(member, blocked):
                    return None
            elif member.status is None or member.status.deadline is not None:
                return None  # it is no one's partner, but a skip would fire its timers
        return [member.status for member in self if member in blocked and member.status]

    def _neighbours(self, member: Member) -> Iterator[Member]:
        """Yield the other processes of a member's node."""
        return (other for other in self if other is not member and other.node == member.node)

    def _could_be_released(self, waiter: Member, blocked: set[Member]) -> bool:
        """Return whether a rank of one of the waiter's groups may still act."""
        return not all(
            self._is_out(waiter, store, rank, blocked)
            for store, ranks in waiter.groups.items()
            for rank in ranks
        )

    def _is_out(self, waiter: Member, store: str, rank: int, blocked: set[Member]) -> bool:
        """Return whether a rank of a group is blocked too, or has left since the waiter started.

        A rank that has yet to arrive is waited for, also in a later attempt.
        """
        partner = self._by_group[store].get(rank)
        if partner is not None and partner.left is None:
            return partner in blocked
        successors = [other for other in waiter.world.live_beside(None) if other.log.rank == rank]
        if successors:
            return all(successor in blocked for successor in successors)
        left = waiter.world.exited.get(rank, 0)
        if partner is not None and partner.left is not None:
            left = max(left, partner.left)
        return left > waiter.started
