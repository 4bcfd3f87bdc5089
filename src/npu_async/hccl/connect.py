"""The four ways in which a communicator comes to exist."""

from __future__ import annotations

from collections.abc import Generator, Hashable
from typing import TYPE_CHECKING

from npu_async.device.device import Device
from npu_async.device.host import Wait
from npu_async.errors import ErrCode, Failure, HcclResult, Module, hccl_call_text
from npu_async.events.base import Event
from npu_async.events.derived import CommCreated, Notice
from npu_async.hccl.comm import Comm, Method, name_ranks
from npu_async.hccl.fabric import Connect
from npu_async.hccl.topology import Ranks

if TYPE_CHECKING:
    from npu_async.hccl.group import Group

WORLD = "0"  # c10d's name for the default group
COLLECTIVE = "collective"
Connecting = Generator[Wait, None, Comm]


def connect(group: Group, device: Device, key: str, ranks: Ranks, cause: Event) -> Connecting:
    """Create the group's communicator `key`, which is COLLECTIVE or a pair "low:high"."""
    backend = group.backend
    world = backend.groups.get(WORLD)
    backend.recorder.groups[group.record.number] = group.record
    is_global = group is world and key == COLLECTIVE
    comm = None
    try:
        if world and backend.has_rank_table and not is_global:
            yield from world.ensure_connected(device, cause)
        derives = backend.settings.root_info_subcomm and key == COLLECTIVE and not is_global
        if world and (backend.has_rank_table or (derives and COLLECTIVE in world.comms)):
            method: Method = "createGlobalHcclComm" if is_global else "createSubHcclComm"
            comm = yield from _meet(group, device, key, ranks, method, (method, key), cause)
    except Failure as failure:
        text = f"falling back to root info: {failure.tail.strip('.').strip() or failure.text}"
        backend.log.emit(Notice(text, group=group.name), failure.cause or cause)
    if comm is None:
        store_key = group.store_key(key)
        comm = yield from _meet(group, device, key, ranks, "create_config", store_key, cause)
    group.comms[key] = comm
    if is_global and backend.settings.zero_copy:
        nearby = backend.fabric.topology.server_mates(backend.log.rank)
        mates = tuple(rank for rank in nearby if rank in ranks)
        store_key = group.store_key(f"node {mates[0]}")
        yield from _meet(group, device, "node", mates, "create", store_key, cause)
    return comm


def _meet(
    group: Group,
    device: Device,
    key: str,
    ranks: Ranks,
    method: Method,
    store_key: Hashable,
    cause: Event,
) -> Connecting:
    backend = group.backend
    engine, log = backend.host.engine, backend.log
    name = group.comm_name if key == COLLECTIVE else f"{group.comm_name} {key}"
    comm = Comm(backend.fabric, log, group.name, name, ranks, method)
    comm.device, comm.physical_device = device.index, device.physical_device
    comm.key = (group.identity, store_key)
    backend.to_release.append(comm)
    backend.fabric.send(Connect(comm, comm.key, method in ("create", "create_config")))

    what = f"the root info of group {group.name} from rank {ranks[0]}"
    yield Wait(lambda: what, comm.found, engine.now() + group.timeout + backend.host.lag + 1)
    if comm.communicator is None:
        comm.destroy("failed", cause)
        raise Failure(
            f"[{group.index}] is setting up HCCL communicator and retrieving hcclUniqueId from [0] "
            f"via c10d key-value store by key '{store_key}', but the wait for it timed out.",
            ErrCode.INTERNAL,
            Module.DIST,
            cause=log.outages.get(ranks[0]) or cause,
            reason="root-info-timeout",
        )

    meeting = comm.communicator
    yield Wait(
        lambda: f"{name_ranks(meeting.absent(ranks))} to connect to group {group.name}",
        comm.connected,
        engine.now() + backend.settings.connect_timeout,
    )
    if not comm.connected.done:
        comm.destroy("failed", cause)
        device.check("HcclCommInitRootInfoConfig")
        raise _timed_out(comm, cause)
    if comm.refusal:
        comm.destroy("failed", cause)
        raise _not_created(HcclResult.PARA, f"EI0004: The ranks are invalid: {comm.refusal}", cause)
    comm.in_use = True
    log.emit(CommCreated(name, method, len(ranks), group=group.name), cause)
    return comm


def _timed_out(comm: Comm, cause: Event) -> Failure:
    meeting, outages = comm.communicator, comm.log.outages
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
