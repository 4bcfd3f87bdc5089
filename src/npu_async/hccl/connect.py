"""The four ways in which a communicator comes to exist."""

from __future__ import annotations

from collections.abc import Generator, Hashable
from typing import TYPE_CHECKING

from npu_async.device.host import Wait
from npu_async.errors import ErrCode, Failure, HcclResult, Module, hccl_call_text
from npu_async.events.base import Event
from npu_async.events.derived import CommCreated, Notice
from npu_async.hccl.comm import Comm, Method, name_ranks
from npu_async.hccl.fabric import Connect
from npu_async.hccl.topology import Ranks

if TYPE_CHECKING:
    from npu_async.hccl.group import Group

COLLECTIVE = "collective"
Connecting = Generator[Wait, None, Comm]


def connect(group: Group, key: str, ranks: Ranks, cause: Event) -> Connecting:
    """Create the group's communicator `key`, which is COLLECTIVE or a pair "low:high"."""
    backend = group.backend
    world = backend.world
    backend.recorder.groups[group.record.number] = group.record
    is_global = group is world and key == COLLECTIVE
    comm = None
    try:
        if backend.has_rank_table and not is_global and COLLECTIVE not in world.comms:
            yield from connect(world, COLLECTIVE, world.ranks, cause)
        derives = backend.settings.root_info_subcomm and key == COLLECTIVE
        if backend.has_rank_table or (derives and not is_global and COLLECTIVE in world.comms):
            method: Method = "createGlobalHcclComm" if is_global else "createSubHcclComm"
            comm = yield from _meet(group, key, ranks, method, (method, key), cause)
    except Failure as failure:
        text = f"falling back to root info: {failure.tail.strip('.').strip() or failure.text}"
        backend.log.emit(Notice(text, group=group.name), failure.cause or cause)
    if comm is None:
        comm = yield from _meet(group, key, ranks, "create_config", group.store_key(key), cause)
    group.comms[key] = comm
    if is_global and backend.settings.zero_copy:
        mates = backend.fabric.topology.server_mates(backend.log.rank)
        store_key = group.store_key(f"node {mates[0]}")
        yield from _meet(group, "node", mates, "create", store_key, cause)
    return comm


def _meet(
    group: Group, key: str, ranks: Ranks, method: Method, store_key: Hashable, cause: Event
) -> Connecting:
    backend = group.backend
    engine, log = backend.host.engine, backend.log
    name = group.comm_name if key == COLLECTIVE else f"{group.comm_name} {key}"
    comm = Comm(backend.fabric, log, group.name, name, ranks, method)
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
            cause=log.journal.troubles.get(ranks[0]) or cause,
        )

    meeting = comm.communicator
    yield Wait(
        lambda: f"{name_ranks(meeting.absent(ranks))} to connect to group {group.name}",
        comm.connected,
        engine.now() + backend.settings.connect_timeout,
    )
    if not comm.connected.done:
        comm.destroy("failed", cause)
        backend.device.check("HcclCommInitRootInfoConfig")
        raise _timed_out(comm, cause)
    comm.in_use = True
    log.emit(CommCreated(name, method, len(ranks), group=group.name), cause)
    return comm


def _timed_out(comm: Comm, cause: Event) -> Failure:
    meeting, troubles = comm.communicator, comm.log.journal.troubles
    assert meeting is not None
    if meeting.is_complete:
        why = "its root info is that of an earlier communicator; rebuilding needs a barrier"
    else:
        why = f"{name_ranks(meeting.absent(comm.ranks))} did not arrive"
    culprits = meeting.absent(rank for rank in troubles if rank in comm.ranks)
    return Failure(
        hccl_call_text("HcclCommInitRootInfoConfig", HcclResult.TIMEOUT),
        ErrCode.HCCL,
        Module.DIST,
        tail=f".\nEI0006: Link setup timed out; the limit is HCCL_CONNECT_TIMEOUT: {why}.",
        cause=next((troubles[rank] for rank in culprits), cause),
    )
