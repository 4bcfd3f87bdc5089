"""The demo's job: data-parallel training that recovers as MindIO does. Only public API is used."""

import asyncio
from dataclasses import dataclass, field

import anyio
import torch
from torch import nn

import npu_async as npu

STEPS = 6
_REACTION_TIME = 0.1  # seconds, for a report to reach the coordinator and its order to come back
_BATCH, _FEATURES, _CLASSES = 16, 20, 4


class Replica:
    """One rank's model and optimizer."""

    def __init__(self, rank: npu.Rank, seed: int) -> None:
        torch.manual_seed(seed)
        self.rank = rank
        self.seed = seed
        self.model = nn.Sequential(nn.Linear(_FEATURES, 32), nn.Tanh(), nn.Linear(32, _CLASSES))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        # Made now, so that a new process has somewhere to receive its peers' momentum.
        for parameter in self.model.parameters():
            self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        rank.track(self.model, self.optimizer)
        # Counted in the launch: the host runs ahead, and cannot know which steps really ran.
        self.steps_done = 0

    def state(self) -> list[torch.Tensor]:
        parameters = list(self.model.parameters())
        return [*parameters, *(self.optimizer.state[p]["momentum_buffer"] for p in parameters)]

    async def train(self) -> None:
        device, stream, world = self.rank.device, self.rank.stream, self.rank.world
        while self.steps_done < STEPS:
            inputs, labels = map(device.tensor, self._batch())
            stream.launch(self.optimizer.zero_grad)
            loss = stream.launch(self._forward, inputs, labels, duration=2e-3)
            stream.launch(torch.Tensor.backward, loss, duration=4e-3)
            gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
            world.all_reduce_coalesced(gradients, "avg").wait()
            stream.launch(self._step, duration=1e-3)
            await stream.synchronize()
        await world.barrier()

    async def repair_from(self, donor: "Donor") -> None:
        for tensor in self.state():
            self.rank.device.mark_safe(tensor)
            self.rank.world.broadcast(tensor, donor.rank).wait()
        await self.rank.stream.synchronize()
        self.steps_done = donor.steps_done

    def _batch(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Depends only on rank and step, so that a step which is repeated sees the same data."""
        generator = torch.Generator()
        generator.manual_seed(hash((self.seed, self.rank.index, self.steps_done)))
        inputs = torch.randn(_BATCH, _FEATURES, generator=generator)
        return inputs, inputs[:, :_CLASSES].argmax(dim=1)

    def _forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.model(inputs), labels)

    def _step(self) -> None:
        self.optimizer.step()
        self.steps_done += 1


@dataclass(frozen=True)
class Donor:
    rank: int
    steps_done: int


@dataclass
class _Incident:
    """One recovery, from the first report until the ranks are released."""

    reported: anyio.Event = field(default_factory=anyio.Event)
    parked: dict[int, Replica] = field(default_factory=dict)
    over: anyio.Event = field(default_factory=anyio.Event)
    donor: Donor = Donor(0, 0)


class Training:
    """The ranks' program and their coordinator, which talk outside the devices."""

    def __init__(self, cluster: npu.Cluster, seed: int, repair: bool = True) -> None:
        self._cluster = cluster
        self._seed = seed
        self._repair = repair
        self._incident = _Incident()

    async def run(self) -> list[list[torch.Tensor]]:
        """Each rank's final weights."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._watch_for_deaths)
            tasks.start_soon(self._coordinate)
            weights = await self._cluster.run(self._program)
            tasks.cancel_scope.cancel()
        return weights

    async def _program(self, rank: npu.Rank) -> list[torch.Tensor]:
        replica = Replica(rank, self._seed)
        donor = await self._park(replica) if rank.attempt else None
        while True:
            try:
                if donor is not None:
                    await self._rejoin(replica, donor)
                await replica.train()
                return [await rank.device.to_host(p) for p in replica.model.parameters()]
            except RuntimeError as error:
                if "ERR00100" not in str(error):  # the code of every device fault
                    raise
                donor = await self._park(replica)

    async def _rejoin(self, replica: Replica, donor: Donor) -> None:
        if self._repair:
            await replica.repair_from(donor)
        else:
            replica.rank.device.unsafe_check = False
            replica.steps_done = donor.steps_done

    async def _park(self, replica: Replica) -> Donor:
        incident = self._incident
        incident.parked[replica.rank.index] = replica
        incident.reported.set()
        await incident.over.wait()
        return incident.donor

    async def _watch_for_deaths(self) -> None:
        with self._cluster.subscribe("rank.died") as deaths:
            async for death in deaths:
                if death.reason == "killed":
                    self._incident.reported.set()

    async def _coordinate(self) -> None:
        while True:
            incident = self._incident
            await incident.reported.wait()
            await anyio.sleep(_REACTION_TIME)
            incident.donor = await self._recover(incident)
            self._incident = _Incident()
            incident.over.set()

    async def _recover(self, incident: _Incident) -> Donor:
        """Each phase ends on every rank before the next begins."""
        survivors = [rank for rank in self._cluster.ranks if rank.alive]
        await asyncio.gather(*(rank.stop_device() for rank in survivors))
        dead = [rank.index for rank in self._cluster.ranks if not rank.alive]
        for index in dead:
            self._cluster.respawn(index)
        while len(incident.parked) < len(self._cluster.ranks):
            await anyio.sleep(0.001)
        verdicts = await asyncio.gather(*(rank.check_uce_in_memory() for rank in survivors))
        # A new process has no communicator to resume, so then all must connect afresh.
        await asyncio.gather(*(r.reinit_process_group(rebuild_link=bool(dead)) for r in survivors))
        await asyncio.gather(*(rank.restart_device() for rank in survivors))
        intact = [rank for rank, verdict in zip(survivors, verdicts, strict=True) if verdict != 3]
        furthest = max((incident.parked[rank.index] for rank in intact), key=lambda r: r.steps_done)
        return Donor(furthest.rank.index, furthest.steps_done)
