"""A rank is killed; a coordinator that watches the log replaces it."""

import asyncio

import npu_async as npu


async def main() -> None:
    rebuilt = asyncio.Event()

    async def program(rank: npu.Rank) -> float:
        total = rank.device.tensor([1.0])
        if rank.attempt == 0:
            try:
                await rank.world.all_reduce(total)
            except RuntimeError as error:
                print(f"rank {rank.index}: {str(error).splitlines()[0]}")
        await rebuilt.wait()
        await rank.world.all_reduce(total)
        return total.item()

    async def coordinate() -> None:
        with cluster.subscribe("rank.died") as deaths:
            death = await deaths.receive()
        survivors = [rank for rank in cluster.ranks if rank.alive]
        await asyncio.gather(*(rank.stop_device() for rank in survivors))
        for rank in survivors:
            await rank.reinit_process_group(rebuild_link=True)
            await rank.restart_device()
        cluster.respawn(death.rank)
        rebuilt.set()  # only now: a rank that connects early would use a stale key

    async with npu.Cluster(ranks=3, faults=["kill:rank=2,collective=1"]) as cluster:
        results, _ = await asyncio.gather(cluster.run(program), coordinate())
    assert results == [3, 3, 3]


npu.run(main)
