import npu_async as npu


async def square(rank: npu.Rank, tensor):
    return await rank.stream.launch(tensor.square)


async def program(rank: npu.Rank) -> None:
    rpc = await rank.init_rpc(device_maps={"worker1": {0: 1}} if rank.index == 0 else None)
    if rank.index == 0:
        result = await rpc.rpc_sync("worker1", square, args=(rank.device.tensor([2.0, 3.0]),))
        assert result.tolist() == [4.0, 9.0]


async def main() -> None:
    async with npu.Cluster(ranks=2) as cluster:
        await cluster.run(program)


npu.run(main)
