import npu_async as npu


async def train(rank: npu.Rank) -> list[float]:
    grad = rank.device.tensor([1.0, 2.0])
    rank.stream.launch(grad.mul_, 2)  # queued: the stream's task runs it later
    await rank.world.all_reduce(grad)  # raises what the device raised
    return grad.tolist()


async def main() -> None:
    async with npu.Cluster(ranks=4, faults=["link:rank=3,collective=1"], log="run.jsonl") as job:
        results = await job.run(train, return_exceptions=True)
    assert "HCCS LINK ERROR" in str(results[3])
    assert "EI0002" in str(results[0])  # its peers hang, and time out 1,836 emulated seconds later
    for event in job.log.chain(job.log.find("host.raised", rank=0)[0]):
        print(f"{event.t_ns / 1e9:9.3f} s  rank {event.rank}  {event.event}")


npu.run(main)
