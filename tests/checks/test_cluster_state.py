"""The checks of damage and of what a rollback restores, behind the async API."""

import copy

import pytest
import safetensors.torch
import torch
from support import recover
from torch import nn

import npu_async as npu

FLIPPED_GRADIENT = "bitflip:rank=1,collective=3,target=grad"


class Replica:
    def __init__(self, rank):
        torch.manual_seed(0)
        self.rank, self.model = rank, nn.Linear(8, 8, bias=False)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.1)
        rank.track(self.model, self.optimizer)

    def backward(self, step):
        self.optimizer.zero_grad()
        self.model(torch.full((8,), step + self.rank.index + 1.0)).square().sum().backward()

    async def train(self, steps):
        for step in steps:
            self.rank.stream.launch(self.backward, step)
            self.rank.world.all_reduce(self.model.weight.grad).wait()
            await self.rank.stream.launch(self.optimizer.step)

    def snapshot(self):
        return copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))

    def load(self, snapshot, with_optimizer=True):
        self.model.load_state_dict(snapshot[0])
        if with_optimizer:
            self.optimizer.load_state_dict(snapshot[1])


async def corruption_in(program, fault, tmp_path, **options):
    """Run a program under a fault. Return the cluster's error or None, and the explanation."""
    path, error = tmp_path / "run.jsonl", None
    try:
        async with npu.Cluster(2, faults=[fault], log=path, **options) as cluster:
            await cluster.run(program)
    except npu.RunError as raised:
        error = str(raised)
    assert npu.replay(path).difference is None
    return error, npu.explain(path)


async def test_a_flipped_gradient_is_followed_into_every_ranks_weights(tmp_path):
    error, found = await corruption_in(
        lambda rank: Replica(rank).train(range(4)), FLIPPED_GRADIENT, tmp_path
    )
    assert "ranks 0-1 ended with it in weight" in error
    assert found.verdict == "corrupted"
    assert found.culprits == (1,)
    assert "bitflip in weight.grad on rank 1 -> all_reduce" in str(found)


async def rolling_back(rank, with_optimizer):
    replica = Replica(rank)
    await replica.train(range(2))
    snapshot = replica.snapshot()
    await replica.train(range(2, 4))
    await rank.stream.launch(replica.load, snapshot, with_optimizer)
    await replica.train(range(2, 5))


async def test_a_rollback_clears_the_damage_and_the_result_is_not_called_right(tmp_path):
    error, found = await corruption_in(lambda r: rolling_back(r, True), FLIPPED_GRADIENT, tmp_path)
    assert error is None
    assert (
        "the modules and optimizers resumed from a state that the job had, after step 2"
        in found.checked
    )
    assert "whether the result is the fault-free one" in found.unchecked[0]


@pytest.mark.parametrize("unchecked", [(), ["optimizer"]], ids=["by mistake", "on purpose"])
async def test_a_rollback_without_the_optimizer_fails_unless_the_job_says_so(tmp_path, unchecked):
    harmless = "delay:rank=1,collective=3,seconds=1"
    error, _ = await corruption_in(
        lambda rank: rolling_back(rank, False), harmless, tmp_path, unchecked=unchecked
    )
    assert (error is None) == bool(unchecked)
    assert unchecked or "without the state of the optimizer Adam" in error


@pytest.mark.parametrize("save", [(torch, "save"), (safetensors.torch, "save_file")])
async def test_damage_in_a_file_counts_although_the_weights_are_restored(tmp_path, save):
    async def program(rank):
        replica = Replica(rank)
        snapshot = replica.snapshot()
        await replica.train(range(4))
        on_host = {"weight": await rank.device.to_host(replica.model.weight)}
        getattr(*save)(on_host, tmp_path / f"rank {rank.index}")
        await rank.stream.launch(replica.load, snapshot)

    error, _ = await corruption_in(program, FLIPPED_GRADIENT, tmp_path)
    assert "reached a checkpoint" in error
    assert "final state" not in error


@pytest.mark.parametrize("is_repaired", [True, False])
async def test_plain_tensors_are_the_state_of_a_program_with_no_model(tmp_path, is_repaired):
    async def program(rank):
        weights = rank.device.zeros(8)
        rank.stream.launch(weights.add_, 1)
        try:
            await rank.stream.synchronize()
        except RuntimeError:
            await recover([rank])
            if is_repaired:
                rank.stream.launch(weights.fill_, 1)
        await rank.stream.launch(weights.add_, 1)
        return (await rank.device.to_host(weights)).tolist()

    error, _ = await corruption_in(program, "ecc:rank=1,op=1", tmp_path)
    assert (error is None) == is_repaired


async def test_a_fault_that_is_injected_late_raises_no_alarm_over_an_earlier_snapshot():
    async with npu.Cluster(1) as cluster:
        replica = Replica(cluster.ranks[0])
        await replica.train(range(1))
        snapshot = replica.snapshot()
        await replica.train(range(1, 3))
        cluster.inject("ecc:rank=0,step=5,target=param")
        with pytest.raises(RuntimeError, match="ECC"):
            await replica.train(range(3, 6))
        await recover(cluster.ranks)
        await replica.rank.stream.launch(replica.load, snapshot)
        await replica.train(range(1, 6))
    assert npu.explain(cluster.log).recovered


async def test_a_cluster_is_still_followed_after_an_earlier_one_has_closed():
    save = torch.save
    first = await npu.Cluster(1, faults=["bitflip:rank=0,op=1"], unchecked=["damage"]).__aenter__()
    await Replica(first.ranks[0]).train(range(1))
    second = await npu.Cluster(2, faults=[FLIPPED_GRADIENT]).__aenter__()
    await first.__aexit__(None, None, None)
    await second.run(lambda rank: Replica(rank).train(range(4)))
    with pytest.raises(npu.RunError, match="ranks 0-1 ended with it"):
        await second.__aexit__(None, None, None)
    assert torch.save is save


def test_only_the_known_checks_can_be_left_out():
    with pytest.raises(npu.InputError, match="'weights' cannot be left unchecked"):
        npu.Cluster(1, unchecked=["weights"])
