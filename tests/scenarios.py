"""The main fault paths, whose logs are in golden/. As a script, writes them to a folder."""

import asyncio
import functools
import gc
import sys
from pathlib import Path

import anyio
from support import (
    error_of,
    launch_step,
    mode,
    one_all_reduce,
    recover,
    tracked_model,
    two_all_reduces,
)

import npu_async as npu


async def uce_recovery(log):
    """Recover from a UCE in mode 1, with the peers' works pending when the list is cleared."""

    async def train(rank):
        model, optimizer = tracked_model(rank)
        for _ in range(3):
            rank.world.all_reduce(model.weight.grad).wait()
            launch_step(rank, model, optimizer)
        models[rank.index] = model
        return await error_of(rank.device.synchronize())

    async def repair(rank):
        for parameter in models[rank.index].parameters():
            await rank.world.broadcast(parameter, 0)

    async def coordinate():
        await anyio.sleep(1.5)
        await asyncio.gather(*(rank.stop_device() for rank in job.ranks))
        await job.ranks[1].check_uce_in_memory()
        await recover(job.ranks)

    models = {}
    async with npu.Cluster(3, seed=1, log=log, faults=["uce:rank=1,step=1,target=param"]) as job:
        await asyncio.gather(job.run(train), coordinate())
        await job.run(repair)


async def async_error(env, log):
    """Give a communicator an error just after 0.25 s. Ranks that survive it resume at 2 s."""

    async def program(rank):
        await one_all_reduce(rank)
        await anyio.sleep(0.25)
        await error_of(one_all_reduce(rank))

    async def coordinate():
        await anyio.sleep(2)
        await recover([rank for rank in job.ranks if rank.alive])

    async with npu.Cluster(2, log=log, env=env, faults=["async-error:rank=1,collective=2"]) as job:
        await asyncio.gather(job.run(program, return_exceptions=True), coordinate())
        if job.ranks[1].alive:
            await job.run(lambda rank: error_of(one_all_reduce(rank)))
            await anyio.sleep(1)
            job.ranks[1].world.async_error()


async def left_alone(fault, log, **options):
    """Run two all-reduces under a fault, with no one to recover from it."""
    async with npu.Cluster(3, log=log, faults=[fault], **options) as job:
        await job.run(two_all_reduces, return_exceptions=True)


async def kill_and_respawn(log):
    async def coordinate():
        await anyio.sleep(1)
        await recover([rank for rank in job.ranks if rank.alive], rebuild_link=True)

    async with npu.Cluster(3, log=log, faults=["kill:rank=2,collective=2"]) as job:
        running = job.run(lambda rank: error_of(two_all_reduces(rank)), return_exceptions=True)
        await asyncio.gather(running, coordinate())
        job.respawn(2)
        await job.run(one_all_reduce)


async def stuck(log):
    try:
        await left_alone("hang:rank=0,collective=2", log, env={"HCCL_EXEC_TIMEOUT": 0})
    except npu.StuckError:
        return
    raise AssertionError("the run should have been stuck")


async def garbage(log):
    """Let tensors die in reference cycles, which Python's collector would free when it liked."""

    async def program(rank):
        for _ in range(20):
            shared = rank.device.zeros(4)
            cycle = [shared, rank.device.zeros(1), [[] for _ in range(500)]]
            cycle.append(cycle)
            del cycle
            await rank.world.all_reduce(shared)
        gc.collect()
        rank.device.memory_stats()

    async with npu.Cluster(1, log=log) as job:
        await job.run(program)


GOLDEN = {
    "uce_recovery": uce_recovery,
    **{f"async_error_mode_{n}": functools.partial(async_error, mode(n)) for n in range(4)},
    "async_error_blocking_wait": functools.partial(async_error, {"TORCH_HCCL_BLOCKING_WAIT": "1"}),
    "link_then_device_timeout": functools.partial(left_alone, "link:rank=0,peer=1,collective=2"),
    "hang_then_watchdog": functools.partial(left_alone, "hang:rank=1,collective=2", timeout=30),
    "connect_timeout": functools.partial(left_alone, "delay:rank=1,collective=1,seconds=200"),
    "kill_and_respawn": kill_and_respawn,
    "stuck": stuck,
}
ALL = {**GOLDEN, "garbage": garbage}

if __name__ == "__main__":
    gc.set_threshold(int(sys.argv[2]))  # 0 turns the collector off
    for name, scenario in ALL.items():
        npu.run(scenario, Path(sys.argv[1], f"{name}.jsonl"))
