"""Carries out a script's calls on a `MemPool` and on the segments of its pluggable allocator."""

from npu_async.errors import Failure
from npu_async.events import graphs, inputs
from npu_async.runtime.process import Handler, Process


def _acquire(process: Process, call: graphs.AcquirePool, _: None) -> None:
    process.device_at(call.device).allocator.private.acquire(call.pool)


def _release(process: Process, call: graphs.ReleasePool, _: None) -> None:
    """Let go of a pool, and give its free segments back if it has no other user."""
    allocator = process.device_at(call.device).allocator
    allocator.private.release(call.pool)
    for pool in allocator.private.unused():
        if pool.owner == call.pool:
            allocator.segments.release_unused(pool)


def _enter(process: Process, call: graphs.EnterPool, _: None) -> None:
    private = process.device_at(call.device).allocator.private
    if private.has_scope(call.pool):
        raise Failure("beginAllocateToPool: already recording to mempool_id")
    private.acquire(call.pool)
    private.begin_scope(call.pool, call.pool, lambda _, thread: thread == call.thread_id)


def _leave(process: Process, call: graphs.LeavePool, _: None) -> None:
    private = process.device_at(call.device).allocator.private
    private.end_scope(call.pool)
    private.release(call.pool)


def _unmap(process: Process, call: graphs.UnmapSegment, _: None) -> None:
    unmapped = process.device_at(call.device).allocator.outside.unmapped
    if call.address in unmapped:
        raise Failure("aclrtUnmapMem failed: the segment is not mapped")
    unmapped[call.address] = call.nbytes


def _map(process: Process, call: graphs.MapSegment, _: None) -> None:
    """Give a segment memory again. The cache is not released for it, as it is not asked."""
    allocator = process.device_at(call.device).allocator
    if (nbytes := allocator.outside.unmapped.get(call.address)) is None:
        raise Failure("aclrtMapMem failed: the segment is mapped already")
    if not allocator.has_room_outside(nbytes):
        allocator.refused_bytes = nbytes
        text = "aclrtMallocPhysical failed with acl error code: 207001(OOM: Out of Memory)"
        failure = Failure(text, reason="out-of-memory")
        failure.memory = allocator.outside.holders()
        raise failure
    del allocator.outside.unmapped[call.address]
    allocator.note_growth_outside()


HANDLERS: dict[type[inputs.Call], Handler] = {
    graphs.AcquirePool: _acquire,
    graphs.ReleasePool: _release,
    graphs.EnterPool: _enter,
    graphs.LeavePool: _leave,
    graphs.UnmapSegment: _unmap,
    graphs.MapSegment: _map,
}
