"""The blocks into which the allocator divides its segments, and the pools of the free ones."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import msgspec
import torch

from npu_async.device.driver_error import Range
from npu_async.device.stream import Stream
from npu_async.engine.actor import Signal
from npu_async.events.graphs import PoolId

# These are the names that torch's memory snapshots give to the steps of an allocator.
Action = Literal[
    "alloc",
    "free_requested",
    "free_completed",
    "segment_alloc",
    "segment_free",
    "segment_map",
    "segment_unmap",
]
_ADDRESS_BITS = 64


def _no_storage() -> None:
    return None


class Allocation(msgspec.Struct, eq=False):
    """The storage that occupies a block."""

    id: int
    nbytes: int
    itemsize: int
    padding: int = 0  # its last bytes, which hold no data
    label: str | None = None
    used_on: tuple[Stream, ...] = ()
    # This returns the bytes, which a front door has only after the allocation has succeeded, and
    # which move when they are shared. In a replay there are none.
    storage: Callable[[], torch.UntypedStorage | None] = _no_storage


@dataclass(slots=True, eq=False, repr=False)
class Block:
    """A range of a segment, linked to its neighbours there.

    It is live, waiting for other streams, cached, or an expandable segment's unmapped range.
    """

    address: int
    size: int
    pool: "Pool"
    pages: "Pages | None" = None  # if its segment is expandable
    previous: "Block | None" = None
    next: "Block | None" = None
    allocation: Allocation | None = None
    cached: bool = False
    mapped: bool = True
    cached_at: int = 0  # how many large requests there had been, which gives its age

    @property
    def stream(self) -> int:
        return self.pool.stream

    @property
    def small(self) -> bool:
        return self.pool.small

    @property
    def is_split(self) -> bool:
        return self.previous is not None or self.next is not None

    def overlaps(self, span: Range) -> bool:
        return self.address < span.address + span.nbytes and span.address < self.address + self.size

    def cut(self, size: int) -> "Block":
        """Keep the first `size` bytes, and return the rest as a new block that is in no pool."""
        following = self.next
        rest = Block(self.address + size, self.size - size, self.pool, self.pages, self, following)
        if following is not None:
            following.previous = rest
        self.size, self.next = size, rest
        return rest

    def absorb(self, following: "Block") -> None:
        """Grow by the next block of the segment, which ceases to exist."""
        self.size += following.size
        self.next = after = following.next
        if after is not None:
            after.previous = self


@dataclass(frozen=True, slots=True)
class Pages:
    """Says where the pages of an expandable segment begin, and how large they are."""

    base: int
    size: int


@dataclass(slots=True, eq=False, repr=False)
class Pool:
    """Holds one stream's free blocks for small or for large requests."""

    stream: int
    small: bool
    owner: PoolId | None = None  # if it is a part of a private pool
    blocks: list[Block] = field(default_factory=list)  # the cached ones, by size and address
    unmapped: list[Block] = field(default_factory=list)
    # Each block's size and address are kept as one number, since that is the quickest to search.
    _keys: list[int] = field(default_factory=list)

    def add(self, block: Block) -> None:
        key = block.size << _ADDRESS_BITS | block.address
        index = bisect_left(self._keys, key)
        self._keys.insert(index, key)
        self.blocks.insert(index, block)
        block.cached = True

    def remove(self, block: Block) -> None:
        index = bisect_left(self._keys, block.size << _ADDRESS_BITS | block.address)
        del self._keys[index], self.blocks[index]
        block.cached = False

    def first_with(self, size: int) -> int:
        """Return the index of the first cached block that has at least this size."""
        return bisect_left(self._keys, size << _ADDRESS_BITS)


@dataclass(slots=True, eq=False, repr=False)
class Waiting:
    """Holds a freed block, and what has to be over on each other stream before it is reused."""

    block: Block
    signals: dict[Stream, Signal]


# It is called after each step. The block changes later, so it must copy what it needs of it.
Watcher = Callable[[Action, Block], None]
