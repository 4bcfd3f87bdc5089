"""Train through faults: stop, check, resume, restart, repair from a peer.

python recover.py uce:rank=1,step=3,target=param
npu-async explore recover.py
"""

import asyncio
import sys
from collections.abc import Callable

import torch

import npu_async as npu

STEPS, MAX_RECOVERIES = 5, 8


class Trainer:
    def __init__(self, rank: npu.Rank) -> None:
        torch.manual_seed(0)
        self.rank = rank
        self.model = torch.nn.Linear(8, 1)
        self.weights = list(self.model.parameters())
        self.optimizer = torch.optim.SGD(self.weights, lr=0.01, momentum=0.9)
        momenta = [torch.zeros_like(weight) for weight in self.weights]
        for weight, momentum in zip(self.weights, momenta, strict=True):
            self.optimizer.state[weight]["momentum_buffer"] = momentum
        rank.track(self.model, self.optimizer)
        self.state = self.weights + momenta
        self.steps_done = 0  # counted in the launch: the host cannot know what a stop dropped
        self.intact = True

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
            for weight in self.weights:
                rank.world.all_reduce(weight.grad, "avg").wait()
            await rank.stream.launch(self.step)
        await rank.world.barrier()  # stay until no one can need this replica

    async def stop(self) -> None:
        while await self.rank.stop_device() != 0:
            self.intact = False  # a second fault, and nothing says what it hit

    async def restart(self) -> bool:
        try:
            self.intact &= await self.rank.check_uce_in_memory() != 3  # 3: a live tensor
            await self.rank.reinit_process_group(rebuild_link=False)
            await self.rank.restart_device()
        except RuntimeError:  # a second fault
            return False
        return True

    async def repair(self, donor: "Trainer") -> None:
        """Receive into spare tensors, so that another fault cannot leave half of two states."""
        device, world = self.rank.device, self.rank.world
        copies = self.state if self is donor else [device.empty(*t.shape) for t in self.state]
        for copy in copies:
            await world.broadcast(copy, src=donor.rank.index)
        for tensor in self.state + [weight.grad for weight in self.weights]:
            device.mark_safe(tensor)
        await self.rank.stream.launch(self.load, copies, donor.steps_done)

    @torch.no_grad()
    def load(self, copies: list[torch.Tensor], steps_done: int) -> None:
        for tensor, copy in zip(self.state, copies, strict=True):
            tensor.copy_(copy)
        self.steps_done, self.intact = steps_done, True


async def on_each(trainers: list[Trainer], method: Callable) -> list:
    return await asyncio.gather(*map(method, trainers))


async def attempt(cluster: npu.Cluster, trainers: list[Trainer], donor: Trainer | None) -> bool:
    """Train to the end, or else leave every device stopped."""
    reported = asyncio.Event()

    async def program(rank: npu.Rank) -> None:
        try:
            if donor is not None:
                await trainers[rank.index].repair(donor)
            await trainers[rank.index].train()
        except RuntimeError as error:  # the fault on one rank, FORCE STOP on the others
            print(
                f"rank {rank.index}:", str(error).splitlines()[0].split("error: ")[-1].strip(", ")
            )
            reported.set()

    async def stop_on_report() -> None:
        await reported.wait()
        await on_each(trainers, Trainer.stop)

    monitor = asyncio.create_task(stop_on_report())
    await cluster.run(program)
    if reported.is_set():
        await monitor
    monitor.cancel()
    return not reported.is_set()


async def recover(trainers: list[Trainer]) -> Trainer:
    """Restart every device, and return the trainer to repair the others from."""
    for _ in range(MAX_RECOVERIES):
        if all(await on_each(trainers, Trainer.restart)):
            await asyncio.sleep(0.1)  # a link may need time to come back
            return max((t for t in trainers if t.intact), key=lambda t: t.steps_done)
        await on_each(trainers, Trainer.stop)  # all, since one rank's stop suspends all links again
    raise RuntimeError("the devices do not restart")


async def job(faults: list[str]) -> list[list[float]]:
    async with npu.Cluster(ranks=4, faults=faults) as cluster:
        trainers, donor = [Trainer(rank) for rank in cluster.ranks], None
        for _ in range(MAX_RECOVERIES):
            if await attempt(cluster, trainers, donor):
                return [torch.cat([w.flatten() for w in t.weights]).tolist() for t in trainers]
            donor = await recover(trainers)
        raise RuntimeError("the faults do not end")


if __name__ == "__main__":
    print("sums of weights by rank:", *(f"{sum(flat):.6f}" for flat in npu.run(job, sys.argv[1:])))
