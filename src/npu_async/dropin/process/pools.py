"""Gives the segments of private pools their bytes, so that a block there lies at its address.

Two tensors that have had the same address then share their bytes, as a graph's replay needs.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import UntypedStorage

from npu_async.device.allocator import Allocator
from npu_async.device.driver_error import Range
from npu_async.device.segments import segment_of
from npu_async.dropin.native.load import native
from npu_async.dropin.process.bridge import Bridge
from npu_async.dropin.process.streams import takes_tasks
from npu_async.events import graphs
from npu_async.events.graphs import PoolId


class SegmentSource(NamedTuple):
    """A pluggable allocator's two functions. Both end with a size, a device and a stream."""

    malloc: Callable[[int, int, int], int | None]
    free: Callable[[int, int, int, int], None]


class _Segment(NamedTuple):
    """A segment's bytes, and where the allocator believes it to be."""

    device: int
    stream: int
    span: Range
    bytes: "native.Segment"
    source: SegmentSource | None


class Pools:
    """Serves `MemPool` and pluggable allocators. The program's threads call it."""

    def __init__(self, bridge: Bridge, ask_about_others: Callable[[int], None]) -> None:
        self._bridge, self._process = bridge, bridge.process
        self._ask_about_others = ask_about_others
        self._sources: dict[PoolId, SegmentSource] = {}
        self._segments: dict[tuple[int, int], _Segment] = {}  # by device and address
        self._reserved: dict[int, UntypedStorage] = {}  # by the host's address
        self._lock = threading.RLock()

    def acquire(self, pool: PoolId, device: int, source: SegmentSource | None) -> None:
        if source is not None:
            self._sources[pool] = source
        self._bridge.call(graphs.AcquirePool(pool, device=device))

    def release(self, pool: PoolId, device: int) -> None:
        self._bridge.call(graphs.ReleasePool(pool, device=device))
        self._sources.pop(pool, None)
        self.free_unused()

    def users_of(self, pool: PoolId, device: int) -> int:
        return self._bridge.do(lambda: self._allocator(device).private.users_of(pool))

    @contextlib.contextmanager
    def using(self, pool: PoolId, device: int) -> Iterator[None]:
        """Send this thread's allocations on the device to the pool."""
        self._bridge.call(graphs.EnterPool(pool, threading.get_ident(), device=device))
        try:
            yield
        finally:
            self._bridge.call(graphs.LeavePool(pool, device=device))

    def bytes_of(self, block_id: int, device: int, nbytes: int) -> UntypedStorage | None:
        """Return the bytes at a new block's address, if it is in a private pool."""
        block = self._allocator(device).live[block_id]
        if (pool := block.pool.owner) is None:
            return None
        span = self._bridge.do(lambda: segment_of(block))
        with self._lock:
            if (device, span.address) not in self._segments:
                # As upstream, an expandable segment does not come from the pluggable allocator.
                source = self._sources.get(pool) if block.pages is None else None
                self._add_segment(device, block.stream, span, source)
            segment = self._segments[device, span.address]
        if self._process.job.run.shapes_only:  # where each storage says whether it has values
            return None
        is_captured = takes_tasks(self._process, device, block.stream)
        return segment.bytes.slice(block.address - span.address, nbytes, is_captured)

    def free_unused(self) -> None:
        """Let go of the bytes of each segment that the allocator has given back."""
        with self._lock:
            if not self._segments:
                return
            for key in self._bridge.do(self._released_segments):
                device, stream, span, data, source = self._segments.pop(key)
                if source is not None:
                    source.free(data.address(), span.nbytes, device, stream)

    # The methods below are CANN's virtual memory, for an allocator that is served by name.

    def reserve(self, nbytes: int) -> int:
        """Return the address of new bytes, which cost the host nothing until they are written."""
        data = native.zeroed_bytes(nbytes)
        self._reserved[data.data_ptr()] = data
        return data.data_ptr()

    def unreserve(self, address: int) -> None:
        del self._reserved[address]

    def unmap(self, address: int) -> None:
        """Give a segment's memory back to the device. Its contents are lost."""
        segment = self._segment_at(address)
        self._bridge.call(graphs.UnmapSegment(*segment.span, device=segment.device))
        segment.bytes.discard_pages()

    def map(self, address: int) -> None:
        """Give an unmapped segment memory again, and raise if the device has none."""
        device, _, span, _, _ = self._segment_at(address)
        call = graphs.MapSegment(span.address, device=device)
        self._bridge.call(call, None, lambda: self._ask_about_others(device))

    def is_unmapped(self, address: int) -> bool:
        """Return whether the host's address lies in a segment that has no memory."""
        return any(
            0 <= address - data.address() < span.nbytes
            and span.address in self._allocator(device).outside.unmapped
            for device, _, span, data, _ in tuple(self._segments.values())
        )

    def _allocator(self, device: int) -> Allocator:
        return self._process.devices[device].allocator

    def _add_segment(
        self, device: int, stream: int, span: Range, source: SegmentSource | None
    ) -> None:
        if source is None:
            data = native.zeroed_bytes(span.nbytes)
        elif not (address := source.malloc(span.nbytes, device, stream)):
            raise RuntimeError(f"The pluggable allocator gave no memory for {span.nbytes} bytes.")
        elif address in self._reserved:
            data = self._reserved[address]
        else:
            data = native.bytes_at(address, span.nbytes)
        segment = _Segment(device, stream, span, native.Segment(data), source)
        self._segments[device, span.address] = segment

    def _segment_at(self, address: int) -> _Segment:
        for segment in tuple(self._segments.values()):
            if segment.bytes.address() == address:
                return segment
        raise RuntimeError(f"{address:#x} is not the start of a pluggable allocator's segment")

    def _released_segments(self) -> list[tuple[int, int]]:
        """Return the keys of the segments that have no block. This runs on the core's thread."""
        kept = {
            (index, block.address if block.pages is None else block.pages.base)
            for index, device in self._process.devices.items()
            for block in device.allocator.blocks()
        }
        return [key for key in self._segments if key not in kept]
