"""One suite of collectives and faults, on the in-memory fabric and between processes."""

import asyncio
import signal

import pytest
import torch
from both_fabrics import SCENARIOS, SIZE
from jobs import QUICK_SKIP, case, faults

import npu_async as npu


class AsyncDoor:
    def __init__(self, rank, barrier):
        self.index = rank.index
        self.tensor = rank.device.tensor
        self.read = rank.device.to_host
        self.synchronize = rank.device.synchronize
        self.batch = rank.world.batch_isend_irecv
        self.new_group = rank.new_group
        self.meet = barrier.wait
        self.sleep = asyncio.sleep
        self.stop = rank.stop_device
        self.check = rank.check_uce_in_memory
        self.restart = rank.restart_device
        self._rank = rank

    def issue(self, method, *args, group=None, **kwargs):
        return getattr(group or self._rank.world, method)(*args, **kwargs)

    async def finish(self, work):
        await work

    async def wait_behind(self, work):
        work.wait()
        await self.synchronize()

    async def reinit(self, rebuild_link):
        await self._rank.reinit_process_group(None, rebuild_link)


class Barrier:
    """asyncio has one only from Python 3.11."""

    def __init__(self):
        self.waiting = []

    async def wait(self):
        self.waiting.append(turn := asyncio.Event())
        if len(self.waiting) == SIZE:
            while self.waiting:
                self.waiting.pop(0).set()
        await turn.wait()


async def in_memory(run, name):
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
    assert failures == [npu.RankDeadError] * SCENARIOS[name].dies


@pytest.mark.slow
@pytest.mark.faults_between_processes
@pytest.mark.parametrize("name", SCENARIOS)
async def test_between_processes(run, job, tmp_path, name):
    scenario = SCENARIOS[name]
    job(
        *("--nproc", SIZE, *QUICK_SKIP, *faults(*scenario.faults)),
        *["--keep-survivors"] * scenario.dies,
        *case("both_fabrics", name, tmp_path),
        status=128 + signal.SIGKILL if scenario.dies else 0,
        **scenario.env,
    )
    for rank, expected in enumerate(await in_memory(run, name)):
        if not isinstance(expected, npu.RankDeadError):
            torch.testing.assert_close(
                torch.load(tmp_path / f"{rank}.pt"), expected, rtol=0, atol=0
            )
