"""Which ranks of a large job really run, and from which of those each other rank is played."""

import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, NamedTuple

import msgspec
from msgspec.structs import replace

from npu_async.errors import InputError
from npu_async.settings.limits import MAX_PROCESSES, MAX_RANKS

# No more ranks than this are run because they exchange messages. Further peers are played.
MAX_CHAIN = 64
# A ring of up to so many ranks is run whole, since its ranks may have unequal work.
_MAX_RING = 8
_MAX_SOURCES = 16
Positive = Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]


class Axis(NamedTuple):
    """Says that ranks form chains or groups of `length`, each rank `stride` from the next."""

    stride: Positive
    length: Positive

    def divides(self, ranks: int) -> bool:
        return ranks % (self.stride * self.length) == 0

    def towards(self, rank: int, goal: int) -> int:
        """Return the rank of this one's group that has the place which `goal` has in its own."""
        own, wanted = (number // self.stride % self.length for number in (rank, goal))
        return rank + (wanted - own) * self.stride


class Messages(NamedTuple):
    """Describes one rank's call that sends or receives. All ranks are those of the whole job."""

    group: Sequence[int]
    rank: int
    targets: Collection[int]
    sources: Collection[int]
    sources_of_integers: Collection[int]


class Fold(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    """Splits a job's ranks into the real ones and those that are played.

    Ranks that exchange messages, such as a pipeline's stages, form a *chain*. Ranks at the same
    place of their chains are of one *kind*. The first rank's chain is real, and so has every kind.
    """

    nodes: Positive
    per_node: Positive
    faulty: tuple[int, ...] = ()  # A fault names these, so others are not played from them.
    chains: tuple[int, ...] = ()  # These are real too, each with its whole chain.
    sources: tuple[int, ...] = ()  # These are real by themselves.
    axes: tuple[Axis, ...] = ()
    rings: tuple[Axis, ...] = ()  # those of the axes along which messages go round

    @property
    def world_size(self) -> int:
        return self.nodes * self.per_node

    @functools.cached_property
    def real(self) -> tuple[int, ...]:
        """The ranks that have a process, in ascending order.

        They include a second of the first rank's kind, to show what only that rank does.
        """
        ranks = range(self.world_size)
        real = {self.world_size - 1, *self.sources, *filter(self.has_real_chain, ranks)}
        like_the_first = [rank for rank in ranks[1:] if self.kind_of(rank) == 0]
        if real.isdisjoint(like_the_first):
            real.update(like_the_first[:1])
        return tuple(sorted(real))

    @property
    def has_played_ranks(self) -> bool:
        return len(self.real) < self.world_size

    def is_real(self, rank: int) -> bool:
        return rank in self._real_set

    def real_in(self, group: Sequence[int]) -> tuple[int, ...]:
        """Return the real ranks of a group."""
        return tuple(rank for rank in group if rank in self._real_set)

    def healthy_in(self, group: Sequence[int]) -> tuple[int, ...]:
        """Return the real ranks of a group that no fault names."""
        return tuple(rank for rank in self.real_in(group) if rank not in self.faulty)

    def has_one_real_in(self, group: Sequence[int]) -> bool:
        return len(self._real_set.intersection(group)) == 1

    def kind_of(self, rank: int) -> int:
        """Return the rank of the first chain that is of this one's kind."""
        return rank - self._head_of(rank)

    def has_real_chain(self, rank: int) -> bool:
        return self._head_of(rank) in self._real_heads

    def models_in(self, group: Sequence[int]) -> tuple[int, ...]:
        """Return, for each rank of a group, the real one of that group whose calls it makes.

        That is the rank itself, or else the first healthy one of its kind, if the group has one.
        """
        key = tuple(group)
        if key not in self._models:
            real = sorted(self.real_in(key), key=lambda rank: (rank in self.faulty, rank))
            by_kind = {self.kind_of(rank): rank for rank in reversed(real)}
            self._models[key] = tuple(
                rank if rank in self._real_set else by_kind.get(self.kind_of(rank), real[0])
                for rank in key
            )
        return self._models[key]

    def played_from(self, rank: int) -> tuple[int, ...]:
        """Return the ranks of the whole job that a real one stands for, with itself."""
        models = self.models_in(range(self.world_size))
        return tuple(other for other, model in enumerate(models) if model == rank)

    def with_source(self, rank: int) -> "Fold":
        """Return the fold in which this rank is real, as one must be whose values others need."""
        if self.is_real(rank):
            return self
        if len(self.sources) >= _MAX_SOURCES:
            raise InputError(
                f"the job needs values from more than {_MAX_SOURCES} ranks that differ, so a few "
                "processes cannot stand for all; run it on fewer ranks, with --real-ranks all"
            )
        return replace(self, sources=(*self.sources, rank)).checked()

    def with_two_healthy(self, group: Sequence[int]) -> "Fold":
        """Return the fold with one more real rank in a group where faults leave one healthy."""
        played = [rank for rank in group if not self.is_real(rank)]
        if played and len(self.healthy_in(group)) == 1 < len(self.real_in(group)):
            return self.with_source(played[0])
        return self

    def with_groups(self, groups: Iterable[Sequence[int]]) -> "Fold":
        """Return the fold that has a real rank for each role that the job's groups show.

        Ranks have the same role if the groups that they are in have the same sizes.
        """
        sizes: list[list[int]] = [[] for _ in range(self.world_size)]
        for group in groups:
            for rank in group:
                sizes[rank].append(len(group))
        roles = [tuple(sorted(own)) for own in sizes]
        fold, represented = self, {roles[rank] for rank in self.real}
        for rank, role in enumerate(roles):
            if role not in represented:
                represented.add(role)
                fold = fold.with_source(rank)
        return fold

    def with_messages(self, messages: Messages) -> "Fold":
        """Return the fold that a call needs. That is this one if its played peers can stay so."""
        rank, peers = messages.rank, (*messages.sources, *messages.targets)
        unchained = (peer for peer in peers if not self.has_real_chain(peer))
        strangers = [peer for peer in unchained if self._head_of(peer) != self._head_of(rank)]
        goes_round = bool(messages.targets) and bool(messages.sources)
        is_a_long_ring = goes_round and len(messages.group) > _MAX_RING
        for peer in () if is_a_long_ring else strangers:
            longer = self._joining(messages.group, rank, peer, goes_round)
            if longer is None and not goes_round:  # A pipeline's stages differ more than a ring's.
                longer = self._without_rings()._joining(messages.group, rank, peer, False)
            if longer is not None:
                return longer.checked()
        for source in messages.sources_of_integers:
            if not self.is_real(source):
                if source in strangers:
                    return self.with_source(source)
                return replace(self, chains=(*self.chains, rank)).checked()
        return self

    def with_ties(self, groups: Sequence[Sequence[int]]) -> "Fold":
        """Return the fold in which a fault holds every real rank up as it would among all ranks.

        Played ranks never wait, so the ranks through which a wait spreads have to be real.
        `groups` are those in which one rank reduces during a step, the latest first.
        """
        axes = [axis for group in groups if (axis := self._axis_of(group))]
        fold = self
        for faulty, rank in itertools.product(self.faulty, self.real):
            for tie in _ranks_between(rank, self._head_of(faulty) + self.kind_of(rank), axes):
                if self.has_real_chain(rank) and not fold.has_real_chain(tie):
                    fold = replace(fold, chains=(*fold.chains, tie))
                elif not fold.is_real(tie):
                    fold = replace(fold, sources=(*fold.sources, tie))
        return self if fold.real == self.real else fold.checked()

    def with_partners(self, groups: Iterable[Sequence[int]]) -> "Fold":
        """Return the fold in which each of these groups has a second real rank to disagree with."""
        fold = self
        for group in groups:
            if len(group) > 1 and fold.has_one_real_in(group):
                partner = next(rank for rank in group if not fold.is_real(rank))
                fold = replace(fold, sources=(*fold.sources, partner))
        return fold.checked()

    def checked(self) -> "Fold":
        """Return this fold, or refuse it if it names a rank that it lacks or needs too many."""
        if self.world_size > MAX_RANKS:
            raise InputError(
                f"{self.nodes} nodes of {self.per_node} ranks are more than the limit of "
                f"{MAX_RANKS} ranks"
            )
        if (highest := max((0, *self.faulty, *self.chains))) >= self.world_size:
            raise InputError(f"no rank {highest} among ranks 0 to {self.world_size - 1}")
        if len(self.real) > MAX_PROCESSES:
            raise InputError(
                f"{len(self.real)} ranks would have to run, and the limit is {MAX_PROCESSES}"
            )
        return self

    @functools.cached_property
    def _real_set(self) -> frozenset[int]:
        return frozenset(self.real)

    @functools.cached_property
    def _real_heads(self) -> frozenset[int]:
        return frozenset(map(self._head_of, (0, *self.faulty, *self.chains)))

    @functools.cached_property
    def _models(self) -> dict[tuple[int, ...], tuple[int, ...]]:
        return {}

    def _head_of(self, rank: int) -> int:
        """Return the first rank of this one's chain."""
        for stride, length in self.axes:
            rank -= rank // stride % length * stride
        return rank

    def _axis_of(self, group: Sequence[int]) -> Axis | None:
        """Return the axis along which groups like this one divide the job, if they do."""
        strides = {second - first for first, second in itertools.pairwise(group)}
        if len(strides) != 1:
            return None
        axis = Axis(strides.pop(), len(group))
        return axis if axis.divides(self.world_size) else None

    def _without_rings(self) -> "Fold":
        return replace(self, axes=tuple(axis for axis in self.axes if axis not in self.rings))

    def _chain_length(self) -> int:
        return sum(self._head_of(rank) == 0 for rank in range(self.world_size))

    def _joining(
        self, group: Sequence[int], rank: int, peer: int, is_a_ring: bool
    ) -> "Fold | None":
        """Return the fold with the shortest chains that hold both ranks, unless they are too long.

        A group of its own, such as a pipeline's, is taken whole. Messages in the world's group or
        in a pair's show only their distance, so that chain grows until no message leaves it.
        """
        by_distance = (Axis(abs(peer - rank), length) for length in range(2, MAX_CHAIN + 1))
        candidates = [axis for axis in by_distance if axis.divides(self.world_size)]
        if len(group) < self.world_size and (whole := self._axis_of(group)):
            candidates.insert(0, whole)
        for axis in candidates:
            others = (other for other in self.axes if not _is_replaced(other, by=axis))
            rings = (*self.rings, axis) if is_a_ring else self.rings
            fold = replace(self, axes=(*others, axis), rings=rings)
            if fold._head_of(rank) == fold._head_of(peer):
                if fold._chain_length() > MAX_CHAIN:
                    return None
                if fold._chain_length() > self._chain_length():
                    return fold
        return None


def _ranks_between(rank: int, goal: int, axes: Sequence[Axis]) -> list[int]:
    """Return the ranks that lead from one rank to another, each in a group with the one before."""
    if any(axis.towards(rank, goal) == goal for axis in axes):
        return []
    between: list[int] = []
    for axis in axes:
        rank = axis.towards(rank, goal)
        if rank == goal:
            return between
        between.append(rank)
    return []


def _is_replaced(axis: Axis, by: Axis) -> bool:
    return axis.stride == by.stride and axis.length <= by.length
