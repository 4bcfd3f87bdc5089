"""Train through a memory fault: stop, check, resume, restart, repair from a peer."""

import asyncio

import torch

import npu_async as npu

STEPS = 5


class Trainer:
    def __init__(self, rank: npu.Rank) -> None:
        torch.manual_seed(0)
        self.rank = rank
        self.model = torch.nn.Linear(8, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        rank.track(self.model, self.optimizer)
        self.steps_done = 0

    def backward(self, batch: torch.Tensor) -> None:
        self.optimizer.zero_grad()
        self.model(batch).square().mean().backward()

    def step(self) -> None:
        self.optimizer.step()
        self.steps_done += 1

    async def train(self) -> None:
        rank = self.rank
        while self.steps_done < STEPS:
            batch = rank.device.tensor(torch.arange(8.0).sin() * (rank.index + self.steps_done))
            rank.stream.launch(self.backward, batch)
            for parameter in self.model.parameters():
                rank.world.all_reduce(parameter.grad, "avg").wait()
            await rank.stream.launch(self.step)
        await rank.world.barrier()

    async def repair(self, donor: "Trainer") -> None:
        for parameter in self.model.parameters():
            self.rank.device.mark_safe(parameter)
            await self.rank.world.broadcast(parameter, src=donor.rank.index)
        self.steps_done = donor.steps_done


async def job(faults: list[str]) -> list[float]:
    async with npu.Cluster(ranks=4, faults=faults) as cluster:
        ranks = cluster.ranks
        trainers = [Trainer(rank) for rank in ranks]
        reported = asyncio.Event()

        async def attempt(rank: npu.Rank) -> None:
            try:
                await trainers[rank.index].train()
            except RuntimeError as error:  # UCE ERROR on one rank, FORCE STOP on the others
                print(f"rank {rank.index}: {str(error).splitlines()[0]}")
                reported.set()

        async def stop_on_report() -> None:
            await reported.wait()
            await asyncio.gather(*(rank.stop_device() for rank in ranks))

        monitor = asyncio.create_task(stop_on_report())
        await cluster.run(attempt)
        monitor.cancel()
        if reported.is_set():
            verdicts = [await rank.check_uce_in_memory() for rank in ranks]
            for rank in ranks:
                await rank.reinit_process_group(rebuild_link=False)
                await rank.restart_device()
            intact = [t for t, verdict in zip(trainers, verdicts, strict=True) if verdict != 3]
            donor = max(intact, key=lambda trainer: trainer.steps_done)
            await cluster.run(lambda rank: trainers[rank.index].repair(donor))
            await cluster.run(lambda rank: trainers[rank.index].train())
        return [p.tolist() for p in trainers[1].model.parameters()]


assert npu.run(job, ["uce:rank=1,step=3,target=param"]) == npu.run(job, [])
print("recovered to the fault-free weights")
