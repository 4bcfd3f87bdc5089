"""Works out how much a script may allocate without asking, because it is sure to fit."""

import math
from typing import NamedTuple

from npu_async.device.allocator import Allocator
from npu_async.device.allocator_config import SMALL_SIZE

# The other processes on a device hear of growth only afterwards, so it is kept to this part.
_UNASKED_PART = 4


class CachedRoom(NamedTuple):
    """The sizes of a stream's largest cached blocks."""

    stream: int
    small: int
    large: int


class Allowance(NamedTuple):
    """Bounds the sum of the sizes of the requests that cannot fail, in whatever order they come.

    A request takes at most its size and `slack` from the largest cached block of its pool, and a
    free takes nothing. So requests are served from the cache for as long as that block would last.
    Beyond that they count against `new_bytes`. A stream that has no entry must ask.
    """

    cached: tuple[CachedRoom, ...]
    new_bytes: int
    small_size: int  # of the largest block in a small pool
    slack: int  # of a large block
    counts_on_cache: bool  # or else a cached block may be refused, and frees make no room


def allowance_of(allocator: Allocator, may_grow: bool) -> Allowance:
    """Return what is sure to fit in the allocator as it is now."""
    config = allocator.config
    pools = allocator.pools.values()
    if allocator.private.takes_requests:
        return Allowance((), 0, SMALL_SIZE, 0, counts_on_cache=False)
    has_idle_pages = not config.expandable and any(pool.unmapped for pool in pools)
    counts_on_cache = config.max_split == math.inf and not config.divisions and not has_idle_pages
    if any(allocator.private.all()):  # A block that is freed there makes no room elsewhere.
        counts_on_cache = False
    largest = {
        (pool.stream, pool.small): pool.blocks[-1].size
        for pool in pools
        if pool.blocks and counts_on_cache
    }
    cached = tuple(
        CachedRoom(stream, largest.get((stream, True), 0), largest.get((stream, False), 0))
        for stream in {pool.stream for pool in pools}
    )
    new_bytes = _new_bytes(allocator, len(cached)) if may_grow else 0
    slack = config.alignment if config.expandable else 0
    return Allowance(cached, new_bytes, SMALL_SIZE, slack, counts_on_cache)


def _new_bytes(allocator: Allocator, streams: int) -> int:
    """Return the sum of sizes for which there is room, even if nothing that is cached now helps.

    A pool grows only when what is left of its last growth is smaller than the request. So it grows
    by at most twice the sum of the requests, and by one step that is still partly unused.
    """
    config = allocator.config
    if allocator.outside.others:
        room = allocator.limit // _UNASKED_PART - allocator.reserved
    else:
        room = (allocator.limit - allocator.reserved) // _UNASKED_PART
    large_step = max(config.page_size(small=False), config.segment_size(SMALL_SIZE + 1))
    room -= streams * (config.page_size(small=True) + large_step) + large_step
    growth_per_byte = 2
    if config.max_split <= large_step:  # then what is left of a segment may be oversize
        growth_per_byte = large_step // SMALL_SIZE
    if config.divisions:
        growth_per_byte *= 2
    return max(0, room // growth_per_byte)
