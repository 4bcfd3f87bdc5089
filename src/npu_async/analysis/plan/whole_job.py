"""Adds up the ranks' batches and states, so that what several of them share counts once."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from npu_async.events.training import Batch, GradientSum, Ranks, Training
from npu_async.settings.fold import Fold

_NEARLY_ALL = 0.97  # Buckets are padded, and a few parameters may get no gradient.
_FEW = 0.01  # of the gradients; a smaller sum may be of a loss or a norm


class Member(NamedTuple):
    """A real rank's report, and how many ranks of the job it stands for."""

    training: Training
    stands_for: int


@dataclass(frozen=True)
class GlobalBatch:
    """What the whole job trains on in one step. A count is None unless it is known."""

    tokens: int | None = None
    samples: int | None = None


@dataclass(frozen=True)
class CheckpointSize:
    """The bytes of the job's state, with each counted once."""

    weights: int
    optimizer: int  # with master weights
    least: int  # in all, if ranks that may hold copies of each other's do so
    has_replica: bool  # Every byte is on two ranks or more.

    @property
    def total(self) -> int:
        return self.weights + self.optimizer


def members_of(trainings: Mapping[int, Training | None], fold: Fold | None) -> list[Member]:
    """Return the real ranks' reports, or none if they do not speak for the whole job."""
    members = []
    for rank, training in trainings.items():
        if training is None:
            return []
        if fold is None or not fold.has_played_ranks:
            members.append(Member(training, 1))
        elif any(fold.kind_of(peer) == fold.kind_of(rank) for peer in training.stage_peers):
            return []  # Stages are played from other stages, as in too long a chain.
        else:
            members.append(Member(training, len(fold.played_from(rank))))
    return members


def global_batch(members: Sequence[Member]) -> GlobalBatch:
    """Return the step's tokens and samples, if the ranks' calls show whose batches differ."""
    fed = _fed(members)
    if not fed or any(training.batch is None for training, _ in members):
        return GlobalBatch()
    batches = _distinct_batches(members)
    for training, _ in fed:
        # Ranks with other batches have to sum their gradients, and those with the same do not.
        summed = [found for found in training.gradient_sums if _covers(found, training) > _FEW]
        if _reach(found.ranks for found in summed) < round(batches) or _sums_in_vain(training):
            return GlobalBatch()
    tokens = _total(fed, lambda batch: batch.tokens)
    # Ranks that all have a batch and yet exchange messages may each have a part of every sample.
    if len(fed) == len(members) and any(training.stage_peers for training, _ in fed):
        return GlobalBatch(tokens)
    return GlobalBatch(tokens, _total(fed, lambda batch: batch.samples))


def checkpoint_size(members: Sequence[Member]) -> CheckpointSize | None:
    """Return the size of the job's state, or None if it has none."""
    updated = sum(training.state.updated_elements * count for training, count in members)
    if not updated:
        return None
    held = sum(training.state.optimizer_bytes * count for training, count in members)
    weights = optimizer = least = 0.0
    has_replica = True
    for training, count in members:
        state = training.state
        weights_share, elements, covered, copies = _own_part(training)
        unsplit = 1 - 1 / state.split_among
        kept = count * (1 - state.unsplit_share * unsplit)
        readers = _reach(found.ranks for found in training.gradient_sums)
        own_weights = (state.trained_bytes + state.frozen_bytes) * weights_share
        own_weights += state.buffer_bytes * min(weights_share, 1 / readers)
        own_optimizer = elements * held / updated
        weights += kept * own_weights
        optimizer += kept * own_optimizer
        has_replica &= covered >= _NEARLY_ALL and copies >= 2 * _NEARLY_ALL
        certain = _certain_share(training, covered, weights_share, members)
        certain *= 1 - state.maybe_unsplit_share * unsplit
        least += kept * certain * (own_weights + own_optimizer)
    total = round(weights) + round(optimizer)
    return CheckpointSize(
        weights=round(weights),
        optimizer=round(optimizer),
        least=total if least >= _NEARLY_ALL * total else round(least),
        has_replica=has_replica,
    )


class _Part(NamedTuple):
    """What one rank would write, if those that hold the same bytes shared the work evenly."""

    weights_share: float  # of those that it holds
    updated_elements: float
    covered: float  # the share of its gradients that other ranks end up with too
    copies: float  # of its optimizer state, in the whole job


def _own_part(training: Training) -> _Part:
    """Return a rank's part. Ranks that all-reduce a gradient hold copies of its weight."""
    state = training.state
    share, covered = _share_by_all_reduces(training)
    others = state.trained_elements - state.updated_elements  # that other ranks' optimizers update
    if state.trained_elements and _scattered(training) >= _NEARLY_ALL * others > 0:
        elements = state.updated_elements * share
        return _Part(elements / state.trained_elements, elements, covered, 1 / share)
    if training.gathered_elements >= others / 2 > 0:
        copies = 1 / (share * training.gathered_among)
        return _Part(share, state.trained_elements * share, covered, copies)
    return _Part(share, state.updated_elements * share, covered, 1 / share)


def _share_by_all_reduces(training: Training) -> tuple[float, float]:
    """Return one over the mean number of copies of a gradient, and the share that has copies."""
    sums = [found for found in training.gradient_sums if not found.is_scattered]
    whole = [found.ranks for found in sums if _covers(found, training) >= _NEARLY_ALL]
    share, left = 1.0, 1.0
    for found in sorted(sums, key=lambda found: -len(found.ranks)):
        if not any(set(found.ranks) <= set(ranks) for ranks in whole):
            part = min(left, _covers(found, training))
            share -= part * (1 - 1 / len(found.ranks))
            left -= part
    return share / _reach(whole), 1.0 if whole else 1 - left


def _covers(found: GradientSum, training: Training) -> float:
    """Return the share of the rank's gradients in a sum, which may be one of its shard alone."""
    state = training.state
    of_its_shard = found.elements / max(1, state.updated_elements)
    if _scattered(training) and _NEARLY_ALL <= of_its_shard <= 1 / _NEARLY_ALL:
        return 1.0
    return min(1.0, found.elements / max(1, state.trained_elements))


def _scattered(training: Training) -> int:
    return sum(found.elements for found in training.gradient_sums if found.is_scattered)


def _certain_share(
    training: Training, covered: float, share: float, members: Sequence[Member]
) -> float:
    """Return how much of a rank's part is left if weights that no HCCL call reduces are copies.

    They are if the gradients travel in another way, compressed or through gloo, or not every step.
    """
    has_experts = training.exchanges_activations and bool(training.gradient_sums)
    if covered >= _NEARLY_ALL or _scattered(training) or has_experts:
        return 1.0
    copies = _distinct_batches(members) or sum(count for _, count in members)
    return min(1.0, 1 / (max(1.0, copies) * share))


def _reach(groups: Iterable[Ranks]) -> int:
    """Return how many ranks these groups of one rank connect, if they cross as a mesh's do."""
    reach, seen = 1, set[int]()
    for ranks in sorted(groups, key=len, reverse=True):
        if len(seen.intersection(ranks)) <= 1:
            reach *= len(ranks)
            seen.update(ranks)
    return reach


def _fed(members: Sequence[Member]) -> list[Member]:
    """Return the ranks at which tokens enter the model, or if there are none, samples."""
    batches = [(member, batch) for member in members if (batch := member.training.batch)]
    with_tokens = [member for member, batch in batches if batch.tokens != 0]
    return with_tokens or [member for member, batch in batches if batch.samples != 0]


def _distinct_batches(members: Sequence[Member]) -> float:
    return _sum_once(_fed(members), lambda _: 1)


def _total(fed: Sequence[Member], count_of: Callable[[Batch], int | None]) -> int | None:
    if not all(training.batch and count_of(training.batch) for training, _ in fed):
        return None
    return round(_sum_once(fed, count_of))


def _sum_once(fed: Sequence[Member], count_of: Callable[[Batch], int | None]) -> float:
    """Add up a count of each batch, once for all the ranks that share it."""
    return sum(
        (count_of(training.batch) or 0) * count / max(1, len(training.batch.shared_by))
        for training, count in fed
        if training.batch is not None
    )


def _sums_in_vain(training: Training) -> bool:
    """Return whether ranks that seem to share a batch also sum most of their gradients."""
    shared_by = training.batch.shared_by if training.batch else ()
    sums = (found for found in training.gradient_sums if found.ranks == shared_by)
    return any(_covers(found, training) > 0.5 for found in sums)
