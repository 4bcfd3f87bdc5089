"""How a rank meets its peers to create a communicator, and how that fails."""

from collections.abc import Generator

from npu_async.device.device import Device
from npu_async.device.host import Wait
from npu_async.errors import ErrCode, Failure, HcclResult, Module, hccl_call_text
from npu_async.events.base import Event
from npu_async.hccl.backend import Backend
from npu_async.hccl.comm import Comm, Connect, name_ranks
from npu_async.hccl.op_retry import retry_for
from npu_async.hccl.topology import Ranks
from npu_async.settings.execution import Execution


def new_comm(
    backend: Backend, device: Device, group: str, name: str, ranks: Ranks, execution: Execution
) -> Comm:
    """Return this rank's end of a communicator on a device, which has yet to connect."""
    is_shareable = device.physical_device is not None
    family = backend.fabric.topology.chip.family
    return Comm(
        backend.fabric,
        backend.log,
        group,
        name,
        ranks,
        device=device.index,
        physical_device=device.physical_device,
        needs_fixed_port=is_shareable and len(ranks) > 1 and not backend.settings.has_port_range,
        retry=retry_for(execution, family, backend.knows_host_ips, has_zero_copy(backend, device)),
    )


def has_zero_copy(backend: Backend, device: Device) -> bool:
    """Return whether HCCL works directly on the program's memory, which has to be expandable."""
    return backend.settings.zero_copy and device.allocator.config.expandable


def check_variables(backend: Backend, cause: Event) -> None:
    """Raise if HCCL refuses one of its variables, which it reads before it connects."""
    if bad := backend.settings.refused_by_hccl:
        raise _not_created(HcclResult.PARA, bad.text, cause)


def connect(
    backend: Backend, device: Device, request: Connect, index: int, timeout: int, cause: Event
) -> Generator[Wait, None, None]:
    """Wait for the root info and then for all the ranks, or raise as torch_npu does.

    `index` is the rank's in its group, and `timeout` is the group's.
    """
    engine, log = backend.host.engine, backend.log
    comm = request.comm
    ranks = backend.fabric.topology.real_in(comm.ranks)
    backend.to_release.append(comm)
    backend.fabric.send(request)

    what = f"the root info of group {comm.group} from rank {ranks[0]}"
    yield Wait(lambda: what, comm.found, engine.now() + timeout + backend.host.lag + 1)
    if (shared := comm.found.value) is None:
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
        lambda: f"{name_ranks(shared.absent(ranks))} to connect to group {comm.group}",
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
    """Take a buffer for sending and one for receiving. Those with the same `name` are shared."""
    allocator, key = device.allocator, name or comm
    if key in allocator.outside.buffers:
        return
    if not allocator.has_room_outside(2 * size):
        allocator.refused_bytes = 2 * size
        comm.destroy("failed", cause)
        failure = _not_created(HcclResult.MEMORY, "EL0004: Failed to allocate memory", cause)
        failure.reason, failure.memory = "out-of-memory", allocator.outside.holders()
        raise failure
    comm.hold_buffers(allocator.outside, key, 2 * size)
    allocator.note_growth_outside()


def _timed_out(comm: Comm, cause: Event) -> Failure:
    """Return the failure of a connection that has timed out, with who was missing."""
    shared, outages = comm.found.value, comm.log.outages
    assert shared is not None
    if shared.is_complete:
        why = "its root info is that of an earlier communicator; rebuilding needs a barrier"
    else:
        why = f"{name_ranks(shared.absent(comm.ranks))} did not arrive"
    culprits = shared.absent(rank for rank in outages if rank in comm.ranks)
    text = f"EI0006: Link setup timed out; the limit is HCCL_CONNECT_TIMEOUT: {why}"
    first_outage = next((outages[rank] for rank in culprits), cause)
    failure = _not_created(HcclResult.TIMEOUT, text, first_outage)
    failure.reason = "connect-timeout"
    if not shared.is_complete and not shared.has_timed_out:  # thousands may share it
        shared.has_timed_out = True
        failure.absent = tuple(shared.absent(comm.ranks))
    return failure


def _not_created(result: HcclResult, cann_text: str, cause: Event) -> Failure:
    """Return torch_npu's failure for a communicator that HCCL has not created."""
    text = hccl_call_text("HcclCommInitRootInfoConfig", result)
    return Failure(text, ErrCode.HCCL, Module.DIST, tail=f".\n{cann_text}.", cause=cause)
