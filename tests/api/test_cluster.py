import asyncio
import gc

import anyio
import pytest
import torch
from support import launch_step, names, nothing, one_all_reduce, tracked_model, two_all_reduces

import npu_async as npu

NO_TIMERS = {"HCCL_EXEC_TIMEOUT": 0}


async def test_results_come_back_by_rank_and_arguments_are_passed(cluster):
    async def program(rank, factor):
        tensor = rank.device.tensor([float(rank.index)])
        rank.stream.launch(torch.Tensor.mul_, tensor, factor)
        return tensor  # not awaited: the exit hook synchronises

    async with cluster(3) as job:
        assert [t.item() for t in await job.run(program, 10)] == [0, 10, 20]


async def test_a_failing_rank_leaves_the_others_running(cluster):
    async def program(rank):
        if rank.index == 1:
            raise KeyError("mine")
        await anyio.sleep(5)
        return "done"

    async with cluster(3) as job:
        with pytest.raises(npu.RunError, match="1 of 3 ranks failed:\n  rank 1: KeyError") as info:
            await job.run(program)
        assert [rank.index for rank in job.ranks if rank.alive] == [0, 2]
    assert info.value.results[::2] == ["done", "done"]
    assert info.value.__cause__ is info.value.results[1]


async def test_a_stuck_run_says_who_waits_for_what(cluster):
    async def program(rank):
        await one_all_reduce(rank)
        if rank.index == 2:
            await anyio.Event().wait()
        if rank.index != 3:
            await one_all_reduce(rank)

    async with cluster(4, env=NO_TIMERS) as job:
        with pytest.raises(npu.StuckError) as info:
            await job.run(program)
    text = str(info.value)
    assert (
        "ranks 0, 1: wait_work waits for all_reduce #2 on group 0, which waits for ranks 2, 3"
        in text
    )
    assert "rank 2: its program waits for something outside the runtime" in text
    assert "rank 3: has returned" in text


async def test_a_stuck_call_outside_a_run_is_reported_too():
    with pytest.raises(npu.StuckError, match="held by the fault hang:rank=0,op=1"):
        async with npu.Cluster(1, faults=["hang:rank=0,op=1"]) as job:
            await job.ranks[0].stream.launch(nothing)


async def test_a_heartbeat_cannot_keep_a_stuck_run_alive(cluster):
    async def program(rank):
        while True:
            await anyio.sleep(60)

    async with cluster(2) as job:
        with pytest.raises(npu.StuckError, match="time_limit of 86400"):
            await job.run(program)


async def test_cancelling_a_run_ends_its_ranks_and_leaves_no_task(cluster):
    before = asyncio.all_tasks()
    with anyio.move_on_after(5):
        async with cluster(2, faults=["hang:rank=1,collective=2"]) as job:
            await job.run(two_all_reduces)
    assert asyncio.all_tasks() == before
    assert [event.reason for event in job.log.find("rank.died")] == ["aborted"] * 2
    assert job.log[-1].event == "run.end"


async def test_nothing_runs_once_its_process_has_ended(single):
    ran = []
    async with single() as (rank, job):
        rank.stream.launch(ran.append, 1)
        rank.device.new_stream().launch(ran.append, 2)
    assert ran == []
    assert [event.state for event in job.log.find("kernel.ended")] == ["aborted"] * 2


async def test_each_part_is_a_task_of_its_own(cluster):
    async with cluster(2) as job:
        await job.run(one_all_reduce)
        running = {task.get_name().removeprefix("npu_async ") for task in asyncio.all_tasks()}
    parts = {"rank 1 device", "rank 1 stream 1", "rank 1 watchdog 0", "communicator group_name_0"}
    assert parts <= running


async def test_a_kill_cannot_be_caught_and_finally_cannot_reach_the_runtime(run):
    reached = []

    async def child():
        await anyio.sleep(1)
        reached.append("child")

    async def program(rank):
        orphan = asyncio.create_task(child())
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(child)
                for _ in range(3):
                    try:
                        await rank.stream.launch(nothing)
                        reached.append("launch")
                    except BaseException:
                        with anyio.CancelScope(shield=True):
                            await anyio.sleep(1)
                        reached.append("handler")
        finally:
            rank.device.zeros(1)
            reached.append(orphan)

    done = await run(program, 1, faults=["kill:rank=0,op=2"], may_fail=True)
    assert reached == ["launch"]
    assert isinstance(done.results[0], npu.RankDeadError)
    assert not done.log.find("call.allocate")


async def test_a_dead_rank_refuses_a_coordinator_and_can_be_respawned(single):
    async with single("kill:rank=0,at=1") as (rank, job):
        old = rank.device.zeros(1)
        await anyio.sleep(2)
        with pytest.raises(npu.RankDeadError, match="rank 0 is dead: killed by the fault"):
            await rank.stop_device()
        new = job.respawn(0)
        assert new.attempt == 1
        assert new.alive is True
        assert job.ranks[0] == new
        with pytest.raises(RuntimeError, match="before it was respawned"):
            new.stream.launch(torch.neg, old)


async def test_each_rank_and_its_tasks_have_their_own_rng(run):
    async def draw():
        await anyio.sleep(1)
        return torch.rand(1).item()

    async def program(rank):
        unseeded = torch.rand(1).item()
        torch.manual_seed(rank.index)
        return unseeded, [
            await draw(),
            await asyncio.create_task(draw()),
            (await rank.stream.launch(torch.rand, 1)).item(),
        ]

    outside = torch.get_rng_state()
    first, again, other = [(await run(program, seed=seed)).results for seed in (1, 1, 2)]
    assert torch.equal(outside, torch.get_rng_state())
    assert first == again
    assert len({first[0][0], first[1][0], other[0][0]}) == 3
    for index, (_, draws) in enumerate(first):
        generator = torch.Generator().manual_seed(index)
        assert draws == [torch.rand(1, generator=generator).item() for _ in range(3)]


@pytest.mark.parametrize(
    ("context", "is_on"),
    [
        (torch.no_grad, lambda: not torch.is_grad_enabled()),
        (torch.inference_mode, lambda: torch.ones(1).is_inference()),
        (
            lambda: torch.autocast("cpu"),
            lambda: torch.eye(2).mm(torch.eye(2)).dtype == torch.bfloat16,
        ),
    ],
)
async def test_modes_stay_with_their_rank_and_go_with_a_launch(run, context, is_on):
    async def program(rank):
        if rank.index == 1:
            await anyio.sleep(1)
            return {"on the host": is_on(), "in a launch": await rank.stream.launch(is_on)}
        with context():
            await anyio.sleep(2)
            seen, launch = is_on(), rank.stream.launch(is_on)
        return {"on the host": seen, "in a launch": await launch, "afterwards": is_on()}

    within, beside = (await run(program)).results
    assert within == {"on the host": True, "in a launch": True, "afterwards": False}
    assert beside == {"on the host": False, "in a launch": False}
    assert not is_on()


async def test_one_rank_in_autocast_leaves_no_stale_casts_for_another(run):
    async def program(rank):
        if rank.index == 0:
            with torch.autocast("cpu"):
                return await anyio.sleep(2)
        await anyio.sleep(1)
        weight, seen = torch.ones(1, 1, requires_grad=True), []
        for _ in range(2):
            with torch.autocast("cpu"):
                seen.append(weight.mm(weight).item())
            weight.data += 1
        return seen

    assert (await run(program)).results[1] == [1, 4]


async def test_tracked_training_equals_plain_torch(single):
    async with single() as (rank, _):
        model, optimizer = tracked_model(rank)
        plain = torch.nn.Linear(4, 4)
        plain.load_state_dict(model.state_dict())
        gradient = model.weight.grad
        for _ in range(3):
            launch_step(rank, model, optimizer)
        with pytest.raises(RuntimeError, match=r"launch\(optimizer.step\)"):
            optimizer.step()
        await rank.device.synchronize()
    plain_optimizer = torch.optim.Adam(plain.parameters())
    for _ in range(3):
        plain_optimizer.zero_grad()
        plain(torch.ones(4)).square().sum().backward()
        plain_optimizer.step()
    assert torch.equal(model.weight, plain.weight)
    assert model.weight.grad is gradient
    optimizer.step()  # it is the user's again


async def test_a_model_shared_between_ranks_is_refused(run):
    model = torch.nn.Linear(2, 2)

    async def program(rank):
        rank.track(model)

    results = (await run(program, may_fail=True)).results
    assert "each needs its own tensors and its own model" in str(results[1])


async def test_a_cluster_leaves_the_process_as_it_found_it(run):
    await run(one_all_reduce)
    assert gc.isenabled()
    assert asyncio.get_running_loop().get_task_factory() is None


async def test_two_clusters_at_once_do_not_disturb_each_other(run):
    alone = await run(two_all_reduces)
    together = await asyncio.gather(run(two_all_reduces), run(two_all_reduces, ranks=3))
    assert names(together[0].log) == names(alone.log)
    assert together[1].results == [[3, 6]] * 3


def test_on_a_stock_loop_it_runs_in_real_time(tmp_path):
    async def main():
        async with npu.Cluster(2, log=tmp_path / "real.jsonl") as job:
            return await job.run(two_all_reduces), job.now

    results, seconds = asyncio.run(main())
    assert results == [[2, 4]] * 2
    assert seconds >= 0.01
    with pytest.raises(npu.InputError, match="was in real time"):
        npu.replay(tmp_path / "real.jsonl")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 0}, "from 1 to 16384, not 0"),
        ({"ranks": 16_385}, "from 1 to 16384"),
        ({"seed": "1"}, "seed must be a whole number"),
        ({"chip": "H100"}, "unknown chip 'H100'"),
        ({"timeout": -1}, "timeout must be 0 to"),
        ({"faults": ["uce:rank=8,op=1"]}, "no rank 8 among ranks 0 to 7"),
        ({"env": {"HCCL_EXEC_TIMOUT": 5}}, "HCCL_EXEC_TIMOUT is not emulated"),
        ({"env": {"HCCL_CONNECT_TIMEOUT": 5}}, "from 120 to 7200, not '5'"),
        ({"env": {"TORCH_HCCL_ASYNC_ERROR_HANDLING": 4}}, "should be 0, 1, 2 or 3"),
        ({"env": {"HCCL_ALGO": "level1:tree"}}, "not 'level1:tree'"),
        ({"env": {"ASCEND_RT_VISIBLE_DEVICES": "1,0"}}, "ids must ascend, but 0 follows 1"),
    ],
)
def test_bad_arguments_are_refused_before_the_log_is_touched(tmp_path, options, message):
    path = tmp_path / "old.jsonl"
    path.write_text("precious")
    with pytest.raises(npu.InputError, match=message):
        npu.Cluster(log=path, **options)
    assert path.read_text() == "precious"


async def test_the_real_environment_counts_unless_overridden(monkeypatch, run):
    monkeypatch.setenv("HCCL_EXEC_TIMEOUT", "77")
    monkeypatch.setenv("HCCL_CONNECT_TIMEOUT", "130")
    done = await run(one_all_reduce, env={"HCCL_CONNECT_TIMEOUT": 300})
    assert done.log[0].settings.env == {"HCCL_CONNECT_TIMEOUT": "300", "HCCL_EXEC_TIMEOUT": "77"}
