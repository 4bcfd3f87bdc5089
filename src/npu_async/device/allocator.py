"""Keeps the caching allocator's books. The bytes themselves live in CPU tensors."""

import bisect
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from npu_async.device.allocator_config import AllocatorConfig
from npu_async.device.block_sizes import ROUNDING, round_up
from npu_async.device.driver_error import Range
from npu_async.device.memory_stats import MemoryStats, format_size
from npu_async.device.occupancy import Occupancy
from npu_async.device.ops import Op
from npu_async.device.stream import Stream
from npu_async.errors import Failure

_MIB = 1 << 20
BASE_ADDRESS = 0x12C0_0000_0000
_ADDRESS_SPACE = 1 << 40  # of an expandable segment
_WORKSPACE = -1  # a stream of its own, so that no tensor ever reuses the segment


@dataclass(slots=True, eq=False)
class Allocation:
    """The storage that occupies a block."""

    id: int
    nbytes: int
    itemsize: int
    padding: int = 0  # its last bytes, which hold no data
    label: str | None = None
    used_on: list[Stream] = field(default_factory=list)
    # This returns the bytes, which a front door has only after the allocation has succeeded, and
    # which move when they are shared. In a replay there are none.
    storage: Callable[[], torch.UntypedStorage | None] = lambda: None


@dataclass(slots=True, eq=False)
class Block:
    """A range of a segment, linked to its neighbours there. It is live, cached or waiting."""

    address: int
    size: int
    stream: int
    small: bool
    allocation: Allocation | None = None
    cached: bool = False
    previous: "Block | None" = None
    next: "Block | None" = None

    @property
    def is_split(self) -> bool:
        return self.previous is not None or self.next is not None

    def overlaps(self, span: Range) -> bool:
        return self.address < span.address + span.nbytes and span.address < self.address + self.size


_by_fit = operator.attrgetter("size", "address")


class Allocator:
    """Hands out the blocks of one process on one device, as torch_npu's allocator does."""

    def __init__(
        self, device_index: int, capacity: int, outside: Occupancy, config: AllocatorConfig
    ) -> None:
        self.outside = outside
        self.config = config
        self.live: dict[int, Block] = {}  # by allocation id
        self.stats = MemoryStats()
        self.allowed = None if config.fraction is None else int(config.fraction * capacity)
        self.capacity = capacity
        self.device_index = device_index
        self._cache: dict[tuple[int, bool], list[Block]] = {}
        self._awaiting_streams: list[tuple[Block, list[Op]]] = []
        self._next_address = BASE_ADDRESS
        self._ends: dict[tuple[int, bool], Block] = {}  # the last of each expandable segment

    @property
    def limit(self) -> int:
        """The most bytes that it can reserve."""
        return min(self.capacity - self.outside.total, self.share)

    @property
    def share(self) -> int:
        """The most bytes that the process's memory fraction allows."""
        return self.capacity if self.allowed is None else self.allowed

    @property
    def free_bytes(self) -> int:
        """The bytes of the device that no process holds."""
        return max(0, self.capacity - self.outside.total - self.stats.current("reserved_bytes"))

    def allocate(self, allocation: Allocation, stream: int) -> None:
        """Give the allocation a cached block or a new one, or raise if there is no room."""
        if allocation.nbytes == 0:
            return
        if allocation.nbytes >= 1 << 60:
            text = "NPU out of memory. Tried to allocate more than 1EB memory."
            raise Failure(text, kind=torch.OutOfMemoryError, reason="out-of-memory")
        self._release_finished()
        size = self._block_size(allocation.nbytes)
        block = self._best_fit(size, stream)
        if block is not None:
            self._uncache(block)
        else:
            if not self._has_room(size, stream):
                self.stats.counts["num_alloc_retries"] += 1
                self.empty_cache()
                if not self._has_room(size, stream):
                    raise self.out_of_memory(allocation.nbytes)
            block = self._new_segment(size, stream)
        self._split(block, size)
        block.allocation = allocation
        self.live[allocation.id] = block
        self.stats.change_blocks("allocation", "allocated_bytes", block.small, block.size)
        self._count_active(block, 1)

    def fits(self, nbytes: int, stream: int) -> bool:
        """Return whether a request can be served without emptying the cache."""
        return self._has_room(self._block_size(nbytes), stream) or self.has_cached(nbytes, stream)

    def has_cached(self, nbytes: int, stream: int) -> bool:
        """Return whether a cached block can serve a request."""
        return self._best_fit(self._block_size(nbytes), stream) is not None

    def free(self, allocation_id: int) -> None:
        """Put a block in the cache, once the streams that it was recorded on are done with it."""
        block = self.live.pop(allocation_id, None)
        if block is None:  # it had no bytes
            return
        assert block.allocation is not None
        self.stats.change_blocks("allocation", "allocated_bytes", block.small, -block.size)
        ops = [op for stream in block.allocation.used_on if (op := stream.unfinished())]
        if ops:
            self._awaiting_streams.append((block, ops))
        else:
            self._release(block)

    def allocation(self, allocation_id: int | None) -> Allocation | None:
        block = None if allocation_id is None else self.live.get(allocation_id)
        return block.allocation if block else None

    def allocations(self) -> Iterator[Allocation]:
        return (block.allocation for block in self.live.values() if block.allocation)

    def record_stream(self, allocation_id: int, stream: Stream) -> None:
        """Note that another stream than its own uses an allocation."""
        block = self.live.get(allocation_id)
        if block is None or block.allocation is None or block.stream == stream.id:
            return
        if stream not in block.allocation.used_on:
            block.allocation.used_on.append(stream)

    def drop_stream_events(self) -> None:
        """Free the blocks that wait for other streams, whether or not those are done."""
        waiting, self._awaiting_streams = self._awaiting_streams, []
        for block, _ in waiting:
            self._release(block)

    def empty_cache(self) -> None:
        """Give every segment, or page of an expandable one, that is wholly free to the device."""
        self.stats.counts["num_sync_all_streams"] += 1
        self.outside.workspaces.clear()
        self.drop_stream_events()
        for block in [block for pool in self._cache.values() for block in pool]:
            if self.config.expandable and block.stream != _WORKSPACE:
                self._unmap(block)
            elif not block.is_split:
                self._uncache(block)
                self.stats.change_blocks("segment", "reserved_bytes", block.small, -block.size)
                self.stats.counts["num_device_free"] += 1

    def used_workspace(self) -> Block:
        """Return a block that an operator has used and freed."""
        block = self._best_fit(ROUNDING.step, _WORKSPACE)
        if block is None:
            block = self._new_segment(ROUNDING.step, _WORKSPACE)
            self._put_in_cache(block)
        return block

    def overlapping(self, span: Range) -> list[Block]:
        return [block for block in self.blocks() if block.overlaps(span)]

    def blocks(self) -> list[Block]:
        """Return every block, be it live, waiting for a stream or cached."""
        cached = (block for pool in self._cache.values() for block in pool)
        waiting = (block for block, _ in self._awaiting_streams)
        return [*self.live.values(), *waiting, *cached]

    def out_of_memory(self, nbytes: int) -> Failure:
        """Count a request that cannot be served, and return its failure."""
        self.stats.counts["num_ooms"] += 1
        allocated, active, reserved = (
            self.stats.current(f"{name}_bytes") for name in ("allocated", "active", "reserved")
        )
        allowed = "" if self.allowed is None else f"{format_size(self.allowed)} allowed; "
        failure = Failure(
            "NPU out of memory. "
            f"Tried to allocate {format_size(self._segment_size(self._block_size(nbytes)))} "
            f"(NPU {self.device_index}; {format_size(self.capacity)} total capacity; "
            f"{format_size(allocated)} already allocated; {format_size(active)} current active; "
            f"{format_size(self.free_bytes)} free; {allowed}"
            f"{format_size(reserved)} reserved in total by PyTorch)."
            "If reserved memory is >> allocated memory try setting max_split_size_mb "
            "to avoid fragmentation.",
            kind=torch.OutOfMemoryError,
            reason="out-of-memory",
        )
        failure.memory = self.outside.holders()
        return failure

    def _block_size(self, nbytes: int) -> int:
        """Return the size of a request's block, which the configuration may round up further."""
        size = nbytes + ROUNDING.padding
        divisions = next((count for below, count in self.config.divisions if size < below), 0)
        if divisions > 1 and size > ROUNDING.step * divisions:
            return round_up(size, (1 << (size.bit_length() - 1)) // divisions)
        return ROUNDING.size_of(nbytes)

    def _page_size(self, small: bool) -> int:
        """Return the least that is reserved at a time for the small or the large pool."""
        return 2 * _MIB if small else self.config.large_segment

    def _segment_size(self, block_size: int) -> int:
        if block_size < 10 * _MIB:
            return self._page_size(block_size <= _MIB)
        return round_up(block_size, 2 * _MIB)

    def _growth(self, size: int, stream: int) -> int:
        """Return what a block of this size adds to the reserved bytes, if no cached one fits."""
        if not self.config.expandable:
            return self._segment_size(size)
        end = self._ends.get((stream, size <= _MIB))
        return round_up(
            size - (end.size if end and end.cached else 0), self._page_size(size <= _MIB)
        )

    def _has_room(self, size: int, stream: int) -> bool:
        return self.stats.current("reserved_bytes") + self._growth(size, stream) <= self.limit

    def _best_fit(self, size: int, stream: int) -> Block | None:
        """Return the stream's smallest cached block that is neither too small nor too big."""
        pool, config = self._cache.get((stream, size <= _MIB), []), self.config
        index = bisect.bisect_left(pool, (size, 0), key=_by_fit)
        too_large = config.max_split if size < config.max_split else size + config.max_rounding
        return pool[index] if index < len(pool) and pool[index].size < too_large else None

    def _new_segment(self, size: int, stream: int) -> Block:
        """Reserve a segment, or grow the expandable one, and return its free block."""
        block = Block(self._next_address, self._growth(size, stream), stream, size <= _MIB)
        self.stats.counts["num_device_alloc"] += 1
        if not self.config.expandable or stream == _WORKSPACE:
            self._next_address += block.size
            self.stats.change_blocks("segment", "reserved_bytes", block.small, block.size)
            return block
        self.stats.change("reserved_bytes", block.small, block.size)
        end, self._ends[stream, block.small] = self._ends.get((stream, block.small)), block
        if end is None:
            self._next_address += _ADDRESS_SPACE
            return block
        block.address = end.address + end.size
        if end.cached:
            self._uncache(end)
        block.previous, end.next = end, block
        if end.allocation is not None:
            return block
        self._absorb_next(end)
        return end

    def _unmap(self, block: Block) -> None:
        """Give back the whole pages of a free part of an expandable segment."""
        page, stop = self._page_size(block.small), block.address + block.size
        first, last = round_up(block.address, page), stop // page * page
        if block.previous is None:
            first = block.address
        if block.next is None:
            last = stop
        if first >= last:
            return
        self._uncache(block)
        self.stats.change("reserved_bytes", block.small, first - last)
        self.stats.counts["num_device_free"] += 1
        before = Block(block.address, first - block.address, block.stream, block.small)
        after = Block(last, stop - last, block.stream, block.small)
        if block.previous is not None:
            before.previous, block.previous.next = block.previous, before if before.size else None
        if block.next is not None:
            after.next, block.next.previous = block.next, after if after.size else None
        key = block.stream, block.small
        if self._ends.get(key) is block:
            del self._ends[key]
            end = before if before.size else block.previous
            if end is not None:
                self._ends[key] = end
        for rest in (before, after):
            if rest.size:
                self._put_in_cache(rest)

    def _split(self, block: Block, size: int) -> None:
        """Cut a block down to `size` and cache the remainder, if that is worth keeping."""
        spare, config = block.size - size, self.config
        is_worth_keeping = spare > _MIB and size < config.max_split
        if spare < ROUNDING.step or not (block.small or config.expandable or is_worth_keeping):
            return
        rest = Block(block.address + size, spare, block.stream, block.small)
        rest.previous, rest.next = block, block.next
        if block.next is not None:
            block.next.previous = rest
        block.size, block.next = size, rest
        self._pass_end(block, rest)
        self._put_in_cache(rest)

    def _release_finished(self) -> None:
        """Release the freed blocks whose other streams have caught up."""
        waiting, self._awaiting_streams = self._awaiting_streams, []
        for block, ops in waiting:
            if all(op.done for op in ops):
                self._release(block)
            else:
                self._awaiting_streams.append((block, ops))

    def _release(self, block: Block) -> None:
        """Put a freed block in the cache, merged with its cached neighbours."""
        self._count_active(block, -1)
        block.allocation = None
        if block.next is not None and block.next.cached:
            self._uncache(block.next)
            self._absorb_next(block)
        if block.previous is not None and block.previous.cached:
            block = block.previous
            self._uncache(block)
            self._absorb_next(block)
        self._put_in_cache(block)

    def _pass_end(self, old: Block, new: Block) -> None:
        """Make `new` the last block of an expandable segment, if `old` was."""
        if self._ends and self._ends.get((old.stream, old.small)) is old:
            self._ends[old.stream, old.small] = new

    def _absorb_next(self, block: Block) -> None:
        """Merge the next block of the segment into this one."""
        assert block.next is not None
        self._pass_end(block.next, block)
        block.size += block.next.size
        block.next = block.next.next
        if block.next is not None:
            block.next.previous = block

    def _count_active(self, block: Block, sign: int) -> None:
        """Add a block to the statistics of active ones, or with a sign of -1 take it out."""
        assert block.allocation is not None
        self.stats.change_blocks("active", "active_bytes", block.small, sign * block.size)
        self.stats.change("requested_bytes", block.small, sign * block.allocation.nbytes)

    def _put_in_cache(self, block: Block) -> None:
        block.cached = True
        bisect.insort(self._cache.setdefault((block.stream, block.small), []), block, key=_by_fit)
        self._count_inactive(block, 1)

    def _uncache(self, block: Block) -> None:
        block.cached = False
        pool = self._cache[block.stream, block.small]
        del pool[bisect.bisect_left(pool, _by_fit(block), key=_by_fit)]
        self._count_inactive(block, -1)

    def _count_inactive(self, block: Block, sign: int) -> None:
        """Add a split block to the statistics of inactive ones, or with -1 take it out."""
        if block.is_split and not self.config.expandable:
            nbytes = sign * block.size
            self.stats.change_blocks("inactive_split", "inactive_split_bytes", block.small, nbytes)
