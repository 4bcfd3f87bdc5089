"""How a rank meets its peers to create a communicator, and how that fails."""

from collections.abc import Generator

from npu_async.device.device import Device
from npu_async.device.host import Wait
from npu_async.errors import ErrCode, Failure, HcclResult, Module, hccl_call_text
from npu_async.events.base import Event
from npu_async.hccl.backend import Backend
from npu_async.hccl.comm import Comm, Connect, name_ranks


def connect(
    backend: Backend, device: Device, request: Connect, index: int, timeout: int, cause: Event
) -> Generator[Wait, None, None]:
    """`index` and `timeout` are those of the rank's group."""
    engine, log, comm, ranks = backend.host.engine, backend.log, request.comm, request.comm.ranks
    comm.device, comm.physical_device = device.index, device.physical_device
    is_shareable = device.physical_device is not None
    comm.needs_fixed_port = is_shareable and len(ranks) > 1 and not backend.settings.has_port_range
    backend.to_release.append(comm)
    backend.fabric.send(request)

    what = f"the root info of group {comm.group} from rank {ranks[0]}"
    yield Wait(lambda: what, comm.found, engine.now() + timeout + backend.host.lag + 1)
    if (meeting := comm.found.value) is None:
        comm.destroy("failed", cause)
        raise Failure(
            f"[{index}] is setting up HCCL communicator and retrieving hcclUniqueId from [0] "
            f"via c10d key-value store by key '{request.key[1]}', but the wait for it timed out.",
            ErrCode.INTERNAL,
            Module.DIST,
            cause=log.outages.get(ranks[0]) or cause,
            reason="root-info-timeout",
        )

    yield Wait(
        lambda: f"{name_ranks(meeting.absent(ranks))} to connect to group {comm.group}",
        comm.connected,
        engine.now() + backend.settings.connect_timeout,
    )
    if not comm.connected.done:
        comm.destroy("failed", cause)
        device.check("HcclCommInitRootInfoConfig")
        raise _timed_out(comm, cause)
    if refusal := comm.connected.value:
        comm.destroy("failed", cause)
        failure = _not_created(refusal.result, refusal.text, cause)
        failure.reason, failure.holder = refusal.reason, refusal.holder
        raise failure
    comm.in_use = True


def take_buffers(comm: Comm, device: Device, size: int, name: str | None, cause: Event) -> None:
    """One for sending and one for receiving. Communicators that have a `name` share theirs."""
    allocator, key = device.allocator, name or comm
    if key in allocator.outside.buffers:
        return
    if 2 * size > allocator.free_bytes:
        comm.destroy("failed", cause)
        failure = _not_created(HcclResult.MEMORY, "EL0004: Failed to allocate memory", cause)
        failure.reason, failure.memory = "out-of-memory", allocator.outside.holders()
        raise failure
    allocator.outside.buffers[key] = 2 * size
    comm.free_buffers = lambda: allocator.outside.buffers.pop(key)


def _timed_out(comm: Comm, cause: Event) -> Failure:
    meeting, outages = comm.found.value, comm.log.outages
    assert meeting is not None
    if meeting.is_complete:
        why = "its root info is that of an earlier communicator; rebuilding needs a barrier"
    else:
        why = f"{name_ranks(meeting.absent(comm.ranks))} did not arrive"
    culprits = meeting.absent(rank for rank in outages if rank in comm.ranks)
    text = f"EI0006: Link setup timed out; the limit is HCCL_CONNECT_TIMEOUT: {why}"
    failure = _not_created(HcclResult.TIMEOUT, text, next((outages[r] for r in culprits), cause))
    failure.reason = "connect-timeout"
    if not meeting.is_complete and not meeting.has_timed_out:  # thousands may share it
        meeting.has_timed_out, failure.absent = True, tuple(meeting.absent(comm.ranks))
    return failure


def _not_created(result: HcclResult, cann_text: str, cause: Event) -> Failure:
    text = hccl_call_text("HcclCommInitRootInfoConfig", result)
    return Failure(text, ErrCode.HCCL, Module.DIST, tail=f".\n{cann_text}.", cause=cause)
