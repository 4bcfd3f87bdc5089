"""The demo's job: data-parallel training that recovers as MindIO does. Only public API is used."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import anyio
import torch
from torch import nn

import npu_async as npu
from npu_async.compat import ExceptionGroup

STEPS = 6
_REACTION_TIME = 0.1  # seconds, for a report to reach the coordinator and its order to come back
_RECOVERY_TIME_LIMIT = 180
_MAX_RECOVERIES = 20
_IN_A_LIVE_TENSOR = 3  # a result of `check_uce_in_memory`
_BATCH, _FEATURES, _CLASSES = 16, 20, 4


class GaveUpError(Exception):
    """The job cannot recover."""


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
        """Return the tensors that a repair has to restore: the weights and their momenta."""
        parameters = list(self.model.parameters())
        return [*parameters, *(self.optimizer.state[p]["momentum_buffer"] for p in parameters)]

    async def train(self) -> None:
        """Do the steps that are left, and stay until every rank has done them."""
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
        """Take the donor's state by broadcast. Every rank calls this, the donor too."""
        for tensor in self.state():
            self.rank.device.mark_safe(tensor)
            self.rank.world.broadcast(tensor, donor.rank).wait()
        await self.rank.stream.synchronize()
        self.steps_done = donor.steps_done

    def _batch(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Make data from the rank and step alone, so that a repeated step sees the same."""
        generator = torch.Generator()
        generator.manual_seed(hash((self.seed, self.rank.index, self.steps_done)))
        inputs = torch.randn(_BATCH, _FEATURES, generator=generator)
        return inputs, inputs[:, :_CLASSES].argmax(dim=1)

    def _forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.model(inputs), labels)

    def _step(self) -> None:
        """Step the optimizer, and count the step as done."""
        self.optimizer.step()
        self.steps_done += 1


@dataclass(frozen=True)
class Donor:
    """The rank that the others are repaired from."""

    rank: int
    steps_done: int


@dataclass
class _Incident:
    """One recovery, from the first report until the ranks are released."""

    reported: anyio.Event = field(default_factory=anyio.Event)
    parked: dict[int, Replica] = field(default_factory=dict)
    replaced: set[int] = field(default_factory=set)
    damaged: set[int] = field(default_factory=set)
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
        """Train through any faults, and return each rank's final weights."""
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._watch_for_deaths)
                tasks.start_soon(self._coordinate)
                weights = await self._cluster.run(self._program)
                tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        return weights

    async def _program(self, rank: npu.Rank) -> list[torch.Tensor]:
        """Train on one rank, and after each device fault wait for the recovery and go on."""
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
        """Go on from the donor's step, and with its state unless repairs are turned off."""
        if self._repair:
            await replica.repair_from(donor)
        else:
            replica.rank.device.unsafe_check = False
            replica.steps_done = donor.steps_done

    async def _park(self, replica: Replica) -> Donor:
        """Report a fault, wait until the recovery is over, and return its donor."""
        incident = self._incident
        incident.parked[replica.rank.index] = replica
        incident.reported.set()
        await incident.over.wait()
        return incident.donor

    async def _watch_for_deaths(self) -> None:
        """Report the faults of ranks that have died, and so cannot report them."""
        with self._cluster.subscribe("rank.died") as deaths:
            async for death in deaths:
                if death.reason in ("killed", "watchdog"):
                    self._incident.reported.set()

    async def _coordinate(self) -> None:
        """Carry out a recovery after each report, until there have been too many."""
        for _ in range(_MAX_RECOVERIES):
            incident = self._incident
            await incident.reported.wait()
            await anyio.sleep(_REACTION_TIME)
            try:
                with anyio.fail_after(_RECOVERY_TIME_LIMIT):
                    await self._recover(incident)
            except (RuntimeError, npu.RankDeadError):
                continue  # a second fault has struck: begin again
            except TimeoutError:
                raise GaveUpError(f"a recovery took over {_RECOVERY_TIME_LIMIT} s") from None
            self._incident = _Incident()
            incident.over.set()
        await self._incident.reported.wait()
        raise GaveUpError(f"there is still a fault after {_MAX_RECOVERIES} recoveries")

    async def _recover(self, incident: _Incident) -> None:
        """Replace, stop, check, resume and restart the ranks, and choose the donor.

        Each phase ends on every rank before the next begins.
        """
        for rank in self._cluster.ranks:
            if not rank.alive:
                incident.parked.pop(rank.index, None)
                incident.replaced.add(rank.index)
                self._cluster.respawn(rank.index)
        survivors = [rank for rank in self._cluster.ranks if rank.index not in incident.replaced]
        if any(await _on_each(survivors, _stop)):
            raise RuntimeError("a device could not be stopped")
        while len(incident.parked) < len(self._cluster.ranks):
            await anyio.sleep(0.01)
        verdicts = await _on_each(survivors, _check_memory)
        for rank, verdict in zip(survivors, verdicts, strict=True):
            if verdict == _IN_A_LIVE_TENSOR:
                incident.damaged.add(rank.index)
        # A new process has no communicator to resume, so then all must connect afresh.
        rebuild = bool(incident.replaced)
        await _on_each(survivors, lambda rank: _reinit(rank, rebuild))
        await _on_each(survivors, _restart)
        intact = [
            incident.parked[rank.index] for rank in survivors if rank.index not in incident.damaged
        ]
        if not intact:
            raise GaveUpError("no rank has intact weights to repair the others from")
        furthest = max(intact, key=lambda replica: replica.steps_done)
        incident.donor = Donor(furthest.rank.index, furthest.steps_done)


# A coroutine of the API that is given straight to `gather` runs with no frame of the program.
# These give each call a source line in the log.
async def _stop(rank: npu.Rank) -> int:
    return await rank.stop_device()


async def _check_memory(rank: npu.Rank) -> int:
    return await rank.check_uce_in_memory()


async def _reinit(rank: npu.Rank, rebuild_link: bool) -> None:
    await rank.reinit_process_group(rebuild_link=rebuild_link)


async def _restart(rank: npu.Rank) -> None:
    await rank.restart_device()


async def _on_each(ranks: list[npu.Rank], call: Callable[[npu.Rank], Awaitable[Any]]) -> list[Any]:
    """Make a call on all the ranks at once. Raise the first error only when all have ended."""
    results = await asyncio.gather(*map(call, ranks), return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
