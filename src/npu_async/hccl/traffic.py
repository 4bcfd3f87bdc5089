"""The transfers that are under way, and how they and slow links hold each other up."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from npu_async.engine.actor import Actor
from npu_async.engine.engine import Engine, Timer
from npu_async.hccl.cost import WHOLE, Cost, Link
from npu_async.hccl.route import Route
from npu_async.hccl.work import BaseWork

# One direction of a link at a rank: its kind, the other end unless it is a port, and if outwards.
_Lane = tuple[Link, int | None, bool]
# For each kind of link, the most that other transfers use of one lane that a transfer needs.
_Crowding = tuple[tuple[Link, int], ...]


class SlowLink(Struct, eq=False):
    """Says that a rank's links, or the one to `peer`, have `factor` times less bandwidth."""

    rank: int
    peer: int | None
    factor: float
    duration: int | None  # None if it has no end


class _Restored(Struct):
    """Says that a slow link's time is up."""

    link: SlowLink


class _ShareOut:
    """Says that a transfer has started or ended at a rank that has others."""


@dataclass(slots=True, eq=False)
class Flow:
    """A transfer on its links. Once its time is up, `arrival` is sent to `owner`."""

    works: Sequence[BaseWork]
    route: Route
    cost: Cost
    sender: int | None  # None for a collective, which uses its links in both directions
    owner: Actor
    arrival: object
    duration: int = 0  # of the whole transfer, at its present pace
    timer: Timer = (0, 0)
    crowding: dict[int, _Crowding] = field(default_factory=dict)  # by rank, where there is any
    # How many ranks have each crowding, so that a change at one needs no look at the others.
    crowded_ranks: dict[_Crowding, int] = field(default_factory=dict)

    def lanes_at(self, rank: int) -> Iterator[tuple[_Lane, int]]:
        """Yield the lanes that it uses at a rank, each with its share of that lane's time."""
        directions = (True, False) if self.sender is None else (rank == self.sender,)
        for link, share in self.cost.shares.items():
            for peer in self.route.mates_of(rank) if link is Link.MESH else (None,):
                for is_outwards in directions:
                    yield (link, peer, is_outwards), share

    def set_crowding(self, rank: int, crowding: _Crowding) -> bool:
        """Note how crowded its lanes are at a rank, and return whether that has changed."""
        before = self.crowding.get(rank, ())
        if before == crowding:
            return False
        if before:
            del self.crowding[rank]
            self.crowded_ranks[before] -= 1
            if not self.crowded_ranks[before]:
                del self.crowded_ranks[before]
        if crowding:
            self.crowding[rank] = crowding
            self.crowded_ranks[crowding] = self.crowded_ranks.get(crowding, 0) + 1
        return True


class Traffic(Actor):
    """Times the transfers of all communicators.

    Transfers that use a link in the same direction get equal shares of it, and each goes at the
    pace of its slowest link of each kind. The paces are worked out again once in each instant at
    which a transfer starts or ends beside another, so one that is alone costs just its timer.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine, "traffic")
        self._flows: dict[Flow, None] = {}
        self._by_rank: defaultdict[int, dict[Flow, None]] = defaultdict(dict)
        self._changed: dict[int, None] = {}  # the ranks whose lanes have to be shared out again
        self._slow_links: list[SlowLink] = []

    def start(self, flow: Flow) -> None:
        flow.duration = self._duration(flow) if self._slow_links else flow.cost.duration
        flow.timer = flow.owner.send_at(self.engine.now() + flow.duration, flow.arrival)
        self._flows[flow] = None
        for rank in flow.route.watched:
            flows = self._by_rank[rank]
            if flows:
                self._note_change(rank)
            flows[flow] = None

    def end(self, flow: Flow) -> None:
        """Take a transfer off its links, whether or not its time is up."""
        self.engine.cancel(flow.timer)
        del self._flows[flow]
        for rank in flow.route.watched:
            flows = self._by_rank[rank]
            del flows[flow]
            if flows:
                self._note_change(rank)

    def slow_down(self, link: SlowLink) -> None:
        self._slow_links.append(link)
        self.send_after(link.duration, _Restored(link))
        self._set_paces(self._flows)

    def handle(self, message: object) -> None:
        match message:
            case _ShareOut():
                changed, self._changed = self._changed, {}
                self._set_paces({flow: None for rank in changed for flow in self._share_out(rank)})
            case _Restored(link):
                self._slow_links.remove(link)
                self._set_paces(self._flows)

    def _note_change(self, rank: int) -> None:
        if not self._changed:
            self.deliver(_ShareOut())
        self._changed[rank] = None

    def _share_out(self, rank: int) -> Iterator[Flow]:
        """Tell each transfer at a rank how crowded its lanes are, and yield it if that is news."""
        lanes = {flow: list(flow.lanes_at(rank)) for flow in self._by_rank[rank]}
        used: Counter[_Lane] = Counter()
        for own in lanes.values():
            for lane, share in own:
                used[lane] += share
        for flow, own in lanes.items():
            by_others: dict[Link, int] = {}
            for lane, share in own:
                if used[lane] - share > by_others.get(lane[0], 0):
                    by_others[lane[0]] = used[lane] - share
            if flow.set_crowding(rank, tuple(by_others.items())):
                yield flow

    def _set_paces(self, flows: dict[Flow, None]) -> None:
        """Move the end of each transfer whose pace has changed, keeping the part that is done."""
        now = self.engine.now()
        for flow in flows:
            left, duration = flow.timer[0] - now, self._duration(flow)
            if left > 0 and duration != flow.duration:
                self.engine.cancel(flow.timer)
                end = now + left * duration // flow.duration
                flow.timer, flow.duration = flow.owner.send_at(end, flow.arrival), duration

    def _duration(self, flow: Flow) -> int:
        """Return how long the whole of a transfer would take, with its links as they are now."""
        by_others = dict.fromkeys(Link, 0)
        for crowding in flow.crowded_ranks:
            for link, share in crowding:
                by_others[link] = max(by_others[link], share)
        factors = dict.fromkeys(Link, 1.0)
        for slow in self._slow_links:
            for link in _slowed_by(slow, flow.route):
                factors[link] = max(factors[link], slow.factor)
        slowdowns = {link: factors[link] * (1 + by_others[link] / WHOLE) for link in Link}
        return flow.cost.slowed_duration(slowdowns)


def _slowed_by(slow: SlowLink, route: Route) -> tuple[Link, ...]:
    """Return the kinds of a route's links of which one is slow."""
    if not route.has(slow.rank):
        return ()
    if slow.peer is None:
        return tuple(Link)
    return (route.link_between(slow.rank, slow.peer),) if route.has(slow.peer) else ()
