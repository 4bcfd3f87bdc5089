"""One suite of collectives and faults, on the in-memory fabric and between processes."""

import signal

import pytest
import torch
from both_fabrics import SCENARIOS, SIZE
from doors import AsyncDoor, Barrier
from jobs import QUICK_SKIP, case, faults

import npu_async as npu


async def in_memory(run, name):
    """Run a scenario with the async API, and return each rank's result or exception."""
    scenario, barrier = SCENARIOS[name], Barrier()
    done = await run(
        lambda rank: scenario.program(AsyncDoor(rank, barrier)),
        SIZE,
        may_fail=scenario.dies,
        faults=scenario.faults,
        env=scenario.env,
    )
    return done.results


@pytest.mark.parametrize("name", SCENARIOS)
async def test_in_memory(run, name):
    results = await in_memory(run, name)
    failures = [type(result) for result in results if isinstance(result, BaseException)]
    assert failures == ([npu.RankDeadError] if SCENARIOS[name].dies else [])


@pytest.mark.slow
@pytest.mark.faults_between_processes
@pytest.mark.parametrize("name", SCENARIOS)
async def test_between_processes(run, job, tmp_path, name):
    scenario = SCENARIOS[name]
    job(
        *("--nproc", SIZE, *QUICK_SKIP, *faults(*scenario.faults)),
        *(["--keep-survivors"] if scenario.dies else []),
        *case("both_fabrics", name, tmp_path),
        status=128 + signal.SIGKILL if scenario.dies else 0,
        **scenario.env,
    )
    for rank, expected in enumerate(await in_memory(run, name)):
        if not isinstance(expected, npu.RankDeadError):
            torch.testing.assert_close(
                torch.load(tmp_path / f"{rank}.pt"), expected, rtol=0, atol=0
            )


@pytest.mark.slow
async def test_sockets_between_machines_give_the_same_bits(run, job, tmp_path):
    name = "every_collective"
    job("--nproc", SIZE, *case("both_fabrics", name, tmp_path, "apart"), **SCENARIOS[name].env)
    for rank, expected in enumerate(await in_memory(run, name)):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, rtol=0, atol=0)
