"""Keeps the caching allocator's books. The bytes themselves live in CPU tensors."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from npu_async.device.allocator_config import MIB, SMALL_SIZE, AllocatorConfig
from npu_async.device.block_sizes import ROUNDING
from npu_async.device.blocks import Allocation, Block, Pool, Waiting, Watcher
from npu_async.device.driver_error import Range
from npu_async.device.host_lead import HostLead
from npu_async.device.memory_stats import MemoryStats, format_size
from npu_async.device.occupancy import Occupancy
from npu_async.device.private_pools import PrivatePools
from npu_async.device.segments import Segments
from npu_async.device.stream import Stream
from npu_async.engine.actor import Signal
from npu_async.errors import Failure
from npu_async.events.base import MemoryHolders

__all__ = ["Allocation", "Allocator"]

_WORKSPACE = -1  # a stream of its own, so that no tensor ever reuses the segment
_FIRST_LIBRARY_ID = -(1 << 48)  # the ids of the blocks of no tensor go down from here
_LEAST_ALIGNED = 2 * MIB
_MOST_WAITING_LAZILY = 512


class Headroom(NamedTuple):
    """Says how many bytes a request has left below the limit. A plan may go beyond it."""

    spare: int
    limit: int
    outside: MemoryHolders


class Allocator:
    """Hands out the blocks of one process on one device, as torch_npu's allocator does.

    Each tensor of a script passes through `place` and `free`, so they avoid needless calls.
    """

    def __init__(
        self,
        device_index: int,
        capacity: int,
        outside: Occupancy,
        config: AllocatorConfig,
        lead: HostLead | None = None,
    ) -> None:
        """Begin with no memory. A script has a `lead`, as its streams keep no exact time."""
        self.lead = lead
        self.outside = outside
        self.capacity = capacity
        self.device_index = device_index
        self.live: dict[int, Block] = {}  # by allocation id
        self.allocated = 0  # the bytes of those blocks, which `stats` takes longer to tell
        self.stats = MemoryStats(-1 if config.max_split == math.inf else int(config.max_split))
        self.watchers: list[Watcher] = []
        self.pools: dict[tuple[int, bool], Pool] = {}  # by stream, and by whether it is small
        self.private = PrivatePools()
        self.captures = 0  # that are under way
        self.segments = Segments(capacity, outside, config, self.stats, self.watchers)
        self.allowed: int | None = None
        self.refused_bytes: int | None = None  # of the latest refusal, until that is explained
        self.may_overdraw = False  # as in a plan, which goes on to see how much is lacking
        # The least that was left by a request which the cache could not help.
        self.least_headroom: Headroom | None = None
        self._config = config
        self._waiting: dict[int, Waiting] = {}  # by allocation id
        self._stashes: dict[int, int] = {}  # how many works keep each allocation alive
        self._dropped: dict[int, None] = {}  # those of them that the program has freed
        self._library_id = _FIRST_LIBRARY_ID
        self._large_requests = 0
        self.set_fraction(config.fraction)

    @property
    def config(self) -> AllocatorConfig:
        return self._config

    @config.setter
    def config(self, config: AllocatorConfig) -> None:
        self._config = self.segments.config = config

    @property
    def reserved(self) -> int:
        """The bytes of all its segments."""
        return self.segments.reserved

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
        return self.segments.free_bytes

    @property
    def balance(self) -> int:
        """The same, but negative once a plan has taken more than the device has."""
        return self.capacity - self.outside.total - self.reserved

    @property
    def collects_garbage(self) -> bool:
        """Whether unused segments are given back by their age, which takes a memory fraction."""
        return self.allowed is not None and self._config.garbage_threshold > 0

    def set_fraction(self, fraction: float) -> None:
        """Limit the reserved bytes to a fraction of the device. A fraction of 1 is no limit."""
        self.allowed = int(fraction * self.capacity) if fraction < 1 else None

    def allocate(self, allocation: Allocation, stream: int, thread: int | None = None) -> None:
        """Give the allocation a cached block or a new one, or raise if there is no room."""
        if allocation.nbytes == 0:
            return
        if allocation.nbytes >= 1 << 60:
            self.refused_bytes = allocation.nbytes
            text = "NPU out of memory. Tried to allocate more than 1EB memory."
            raise Failure(text, kind=torch.OutOfMemoryError, reason="out-of-memory")
        self.reclaim()
        size = self._config.block_size(allocation.nbytes)
        self.place(allocation, size, self._pool_of_request(size, stream, thread))

    def allocate_for_library(self, nbytes: int, stream: int, label: str) -> int:
        """Allocate a block that is no tensor of the program's, and return its negative id."""
        self._library_id -= 1
        self.allocate(Allocation(self._library_id, nbytes, 1, label=label), stream)
        return self._library_id

    def pool_for(self, size: int, stream: int) -> Pool:
        """Return the pool that serves blocks of this size on a stream."""
        key = stream, size <= SMALL_SIZE
        if key not in self.pools:
            self.pools[key] = Pool(*key)
        return self.pools[key]

    def reclaim(self) -> None:
        """Take back the freed blocks whose other streams have caught up, ahead of a request."""
        if len(self._waiting) > (_MOST_WAITING_LAZILY if self._config.reclaims_lazily else 0):
            self._release_finished()

    def place(self, allocation: Allocation, size: int, pool: Pool) -> None:
        """Give the allocation a block of this size from the pool, or raise if there is no room."""
        config, small = self._config, pool.small
        if not small:
            self._large_requests += 1
        block = self._best_fit(pool, size) or self._make_room(pool, size, allocation.nbytes)
        pool.remove(block)
        if config.expandable and size >= _LEAST_ALIGNED:
            block = self._aligned(block, size)
        inactive_blocks = inactive_bytes = 0
        if block.pages is None and (block.previous is not None or block.next is not None):
            inactive_blocks, inactive_bytes = -1, -block.size
        spare = block.size - size
        if spare and (small or config.expandable or (spare > MIB and size < config.max_split)):
            pool.add(block.cut(size))
            if block.pages is None:
                inactive_blocks += 1
                inactive_bytes += spare
        size = block.size
        block.allocation = allocation
        self.live[allocation.id] = block
        self.allocated += size
        self.stats.note((small, size, size, allocation.nbytes, inactive_blocks, inactive_bytes))
        if size >= config.max_split:
            self.stats.change("oversize_allocations", small, 1)
        for watcher in self.watchers:
            watcher("alloc", block)

    def fits(self, nbytes: int, stream: int) -> bool:
        """Return whether a request is sure to be served without emptying the cache."""
        size = self._config.block_size(nbytes)
        growth = self._config.segment_size(size) + self._config.page_size(size <= SMALL_SIZE)
        return self.reserved + growth <= self.limit or self.has_cached(nbytes, stream)

    def has_cached(self, nbytes: int, stream: int, thread: int | None = None) -> bool:
        """Return whether a cached block can serve a request."""
        size = self._config.block_size(nbytes)
        return self._best_fit(self._pool_of_request(size, stream, thread), size) is not None

    def free(self, allocation_id: int) -> None:
        """Put a block in the cache, once the streams that it was recorded on are done with it."""
        if allocation_id in self._stashes:
            self._dropped[allocation_id] = None
            return
        block = self.live.pop(allocation_id, None)
        if block is None:  # it had no bytes
            return
        allocation, size = block.allocation, block.size
        assert allocation is not None
        self.allocated -= size
        if size >= self._config.max_split:
            self.stats.change("oversize_allocations", block.small, -1)
        for watcher in self.watchers:
            watcher("free_requested", block)
        if allocation.used_on and (signals := self._signals_of(allocation.used_on, block.pool)):
            self.stats.note((block.small, -size, 0, 0, 0, 0))
            self._waiting[allocation_id] = Waiting(block, signals)
        else:
            self._release(block, size)

    def stash(self, ids: Iterable[int]) -> None:
        """Keep these allocations live until `unstash`, even if the program frees them."""
        for allocation_id in ids:
            self._stashes[allocation_id] = self._stashes.get(allocation_id, 0) + 1

    def unstash(self, ids: Iterable[int]) -> None:
        for allocation_id in ids:
            if left := self._stashes.pop(allocation_id) - 1:
                self._stashes[allocation_id] = left
            elif allocation_id in self._dropped:
                del self._dropped[allocation_id]
                self.free(allocation_id)

    def renumber(self, ids: list[int], by: int) -> None:
        """Add a number to the ids of these live allocations."""
        for block in [self.live.pop(allocation_id) for allocation_id in ids]:
            assert block.allocation is not None
            block.allocation.id += by
            self.live[block.allocation.id] = block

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
            block.allocation.used_on += (stream,)

    def erase_stream(self, allocation_id: int, stream: Stream, even_if_freed: bool) -> None:
        """Undo `record_stream`."""
        if allocation := self.allocation(allocation_id):
            allocation.used_on = tuple(used for used in allocation.used_on if used is not stream)
        elif even_if_freed and (waiting := self._waiting.get(allocation_id)):
            waiting.signals.pop(stream, None)
            if not waiting.signals:
                self._release(self._waiting.pop(allocation_id).block, 0)

    def drop_stream_events(self) -> None:
        """Free the blocks that wait for other streams, whether or not those are done."""
        dropped, self._waiting = self._waiting, {}
        for waiting in dropped.values():
            self._release(waiting.block, 0)

    def empty_cache(self) -> None:
        """Give every segment, or page of an expandable one, that is wholly free to the device."""
        self.stats.counts["num_sync_all_streams"] += 1
        self.outside.workspaces.clear()
        self.drop_stream_events()
        pools = (*self.pools.values(), *self.private.unused())
        for pool in sorted(pools, key=lambda pool: pool.small):
            self.segments.release_unused(pool)
        if any(self.private.unused()):
            self.private.forget_unused(but={block.pool.owner for block in self.blocks()})

    def used_workspace(self) -> Block:
        """Return a block that an operator has used and freed."""
        pool = self.pool_for(ROUNDING.step, _WORKSPACE)
        if not pool.blocks:
            self.segments.add_plain(pool, self._config.segment_size(ROUNDING.step))
        return pool.blocks[0]

    @staticmethod
    def is_a_workspace(block: Block) -> bool:
        """Return whether a block is the one that `used_workspace` gives."""
        return block.stream == _WORKSPACE

    def overlapping(self, span: Range) -> list[Block]:
        return [block for block in self.blocks() if block.overlaps(span)]

    def blocks(self) -> list[Block]:
        """Return every block that has memory, be it live, waiting for a stream or cached."""
        pools = (*self.pools.values(), *self.private.all())
        cached = (block for pool in pools for block in pool.blocks)
        freed = (waiting.block for waiting in self._waiting.values())
        return [*self.live.values(), *freed, *cached]

    def has_unmapped(self, ids: Iterable[int | None]) -> bool:
        """Return whether any of these allocations lies in a segment that has no memory."""
        spans = [Range(*span) for span in self.outside.unmapped.items()]
        blocks = (self.live[id_] for id_ in ids if id_ in self.live)
        return any(block.overlaps(span) for block in blocks for span in spans)

    def has_room_outside(self, nbytes: int) -> bool:
        """Return whether HCCL or a separate workspace may take so many more bytes.

        As upstream, the cache is not released for them.
        """
        return nbytes <= self.balance or self.may_overdraw

    def note_growth_outside(self) -> None:
        """Note what is left, now that HCCL or a separate workspace has taken its bytes."""
        self._note_headroom(self.balance, self.capacity - self.outside.total)

    def out_of_memory(self, nbytes: int) -> Failure:
        """Count a request that cannot be served, and return its failure."""
        self.stats.counts["num_ooms"] += 1
        self.refused_bytes = nbytes
        wanted = self._config.segment_size(self._config.block_size(nbytes))
        allowed = "" if self.allowed is None else f"{format_size(self.allowed)} allowed; "
        failure = Failure(
            f"NPU out of memory. Tried to allocate {format_size(wanted)} "
            f"(NPU {self.device_index}; {format_size(self.capacity)} total capacity; "
            f"{format_size(self.allocated)} already allocated; "
            f"{format_size(self.stats.current('active_bytes'))} current active; "
            f"{format_size(self.free_bytes)} free; {allowed}"
            f"{format_size(self.reserved)} reserved in total by PyTorch)."
            "If reserved memory is >> allocated memory try setting max_split_size_mb "
            "to avoid fragmentation.",
            kind=torch.OutOfMemoryError,
            reason="out-of-memory",
        )
        failure.memory = self.outside.holders()
        return failure

    def _pool_of_request(self, size: int, stream: int, thread: int | None) -> Pool:
        private = self.private.pool_for(stream, size <= SMALL_SIZE, thread)
        return private or self.pool_for(size, stream)

    def _best_fit(self, pool: Pool, size: int) -> Block | None:
        """Return the pool's smallest cached block that is neither too small nor too big."""
        config, blocks = self._config, pool.blocks
        index = pool.first_with(size)
        if index == len(blocks):
            return None
        block = blocks[index]
        if block.pages is not None:
            if config.expandable:
                return _least_expandable(blocks, index)
            plain = next((block for block in blocks[index:] if block.pages is None), None)
            if plain is None:
                return None
            block = plain
        too_large = config.max_split if size < config.max_split else size + config.max_rounding
        return block if block.size < too_large else None

    def _make_room(self, pool: Pool, size: int, nbytes: int) -> Block:
        """Return a cached block for a request that none could serve, or raise."""
        config, segments = self._config, self.segments
        if config.reclaims_lazily:
            self._release_finished()
            if block := self._best_fit(pool, size):
                return block
        if self.collects_garbage:
            threshold = int(config.garbage_threshold * self.share)
            segments.collect_garbage(self.pools.values(), threshold, self._large_requests)
        if block := self._grow(pool, size):
            return block
        if segments.release_oversize(pool, size) and (block := self._grow(pool, size)):
            return block
        if not self.captures:
            self.stats.counts["num_alloc_retries"] += 1
            self.empty_cache()
        if block := self._grow(pool, size):
            return block
        if not self.may_overdraw:
            raise self.out_of_memory(nbytes)
        beyond_share = self.reserved + config.segment_size(size) - self.share if self.allowed else 0
        block = segments.grow(pool, size, is_forced=True)
        assert block is not None
        self._note_headroom(-max(self.reserved - self.limit, beyond_share), self.limit)
        return block

    def _note_headroom(self, spare: int, limit: int) -> None:
        if self.least_headroom is None or spare < self.least_headroom.spare:
            self.least_headroom = Headroom(spare, limit, self.outside.holders())

    def _grow(self, pool: Pool, size: int) -> Block | None:
        """Reserve a block, if the fraction and the device allow it.

        As upstream, the fraction must allow a plain segment, even where fewer pages would do.
        """
        wanted = self._config.segment_size(size)
        if self.allowed is not None and self.reserved + wanted > self.allowed:
            return None
        return self.segments.grow(pool, size)

    def _aligned(self, block: Block, size: int) -> Block:
        """Cache a block's bytes before the next aligned address, if the rest is large enough."""
        alignment = self._config.alignment
        offset = -block.address % alignment if alignment else 0
        if offset == 0 or offset + size > block.size:
            return block
        aligned = block.cut(offset)
        block.pool.add(block)
        return aligned

    def _signals_of(self, streams: Iterable[Stream], pool: Pool) -> dict[Stream, Signal]:
        """Return what says that each stream has done all that it has now, unless it has already."""
        # The next block in a private pool gets the very same bytes, so a guess will not do there.
        if self.lead is not None and (pool.owner is None or self.captures):
            return dict.fromkeys(streams, self.lead.marker())
        return {stream: op for stream in streams if (op := stream.unfinished())}

    def _release_finished(self) -> None:
        """Release the freed blocks whose other streams have caught up."""
        if self.captures:  # What is captured has not run, so no stream has caught up with it.
            return
        for allocation_id, waiting in list(self._waiting.items()):
            if all(signal.done for signal in waiting.signals.values()):
                self._release(self._waiting.pop(allocation_id).block, 0)

    def _release(self, block: Block, allocated: int) -> None:
        """Cache a freed block, merged with its cached neighbours.

        `allocated` is how many of its bytes the statistics have counted as allocated until now.
        """
        for watcher in self.watchers:
            watcher("free_completed", block)
        pool, size, allocation = block.pool, block.size, block.allocation
        assert allocation is not None
        block.allocation = None
        merged = 0
        if (following := block.next) is not None and following.cached:
            pool.remove(following)
            block.absorb(following)
            merged += 1
        if (previous := block.previous) is not None and previous.cached:
            pool.remove(previous)
            previous.absorb(block)
            block = previous
            merged += 1
        pool.add(block)
        if block.pages is not None:
            inactive_blocks = inactive_bytes = 0
        elif block.previous is not None or block.next is not None:
            inactive_blocks, inactive_bytes = 1 - merged, size
        else:
            inactive_blocks, inactive_bytes = -merged, size - block.size
            block.cached_at = self._large_requests
        self.stats.note(
            (pool.small, -allocated, -size, -allocation.nbytes, inactive_blocks, inactive_bytes)
        )


def _least_expandable(blocks: list[Block], index: int) -> Block:
    """Return the block at the index, or a later one for as long as each has less room to grow.

    A block counts with the hole behind it, so that the end of a segment is used last.
    """
    block = blocks[index]
    while block.next is not None and not block.next.mapped and index + 1 < len(blocks):
        index += 1
        if _size_with_hole(blocks[index]) >= _size_with_hole(block):
            break
        block = blocks[index]
    return block


def _size_with_hole(block: Block) -> int:
    following = block.next
    return block.size if following is None or following.mapped else block.size + following.size
