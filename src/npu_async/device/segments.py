"""Reserves the allocator's segments on the device, and gives them back."""

import operator
from collections.abc import Iterable

from npu_async.device.allocator_config import AllocatorConfig
from npu_async.device.block_sizes import round_up
from npu_async.device.blocks import Action, Block, Pages, Pool, Watcher
from npu_async.device.driver_error import Range
from npu_async.device.memory_stats import MemoryStats
from npu_async.device.occupancy import Occupancy

BASE_ADDRESS = 0x12C0_0000_0000
_GIB = 1 << 30

_by_address = operator.attrgetter("address")


class Segments:
    """Keeps the memory that one allocator has taken from its device.

    A plain segment is reserved and given back as a whole. An expandable one is a range of
    addresses that is larger than the device, and whose pages are mapped as they are needed.
    """

    def __init__(
        self,
        capacity: int,
        outside: Occupancy,
        config: AllocatorConfig,
        stats: MemoryStats,
        watchers: list[Watcher],
    ) -> None:
        self.config = config
        self.reserved = 0
        self._capacity, self._outside = capacity, outside
        self._stats, self._watchers = stats, watchers
        self._next_address = BASE_ADDRESS

    @property
    def free_bytes(self) -> int:
        """The bytes of the device that no process holds."""
        return max(0, self._capacity - self._outside.total - self.reserved)

    def grow(self, pool: Pool, size: int, is_forced: bool = False) -> Block | None:
        """Add a block of at least this size to the pool and return it, if the device has room."""
        if self.config.expandable:
            return self._expand(pool, size, is_forced)
        nbytes = self.config.segment_size(size)
        return self.add_plain(pool, nbytes) if is_forced or nbytes <= self.free_bytes else None

    def add_plain(self, pool: Pool, nbytes: int) -> Block:
        """Reserve a plain segment, and return it as a cached block."""
        block = Block(self._next_address, nbytes, pool)
        self._next_address += nbytes
        pool.add(block)
        self._count("segment_alloc", block, 1)
        return block

    def release_unused(self, pool: Pool) -> None:
        """Give back each plain segment, and each page of an expandable one, that is wholly free."""
        for block in list(pool.blocks):
            if block.pages is not None:
                self._unmap(block, block.pages)
            elif not block.is_split:
                self._release(block)

    def release_oversize(self, pool: Pool, size: int) -> bool:
        """Give back oversize segments to make room for a block, and return whether they suffice."""
        least = self.config.max_split
        wanted = max(size, least)
        oversize = [block for block in pool.blocks if block.size >= least and _is_whole(block)]
        enough = next((block for block in oversize if block.size >= wanted), None)
        for block in reversed(oversize) if enough is None else [enough]:
            wanted -= block.size
            self._release(block)
            if wanted <= 0:
                return True
        return False

    def collect_garbage(self, pools: Iterable[Pool], threshold: int, now: int) -> None:
        """Give back the large segments that have been unused for longest, above the threshold.

        Each round takes all that are at least as old as the average, so it may take more than is
        needed. `now` counts as `Block.cached_at` does.
        """
        large = (block for pool in pools if not pool.small for block in pool.blocks)
        unused = list(filter(_is_whole, large))
        while self.reserved > threshold and unused:
            total_age = sum(now - block.cached_at for block in unused)
            for block in unused:
                if (now - block.cached_at) * len(unused) >= total_age:
                    self._release(block)
            unused = [block for block in unused if block.cached]

    def _release(self, block: Block) -> None:
        block.pool.remove(block)
        self._outside.unmapped.pop(block.address, None)
        self._count("segment_free", block, -1)

    def _expand(self, pool: Pool, size: int, is_forced: bool) -> Block | None:
        """Map pages at the lowest address where a block of this size fits, and return that block.

        If the device runs out on the way, the pages that have been mapped so far stay.
        """
        block = self._lowest_space(pool, size)
        while not block.mapped or block.size < size:
            hole, lacking = (block.next, size - block.size) if block.mapped else (block, size)
            assert hole is not None
            assert hole.pages is not None
            nbytes = min(hole.size, round_up(lacking, hole.pages.size))
            if nbytes > self.free_bytes and not is_forced:
                return None
            block = self._map(hole, nbytes)
        return block

    def _lowest_space(self, pool: Pool, size: int) -> Block:
        """Return the first block of the lowest free range that has a hole and is long enough."""
        for hole in sorted(pool.unmapped, key=_by_address):
            first = hole.previous if hole.previous is not None and hole.previous.cached else hole
            if _free_bytes_from(first) >= size:
                return first
        page = self.config.page_size(pool.small)
        pages = Pages(round_up(self._next_address, _GIB), page)
        length = round_up(self._capacity + self._capacity // 8, page)
        hole = Block(pages.base, max(length, round_up(size, page)), pool, pages, mapped=False)
        self._next_address = round_up(hole.address + hole.size, _GIB)
        pool.unmapped.append(hole)
        return hole

    def _map(self, block: Block, nbytes: int) -> Block:
        """Map the first bytes of a hole, and return the cached block that they become a part of."""
        pool = block.pool
        pool.unmapped.remove(block)
        if nbytes < block.size:
            rest = block.cut(nbytes)
            rest.mapped = False
            pool.unmapped.append(rest)
        block.mapped = True
        self._count("segment_map", block, 1)
        if (following := block.next) is not None and following.cached:
            pool.remove(following)
            block.absorb(following)
        if (previous := block.previous) is not None and previous.cached:
            pool.remove(previous)
            previous.absorb(block)
            block = previous
        pool.add(block)
        return block

    def _unmap(self, block: Block, pages: Pages) -> None:
        """Turn the whole pages within a cached block into a hole."""
        pool, offset = block.pool, block.address - pages.base
        first, last = _whole_pages_of(block, pages)
        if first >= last:
            return
        pool.remove(block)
        if first > offset:
            before, block = block, block.cut(first - offset)
            pool.add(before)
        if block.size > last - first:
            pool.add(block.cut(last - first))
        block.mapped = False
        self._count("segment_unmap", block, -1)
        if (following := block.next) is not None and not following.mapped:
            pool.unmapped.remove(following)
            block.absorb(following)
        if (previous := block.previous) is not None and not previous.mapped:
            pool.unmapped.remove(previous)
            previous.absorb(block)
            block = previous
        if block.is_split:  # or else nothing is left of the segment
            pool.unmapped.append(block)

    def _count(self, action: Action, block: Block, sign: int) -> None:
        """Count a block's bytes as reserved, or with a sign of -1 as given back."""
        stats = self._stats
        self.reserved += sign * block.size
        stats.counts["num_device_alloc" if sign > 0 else "num_device_free"] += 1
        stats.change("reserved_bytes", block.small, sign * block.size)
        if block.pages is None:
            stats.change("segment", block.small, sign)
            if block.size >= self.config.max_split:
                stats.change("oversize_segments", block.small, sign)
        for watcher in self._watchers:
            watcher(action, block)


def segment_of(block: Block) -> Range:
    """Return the addresses of a block's segment. Those of an expandable one include its holes."""
    first = last = block
    while first.previous is not None:
        first = first.previous
    while last.next is not None:
        last = last.next
    return Range(first.address, last.address + last.size - first.address)


def unreleasable_bytes(pools: Iterable[Pool]) -> int:
    """Return the cached bytes that share a plain segment, or a page, with a block in use."""
    nbytes = 0
    for block in (block for pool in pools for block in pool.blocks):
        if block.pages is not None:
            first, last = _whole_pages_of(block, block.pages)
            nbytes += block.size - max(0, last - first)
        elif block.is_split:
            nbytes += block.size
    return nbytes


def _whole_pages_of(block: Block, pages: Pages) -> tuple[int, int]:
    """Return the offsets in its segment of the first and the last page boundary within a block."""
    offset = block.address - pages.base
    return round_up(offset, pages.size), (offset + block.size) // pages.size * pages.size


def _is_whole(block: Block) -> bool:
    """Return whether a block is all of a plain segment."""
    return block.pages is None and not block.is_split


def _free_bytes_from(first: Block) -> int:
    """Return how many bytes in a row are cached or unmapped, from a block on."""
    nbytes = 0
    block: Block | None = first
    while block is not None and block.allocation is None:
        nbytes += block.size
        block = block.next
    return nbytes
