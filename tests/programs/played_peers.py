"""Programs whose ranks meet outside HCCL. Their checks hold with every rank real, too.

The exception is `gloo_mismatches`, at which plain gloo would abort or hang.
"""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import torch_npu  # noqa: F401

RANK, RANKS, LOCAL_RANK = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
LAST = RANKS - 1


def gloo_collectives():
    dist.all_reduce(total := torch.tensor([1, RANK]))
    assert total.tolist() == [RANKS, sum(range(RANKS))]
    work = dist.all_reduce(highest := torch.tensor(2.0), dist.ReduceOp.MAX, async_op=True)
    work.get_future().wait()
    assert highest.item() == 2
    dist.reduce(count := torch.ones(1), dst=LAST)
    assert RANK != LAST or count.item() == RANKS
    dist.all_gather_into_tensor(ranks := torch.empty(RANKS, dtype=int), torch.tensor([RANK]))
    assert ranks.tolist() == list(range(RANKS))
    dist.reduce_scatter_tensor(share := torch.empty(1, dtype=int), torch.arange(RANKS))
    assert share.item() == RANK * RANKS
    dist.all_to_all_single(mine := torch.empty(RANKS, dtype=int), torch.arange(RANKS))
    assert mine.tolist() == [RANK] * RANKS
    dist.broadcast_object_list(message := [f"from {RANK}"], src=LAST)
    assert message == [f"from {LAST}"]
    dist.all_gather_object(names := [None] * RANKS, "name")
    assert names == ["name"] * RANKS
    dist.scatter_object_list(own := [None], list(range(RANKS)) if RANK == 0 else None)
    assert own == [RANK]
    with pytest.raises(RuntimeError, match="expected length"):
        dist.all_gather([torch.empty(1)], torch.ones(1))


def gloo_groups():
    group = dist.new_group(backend="gloo")
    dist.monitored_barrier(group)
    shards = [torch.empty(1 << 26) for _ in range(RANKS)] if RANK == 0 else None
    dist.gather(torch.ones(1 << 26), shards, group=group)  # 256 MiB from each rank
    node, _ = dist.new_subgroups(int(os.environ["LOCAL_WORLD_SIZE"]), backend="gloo")
    dist.all_reduce(size := torch.ones(1), group=node)
    assert size.item() == node.size()
    layer = torch.nn.Linear(1, 1, bias=False)
    replica = torch.nn.parallel.DistributedDataParallel(layer, process_group=group)
    replica(torch.tensor([3.0])).backward()
    assert layer.weight.grad.item() == pytest.approx(3)
    hasty = dist.new_group(backend="gloo", timeout=timedelta(seconds=60))
    if RANK == 0:
        with pytest.raises(RuntimeError, match="failed to pass monitoredBarrier"):
            dist.monitored_barrier(hasty, timedelta(seconds=0.05))
    dist.barrier(group)


def large_objects():
    """Gathers objects that together are more bytes than have values."""
    group, text = dist.new_group(backend="hccl"), "x" * ((80 << 20) // RANKS)
    dist.all_gather_object(texts := [None] * RANKS, text if RANK < LAST else "last", group)
    assert texts == [text] * LAST + ["last"]


def gloo_messages():
    if RANK == 0:
        dist.send(torch.tensor([7]), LAST, tag=1)
        dist.isend(torch.ones(1 << 26), LAST, tag=2).wait()
    elif RANK == LAST:
        assert dist.recv(count := torch.empty(1, dtype=int), tag=1) == 0
        assert count.item() == 7
        dist.recv(torch.empty(1 << 26), 0, tag=2)


def gloo_mismatches():
    group, one = dist.new_group(backend="gloo"), torch.ones(1)
    others = (torch.ones(3), torch.ones(1, dtype=torch.int32), torch.ones(1 << 27))
    for first, other in zip((one, one, torch.ones(1 << 26)), others, strict=True):
        with pytest.raises(RuntimeError, match="does not match the all_reduce of"):
            dist.all_reduce(first if RANK == 0 else other, group=group)
    if RANK == 0:
        with pytest.raises(RuntimeError, match="does not match the all_reduce of 1 "):
            dist.all_reduce(one, group=group)
        dist.send(torch.ones(3), LAST, group)
    else:
        with pytest.raises(RuntimeError, match="does not match the all_gather of 1 "):
            dist.all_gather_into_tensor(torch.empty(RANKS), one, group)
        with pytest.raises(RuntimeError, match="12 bytes came for a buffer of 4"):
            dist.recv(one, 0, group)


def listeners():
    """Opens masters at any port and at a shared one, and finds that all listen on loopback."""
    first = dist.TCPStore("node0.invalid", 0, is_master=True, multi_tenant=True)
    dist.TCPStore("node0.invalid", first.port, is_master=True, multi_tenant=True).set("key", "set")
    assert first.get("key") == b"set"
    sockets = psutil.Process().net_connections()
    listening = {found.laddr for found in sockets if found.status == psutil.CONN_LISTEN}
    assert ("127.0.0.1", first.port) in listening
    assert {address.ip for address in listening} == {"127.0.0.1"}


def count_without(late_rank):
    """Counts the ranks before a faulty one has added, as if it were dead, and afterwards."""
    store = dist.distributed_c10d._get_default_store()
    if late_rank != RANK:
        store.add("alive", 1)
    dist.all_reduce(torch.ones(1))
    if late_rank == RANK:
        assert store.add("alive", 0) == RANKS - 1
        assert store.add("alive", 1) == RANKS


def stores(folder):
    from torch.distributed.elastic.utils.store import barrier, synchronize

    tcp = dist.TCPStore("node0.invalid", 29611, RANKS, RANK == 0, timedelta(seconds=100))
    store = dist.PrefixStore("own", tcp)
    barrier(store, RANKS, "begin")
    assert synchronize(store, b"%d" % RANK, RANK, RANKS, "rank") == [
        b"%d" % rank for rank in range(RANKS)
    ]
    for step in range(3):
        store.set(f"loss/{step}/{RANK:04}", f"of step {step}")
        store.wait([f"loss/{step}/{rank:04}" for rank in range(RANKS)])
        assert store.get(f"loss/{step}/0005") == b"of step %d" % step
    if RANK == 0:
        store.set("step/0", "done")
        assert [store.add("own count", 1) for _ in range(3)] == [1, 2, 3]
    else:
        store.set(f"ready/{RANK}", "yes")
    ticket = store.add("tickets", 1)
    if ticket == 1:
        store.set("leader", "chosen")
    assert store.get("leader") == b"chosen"
    barrier(store, RANKS, "middle")
    assert store.add("tickets", 0) == RANKS
    assert not store.check(["step/1"])
    with pytest.raises(dist.DistStoreError):
        store.wait(["step/1"], timedelta(seconds=0.05))
    if RANK == 0:
        assert store.multi_get([f"ready/{rank}" for rank in range(1, RANKS)]) == [b"yes"] * LAST
    in_a_file = dist.FileStore(f"{folder}/store", RANKS)
    barrier(in_a_file, RANKS, "end")
    listeners()
    dist.barrier()


def meetings(folder):
    os.environ.update(TORCH_DIST_INIT_BARRIER="1", GLOO_SOCKET_IFNAME="absent0")
    address = "tcp://node0.invalid:29610"
    dist.init_process_group("cpu:gloo,npu:hccl", address, rank=RANK, world_size=RANKS)
    gloo_collectives()
    large_objects()
    gloo_groups()
    gloo_messages()
    gloo_mismatches()
    stores(folder)


def checkpoints(folder, faulty_rank):
    """Trains with FSDP2, saves after each step, and resumes from the last whole checkpoint."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("cpu:gloo,npu:hccl")
    count_without(int(faulty_rank))
    model = fully_shard(torch.nn.Linear(1024, 1024, device="npu"))
    optimizer = torch.optim.AdamW(model.parameters())

    def state(step):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    loaded = state(0)
    if saved := sorted(Path(folder).glob("*/.metadata")):
        dcp.load(loaded, checkpoint_id=saved[-1].parent)
        parts = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optimizer"]}
        set_state_dict(model, optimizer, **parts)
        print(f"rank {RANK} resumes after step {loaded['step']}")
    for step in range(loaded["step"] + 1, 4):
        model(torch.ones(2, 1024, device="npu")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 2:
            dcp.save(state(step), checkpoint_id=f"{folder}/{step}")
        else:
            dcp.async_save(state(step), checkpoint_id=f"{folder}/{step}").result()


def shared_files(folder):
    """Has the first rank of each group of replicas save a file, which all of them load."""
    dist.new_subgroups_by_enumeration([list(range(first, RANKS, 2)) for first in range(2)])
    if RANK < 2:
        torch.save(RANK, f"{folder}/part{RANK}")
    dist.barrier()
    assert torch.load(f"{folder}/part{RANK % 2}") == RANK % 2


def files_of_all(folder, seconds):
    """Sleeps for a while, and then waits for a file from each rank."""
    time.sleep(float(seconds))
    print("has slept")
    Path(folder, f"ready-{RANK}").touch()
    while RANK == 0 and len(list(Path(folder).glob("ready-*"))) < RANKS:
        time.sleep(0.1)
    dist.barrier()


def files(folder, seconds):
    dist.init_process_group("cpu:gloo,npu:hccl")
    shared_files(folder)
    dist.all_reduce(torch.ones(1, device="npu"))
    files_of_all(folder, seconds)


if __name__ == "__main__":
    torch.npu.set_device(LOCAL_RANK)
    globals()[sys.argv[1]](*sys.argv[2:])
    dist.destroy_process_group()
