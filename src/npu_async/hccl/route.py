"""The links that join one set of ranks, and what each call costs on them."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from npu_async.hccl import cost
from npu_async.hccl.comm import position
from npu_async.hccl.cost import Cost, Link
from npu_async.hccl.dtypes import hccl_type
from npu_async.hccl.lowering import Plan, Primitive
from npu_async.hccl.topology import Ranks, Topology

_MAX_REMEMBERED = 1024


class Route:
    """Gives the costs of a group's collectives, or of the messages between a pair of ranks.

    No call takes a step in Python for each rank of a folded job, only for each real one.
    """

    def __init__(self, topology: Topology, algorithms: Mapping[int, str], ranks: Ranks) -> None:
        self.ranks = ranks
        self._topology = topology
        self._placement = topology.placement
        self._real = topology.real_in(ranks)
        self._levels = cost.levels_of(topology.spread(ranks), topology.chip, algorithms)
        self._costs: dict[tuple[Primitive, ...], Cost] = {}

    @functools.cached_property
    def watched(self) -> Ranks:
        """The ranks at whose links a transfer is seen to meet others.

        In a folded job these are the ones with a real chain, since any other runs ahead.
        """
        fold = self._topology.fold
        if fold is None:
            return self.ranks
        return tuple(filter(fold.has_real_chain, self._real)) or self._real

    def has(self, rank: int) -> bool:
        return position(self.ranks, rank) is not None

    def link_between(self, rank: int, peer: int) -> Link:
        """Return the kind of link that carries what one rank sends to another."""
        servers, pods = self._placement.servers, self._placement.pods
        if self._topology.chip.family != "A3":
            return Link.MESH if servers[rank] == servers[peer] else Link.ROCE
        if self._topology.card_of(rank) == self._topology.card_of(peer):
            return Link.DIE
        return Link.SWITCH if pods[rank] == pods[peer] else Link.ROCE

    def mates_of(self, rank: int) -> list[int]:
        """Return the other ranks that are on this one's server."""
        places = self._places_by_server[self._placement.servers[rank]]
        return [self.ranks[place] for place in places if self.ranks[place] != rank]

    def collective_cost(self, plans: Sequence[Plan]) -> Cost:
        """Return the cost of a collective, given the plans of its real ranks."""
        primitives = plans[0].primitives
        first = primitives[0]
        itemsize = hccl_type(first.dtype).itemsize
        if first.kind == "alltoall":
            # Looking its sizes up would take as long as adding them up does.
            loads = self._all_to_all_loads(plans, itemsize)
            kept = plans[0].sends[0] * itemsize
            return cost.all_to_all_cost(self._levels, self._topology.chip, loads, kept)
        if first.kind == "gather":
            primitives = (first._replace(numel=max(plan.sends[0] for plan in plans)),)
        return self._remembered(primitives)

    def message_cost(self, primitive: Primitive) -> Cost:
        """Return the cost of one send between the two ranks."""
        return self._remembered((primitive,))

    def _remembered(self, primitives: tuple[Primitive, ...]) -> Cost:
        known = self._costs.get(primitives)
        if known is None:
            if len(self._costs) >= _MAX_REMEMBERED:
                self._costs.clear()
            known = self._costs[primitives] = sum(map(self._cost_of, primitives), Cost(0))
        return known

    def _cost_of(self, primitive: Primitive) -> Cost:
        kind, itemsize = primitive.kind, hccl_type(primitive.dtype).itemsize
        if kind in ("send", "recv"):
            return cost.message_cost(self._levels, primitive.numel * itemsize)
        if kind in cost.IN_PLACE:
            elements = primitive.numel
        else:
            elements = sum(primitive.shares) or primitive.numel * len(self.ranks)
        return cost.collective_cost(kind, self._levels, elements * itemsize)

    def _all_to_all_loads(self, plans: Sequence[Plan], itemsize: int) -> Iterator[dict[Link, int]]:
        """Yield the bytes on each real rank's busiest links, for each direction."""
        for rank, plan in zip(self._real, plans, strict=True):
            for sizes in (plan.sends, plan.receives):
                yield {link: size * itemsize for link, size in self._load(rank, sizes).items()}

    def _load(self, rank: int, sizes: Sequence[int]) -> dict[Link, int]:
        """Return the elements on a rank's busiest link of each kind, given those for each peer."""
        load = dict.fromkeys(Link, 0)
        in_server = 0
        for place in self._places_by_server[self._placement.servers[rank]]:
            in_server += sizes[place]
            if self.ranks[place] != rank:
                link = self.link_between(rank, self.ranks[place])
                is_shared = link is not Link.MESH
                load[link] = (
                    load[link] + sizes[place] if is_shared else max(load[link], sizes[place])
                )
        by_hccs = in_server
        if self._topology.chip.family == "A3":
            by_hccs = sum(map(sizes.__getitem__, self._places_by_pod[self._placement.pods[rank]]))
        load[Link.SWITCH] += by_hccs - in_server
        load[Link.ROCE] = sum(sizes) - by_hccs
        return {link: size for link, size in load.items() if size}

    @functools.cached_property
    def _places_by_server(self) -> dict[int, list[int]]:
        return self._places_by(self._placement.servers)

    @functools.cached_property
    def _places_by_pod(self) -> dict[int, list[int]]:
        return self._places_by(self._placement.pods)

    def _places_by(self, locations: Sequence[int]) -> dict[int, list[int]]:
        """Return the positions in the group of the ranks at each location."""
        places = defaultdict(list)
        for place, rank in enumerate(self.ranks):
            places[locations[rank]].append(place)
        return places
