"""Follows an allocator through its peak, which the program's own resets cannot hide."""

from msgspec.structs import replace

from npu_async.device.allocator import Allocator
from npu_async.device.blocks import Action, Allocation, Block
from npu_async.device.segments import unreleasable_bytes
from npu_async.events.memory import Peak
from npu_async.runtime.holdings.origins import Origin, Origins
from npu_async.runtime.holdings.sorting import (
    ModuleNames,
    Sized,
    holdings_of,
    memory_now,
    origin_of,
)


class PeakWatch:
    """Keeps the blocks that were live when the most was allocated. It runs on the core's thread.

    They are sorted only when the peak is asked for, since a block's role may show later.
    """

    def __init__(self, allocator: Allocator, origins: Origins) -> None:
        self._allocator, self._origins = allocator, origins
        self._memory = memory_now(allocator)
        self._most_reserved = 0
        self._has_grown = False
        self._spare, self._limit, self._outside = (
            allocator.limit,
            allocator.limit,
            self._memory.outside,
        )
        self._newer: set[int] = set()  # the live blocks that came after the peak
        self._freed: list[Sized] = []  # the peak's blocks that have gone since
        self._last: Allocation | None = None  # the one that made the peak
        self._origin_of_last: Origin | None = None  # once it has gone
        allocator.watchers.append(self._see)

    def peak(self, names: ModuleNames) -> Peak | None:
        """Return the peak so far, or None if nothing has been allocated."""
        allocator, origins = self._allocator, self._origins
        if self._last is None:
            return None
        kept = (
            (block.size, origin_of(block.allocation, origins.by_block.get(block_id)))
            for block_id, block in allocator.live.items()
            if block.allocation is not None and block_id not in self._newer
        )
        holdings = holdings_of((*kept, *self._freed), origins, names)
        spare, limit, outside = self._spare, self._limit, self._outside
        if (headroom := allocator.least_headroom) is not None and headroom.spare < spare:
            spare, limit, outside = headroom
        last = self._origin_of_last or origins.by_block.get(self._last.id) or Origin()
        memory = replace(self._memory, holdings=holdings)
        return Peak(
            memory, self._most_reserved, spare, outside, limit, last.step, last.phase, last.source
        )

    def _see(self, action: Action, block: Block) -> None:
        allocation = block.allocation
        if action in ("segment_alloc", "segment_map"):
            self._has_grown = True
            self._most_reserved = max(self._most_reserved, self._allocator.reserved)
        elif action == "alloc" and allocation is not None:
            self._see_allocation(allocation)
        elif action == "free_requested" and allocation is not None:
            origin = origin_of(allocation, self._origins.by_block.pop(allocation.id, None))
            if allocation is self._last:
                self._origin_of_last = origin
            if allocation.id in self._newer:
                self._newer.remove(allocation.id)
            else:
                self._freed.append((block.size, origin))

    def _see_allocation(self, allocation: Allocation) -> None:
        allocator = self._allocator
        is_a_peak = allocator.allocated >= self._memory.allocated
        if is_a_peak:
            self._memory = memory_now(allocator)
            self._last, self._origin_of_last = allocation, None
            self._newer.clear()
            self._freed.clear()
        else:
            self._newer.add(allocation.id)
        if is_a_peak or self._has_grown:
            self._has_grown = False
            self._note_spare()

    def _note_spare(self) -> None:
        """Note what is left, without the cached segments and pages, which can be given back."""
        allocator = self._allocator
        needed = allocator.allocated + unreleasable_bytes(allocator.pools.values())
        needed += sum(block.size for pool in allocator.private.all() for block in pool.blocks)
        spare = max(0, allocator.limit - needed)  # Only a refusal says that it does not fit.
        if spare < self._spare:
            self._spare, self._limit = spare, allocator.limit
            self._outside = allocator.outside.holders()
