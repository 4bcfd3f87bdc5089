"""What one rank of a plan has seen of its training, beside its memory. Ranks are the job's."""

from collections.abc import Collection

from msgspec import Struct

Ranks = tuple[int, ...]


class Batch(Struct, frozen=True, omit_defaults=True):
    """What entered the model on one rank in one step. A count is None if it is in doubt.

    Both are 0 on a later stage of a pipeline.
    """

    tokens: int | None
    samples: int | None
    shared_by: Ranks = ()  # These work on this very batch, as tensor-parallel ranks do.


class GradientSum(Struct, frozen=True, omit_defaults=True):
    """How many elements of gradients one rank has given to a group's reductions in one step."""

    ranks: Ranks
    elements: int
    is_scattered: bool = False  # Each rank gets only a part of the sum.


class SavedState(Struct, frozen=True, omit_defaults=True):
    """What one rank holds of the job's checkpoint, whether or not others hold it too."""

    trained_elements: int  # of the weights that get gradients
    trained_bytes: int
    frozen_bytes: int
    buffer_bytes: int
    updated_elements: int  # by this rank's optimizers, which may have only a shard
    optimizer_bytes: int  # with master weights
    # So many ranks split the model's layers, and each of them has these shares of the weights.
    split_among: int = 1
    unsplit_share: float = 0.0
    maybe_unsplit_share: float = 0.0


class Training(Struct, frozen=True, omit_defaults=True):
    """One rank's part in its latest step."""

    batch: Batch | None
    state: SavedState
    gradient_sums: tuple[GradientSum, ...] = ()
    # The most floats that one group has gathered between a step and the next pass, and its size.
    gathered_elements: int = 0
    gathered_among: int = 1
    stage_peers: Ranks = ()  # It exchanges messages with these between its passes.
    exchanges_activations: bool = False  # with ranks that have another batch, as for experts
    hang_timeout_ns: int | None = None  # the longest that a group of it would wait for a peer


def longest_hang_timeout(timeouts: Collection[int | None]) -> int | None:
    """Return the longest wait for a hung peer, or None if one has no end or there is none."""
    if None in timeouts:
        return None
    return max(filter(None, timeouts), default=None)
