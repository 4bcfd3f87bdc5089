import anyio
import pytest
from support import SECOND, error_of, mode, names, nothing, one_all_reduce, recover, two_all_reduces

import npu_async as npu

HANG = ["hang:rank=1,collective=2"]
BLOCKING = {"TORCH_HCCL_BLOCKING_WAIT": 1}


def seconds(event):
    return round(event.t_ns / SECOND)


@pytest.mark.parametrize(
    ("number", "dies", "logged"),
    [(0, False, False), (1, True, True), (2, False, True), (3, True, True)],
)
async def test_a_work_timeout_in_each_mode(run, number, dies, logged):
    async def program(rank):
        await one_all_reduce(rank)
        return await error_of(one_all_reduce(rank)) if rank.index == 0 else None

    done = await run(program, timeout=10, env=mode(number), may_fail=True)
    text = (
        "[Rank 0] Watchdog caught collective operation timeout: WorkHCCL(SeqNum=2, "
        "OpType=ALLREDUCE, NumelIn=2, NumelOut=2, Timeout(ms)=10000) "
        "ran for 10989 milliseconds before timing out."
    )
    assert [event.text for event in done.log.find("watchdog.timeout")] == ([text] if logged else [])
    assert isinstance(done.results[0], npu.RankDeadError) == dies
    assert ("watchdog thread terminated" if dies else "EI0002") in str(done.results[0])
    assert len(done.log.find("watchdog.dropped")) == (number == 2)


@pytest.mark.parametrize(
    ("env", "timeout", "expected"),
    [
        ({}, 1800, 3637),
        (mode(3), 1800, 1801),
        ({}, 1801, 1802),
        ({"HCCL_EXEC_TIMEOUT": 100}, 1800, 1901),
    ],
)
async def test_mode_1_replaces_only_the_default_timeout(single, env, timeout, expected):
    async with single("hang:rank=0,collective=1", env=env, timeout=timeout) as (rank, job):
        with pytest.raises(npu.RankDeadError):
            await rank.world.barrier()
    assert seconds(job.log.find("watchdog.timeout")[0]) == expected


async def test_a_long_wait_costs_few_events(run):
    done = await run(two_all_reduces, 8, faults=HANG, may_fail=True)
    assert seconds(done.log[-1]) == 3637
    assert len(done.log) < 250


async def test_completed_works_are_retired_at_the_next_poll(single):
    async with single(timeout=10) as (rank, job):
        for _ in range(3):
            await rank.world.barrier()
        rank.stream.launch(nothing, duration=4.5)
        await rank.world.barrier()
        await anyio.sleep(100)
    assert [(seconds(e), e.works) for e in job.log.find("watchdog.retired")] == [(1, 3), (5, 1)]


@pytest.mark.parametrize(("number", "dies"), [(0, False), (1, True), (2, True)])
async def test_an_untagged_fault_kills_in_any_mode_that_listed_the_work(single, number, dies):
    async with single("aicore:rank=0,collective=1", env=mode(number)) as (rank, _):
        assert "507015" in await error_of(rank.world.barrier())
        await anyio.sleep(2)
        assert rank.alive != dies


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_tagged_fault_is_stashed_and_raised_once_by_the_next_collective(single, restarts):
    async with single("uce:rank=0,collective=1") as (rank, job):
        rank.world.barrier()
        await anyio.sleep(2)
        assert len(rank.uce_addresses()) == len(job.log.find("watchdog.stashed")) == 1
        if restarts:
            await recover([rank])
            await rank.world.barrier()
        else:
            with pytest.raises(RuntimeError, match=r"^UCE ERROR happened with workEnqueue\.\n"):
                rank.world.barrier()
            rank.world.barrier()


async def test_is_completed_swallows_a_tagged_fault_but_not_an_untagged_one(single):
    async with single("ecc:rank=0,collective=1", "aicore:rank=0,collective=2", env=mode(0)) as (
        rank,
        _,
    ):
        work = rank.world.barrier()
        await anyio.sleep(1)
        assert not work.is_completed()
        await recover([rank])
        work = rank.world.barrier()
        await anyio.sleep(1)
        with pytest.raises(RuntimeError, match=r"^\n\[ERROR\].*ERR02005"):
            work.is_completed()


async def test_a_work_that_never_launches_is_warned_of(single):
    async with single("uce:rank=0,at=1") as (rank, job):
        await rank.world.barrier()
        await anyio.sleep(1.5)
        rank.world.barrier()
        await anyio.sleep(700)
    [notice] = job.log.find("notice")
    assert seconds(notice) == 602
    assert notice.text == "ALLREDUCE, seq_num 2 dispatch timeout"


async def test_a_failed_poll_is_fatal_in_mode_1(single):
    async with single("async-error:rank=0,collective=1,failed_polls=1") as (rank, job):
        await rank.world.barrier()
        await anyio.sleep(2)
    assert names(job.log.chain(job.log.find("rank.died")[0]))[-2:] == [
        "comm.poll_failed",
        "rank.died",
    ]


async def test_desync_debug_raises_mode_0_to_1(single):
    env = {"HCCL_ASYNC_ERROR_HANDLING": 0, "HCCL_DESYNC_DEBUG": 1}
    async with single("async-error:rank=0,collective=1", env=env) as (rank, _):
        with pytest.raises(npu.RankDeadError, match="got ERROR via HcclGetCommAsyncError"):
            await rank.world.barrier()


async def test_blocking_wait_holds_the_host_and_polls_each_millisecond(run):
    async def program(rank):
        await rank.world.barrier()
        rank.stream.launch(nothing, duration=rank.index * 0.0102)
        began = anyio.current_time()
        rank.world.all_reduce(rank.device.zeros(1)).wait()
        await rank.device.new_stream().synchronize()
        return round(anyio.current_time() - began, 5)

    assert (await run(program, env=BLOCKING)).results == [0.011] * 2


async def test_blocking_wait_raises_a_timeout_and_destroys_the_communicator(run):
    async def program(rank):
        await one_all_reduce(rank)
        return [await error_of(one_all_reduce(rank)) for _ in range(2 - 2 * rank.index)]

    done = await run(program, env=BLOCKING, timeout=10)
    first, second = done.results[0]
    assert "Watchdog caught collective operation timeout" in first
    assert "the communicator has been destroyed" in second
    assert len(done.log.find("comm.destroyed", reason="blocking wait")) == 1


async def test_a_stop_releases_a_blocking_wait(cluster):
    async def program(rank):
        await one_all_reduce(rank)
        rank.world.all_reduce(rank.device.zeros(1)).wait()
        return await error_of(rank.stream.synchronize())

    async def stop_all():
        await anyio.sleep(5)
        for rank in job.ranks:
            await rank.stop_device()

    async with cluster(2, faults=["uce:rank=1,collective=2"], env=BLOCKING) as job:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(stop_all)
            assert all("FORCE STOP" in text for text in await job.run(program))
        assert job.now < 6
