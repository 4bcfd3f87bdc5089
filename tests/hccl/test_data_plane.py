"""A data plane decides where bytes go, and nothing that the log shows."""

import asyncio

import pytest
import torch
from doors import AsyncDoor, Barrier
from empty_plane import SCENARIOS, SIZE, EmptyPlane
from jobs import QUICK_SKIP, case, faults
from support import SECOND, one_all_reduce

import npu_async as npu
from npu_async.checks.flaws import WRONG_RESULT
from npu_async.engine.actor import Signal
from npu_async.hccl.plane import LocalPlane

OUTCOMES = ("work.ended", "fault.injected", "device.error", "host.raised", "rank.recovered")


def use_plane(monkeypatch, plane):
    monkeypatch.setattr("npu_async.runtime.job.LocalPlane", plane)


async def in_one_process(run, name):
    scenario, barrier = SCENARIOS[name], Barrier()
    return await run(
        lambda rank: scenario.program(AsyncDoor(rank, barrier)),
        SIZE,
        faults=scenario.faults,
        env=scenario.env,
    )


def between_processes(job, folder, name, plane, status=0):
    scenario = SCENARIOS[name]
    options = ("--nproc", SIZE, *QUICK_SKIP, *faults(*scenario.faults))
    return job(*options, *case("empty_plane", name, plane, folder), status=status, **scenario.env)


def outcomes(log, rank):
    """Return what befell a rank, without the times, which differ between real runs."""
    events = log.find(*OUTCOMES, rank=rank)
    return sorted((event.event, getattr(event, "state", "")) for event in events)


def damaged_ranks(log):
    [close] = log.find("run.close")
    return sorted(damaged.rank for damaged in close.checks.damaged)


async def test_an_empty_plane_leaves_each_rank_its_own_values(run, monkeypatch):
    usual = await in_one_process(run, "complete")
    assert usual.results == [[6, 6, 3], [6, 6, 1], [6, 6, 2]]
    use_plane(monkeypatch, EmptyPlane)
    empty = await in_one_process(run, "complete")
    assert empty.results == [[1, 1, 0], [2, 2, 0], [3, 3, 0]]


@pytest.mark.parametrize(
    ("name", "last_state"), [("complete", "completed"), ("hang", "failed"), ("fault", "completed")]
)
async def test_an_empty_plane_gives_the_same_log(run, monkeypatch, name, last_state):
    usual = await in_one_process(run, name)
    use_plane(monkeypatch, EmptyPlane)
    empty = await in_one_process(run, name)
    assert empty.log.find("work.ended", rank=0)[-1].state == last_state
    assert [event.to_dict(wall=False) for event in empty.log] == [
        event.to_dict(wall=False) for event in usual.log
    ]


@pytest.mark.parametrize("plane", [LocalPlane, EmptyPlane])
async def test_damage_flows_with_any_plane(run, monkeypatch, tmp_path, plane):
    use_plane(monkeypatch, plane)
    with pytest.raises(npu.RunError, match="the state is corrupted"):
        await in_one_process(run, "damage")
    [path] = tmp_path.glob("*.jsonl")
    assert damaged_ranks(npu.read_log(path)) == [0, 1, 2]


async def test_a_work_ends_only_once_its_plane_has_written(run, monkeypatch):
    class SlowPlane(LocalPlane):
        def complete(self, transfer):
            def write():
                LocalPlane.complete(self, transfer)
                written.set()

            written = Signal()
            asyncio.get_running_loop().call_later(2, write)
            return written

    use_plane(monkeypatch, SlowPlane)
    done = await run(one_all_reduce)
    assert done.results == [[2, 4], [2, 4]]
    assert [end.t_ns // SECOND for end in done.log.find("work.ended")] == [2, 2]


@pytest.mark.slow
@pytest.mark.faults_between_processes
@pytest.mark.parametrize("name", ["complete", "hang", "fault"])
def test_an_empty_plane_gives_a_script_the_same_outcomes(job, tmp_path, name):
    usual = between_processes(job, tmp_path, name, "usual")
    empty = between_processes(job, tmp_path, name, "empty")
    for rank in range(SIZE):
        assert outcomes(empty.log, rank) == outcomes(usual.log, rank)
    if name == "complete":
        results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(SIZE)]
        assert results == [[1, 1, 0], [2, 2, 0], [3, 3, 0]]


@pytest.mark.slow
@pytest.mark.faults_between_processes
def test_damage_flows_in_a_script_with_an_empty_plane(job, tmp_path):
    done = between_processes(job, tmp_path, "damage", "empty", status=WRONG_RESULT)
    assert damaged_ranks(done.log) == [0, 1, 2]
