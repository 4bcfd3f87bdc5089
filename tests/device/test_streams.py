import asyncio
import contextlib

import anyio
import pytest
import torch
from support import nothing

import npu_async as npu
from npu_async.api import rank_client


async def test_a_launch_is_queued_and_runs_in_order(single):
    async with single() as (rank, _):
        tensor = rank.device.tensor([1.0])
        rank.stream.launch(tensor.add_, 1)
        rank.stream.launch(torch.Tensor.mul_, tensor, 10)
        assert tensor.item() == 1
        assert rank.stream.query() is False
        assert (await rank.device.to_host(tensor)).item() == 20
        assert rank.stream.query()


@pytest.mark.parametrize("ops_before", [0, 1, 2])
@pytest.mark.parametrize(("waits", "expected"), [(False, 0), (True, 5)])
async def test_a_missing_wait_gives_stale_data_and_fails(single, ops_before, waits, expected):
    with contextlib.nullcontext() if waits else pytest.raises(npu.RunError, match="has a race"):
        async with single() as (rank, _):
            side, tensor = rank.device.new_stream(), rank.device.zeros(1)
            for _ in range(ops_before):
                rank.stream.launch(nothing)
                side.launch(nothing)
            rank.stream.launch(tensor.fill_, 5)
            if waits:
                side.wait_stream(rank.stream)
            seen = (await side.launch(torch.clone, tensor, duration=1)).item()
    assert seen == expected


async def test_a_collective_is_ordered_only_by_wait(run):
    async def program(rank, waits):
        tensor = rank.device.zeros(1)
        rank.stream.launch(tensor.fill_, 1, duration=1)
        work = rank.world.all_reduce(tensor)
        if waits:
            work.wait()
        assert not work.is_completed()
        return (await rank.stream.launch(torch.clone, tensor)).item()

    assert (await run(lambda rank: program(rank, True))).results == [2, 2]
    with pytest.raises(npu.RunError, match=r"call wait\(\) on the work") as raised:
        await run(lambda rank: program(rank, False))
    assert raised.value.results == [1, 1]
    warned = await run(lambda rank: program(rank, False), env={"NPU_ASYNC_RACES": "warn"})
    assert warned.results == [1, 1]


async def test_events_tell_the_time(single):
    async with single() as (rank, job):
        start = rank.stream.record_event()
        rank.stream.launch(nothing, duration=0.25)
        end = rank.stream.record_event()
        assert not end.query()
        assert await start.elapsed_time(end) == 250
        assert await end.recorded_time() == round(job.now * 1e6)


async def test_stream_pools_wrap_around(single):
    async with single() as (rank, _):
        streams = [rank.device.new_stream() for _ in range(33)]
        assert len(set(streams)) == 32
        assert streams[32] == streams[0]
        assert rank.device.new_stream(priority=-1) not in streams


async def test_the_current_stream_belongs_to_the_task(single):
    async def other():
        await anyio.sleep(1)
        seen.append(rank.stream)

    async with single() as (rank, _), anyio.create_task_group() as tasks:
        seen = []
        tasks.start_soon(other)
        with rank.device.new_stream() as side:
            await anyio.sleep(2)
            seen.append(rank.stream)
        assert [*seen, rank.stream] == [
            rank.device.default_stream,
            side,
            rank.device.default_stream,
        ]


async def test_a_result_is_on_the_device_and_can_be_passed_on_unawaited(single):
    async with single() as (rank, _):
        doubled = rank.stream.launch(torch.mul, rank.device.tensor([1.0, 2.0]), 2)
        total = await rank.stream.launch(torch.sum, doubled)
        await rank.world.all_reduce(total)
        assert total.item() == 6


async def test_a_launch_that_raises_withdraws_what_follows_and_raises_once(single):
    async with single() as (rank, job):
        tensor = rank.device.zeros(2)
        await rank.world.barrier()
        rank.stream.launch(torch.mm, tensor, tensor)
        rank.stream.launch(tensor.add_, 1)
        rank.world.all_reduce(tensor)
        with pytest.raises(RuntimeError, match="must be a matrix"):
            await rank.device.synchronize()
        assert (await rank.stream.launch(tensor.add_, 5)).tolist() == [5, 5]
        await anyio.sleep(5000)
        assert rank.alive
    assert [event.state for event in job.log.find("work.ended")] == ["completed", "withdrawn"]


async def test_an_error_in_a_launch_that_is_never_awaited_fails_the_rank(run):
    async def program(rank):
        rank.stream.launch(lambda: 1 / 0)

    assert isinstance((await run(program, 1, may_fail=True)).results[0], ZeroDivisionError)


async def test_host_tensors_are_refused_but_for_scalars_and_copies(single):
    async with single() as (rank, _):
        tensor, host = rank.device.zeros(2), torch.ones(2)
        with pytest.raises(RuntimeError, match=r"(?s)same device.*ERR01002 OPS invalid type"):
            rank.stream.launch(torch.add, tensor, host)
        rank.stream.launch(tensor.copy_, host)
        rank.stream.launch(tensor.add_, torch.tensor(2.0))
        await rank.stream.launch(host.copy_, tensor)
        assert host.tolist() == [3, 3]
        with pytest.raises(RuntimeError, match="must be NPU and dense"):
            rank.world.all_reduce(host)


async def test_a_launched_function_or_a_thread_cannot_call_the_runtime(single):
    async with single() as (rank, _):
        with pytest.raises(RuntimeError, match="cannot call the runtime"):
            await rank.stream.launch(rank.device.zeros, 1)
        with pytest.raises(RuntimeError, match="not from another thread"):
            await asyncio.to_thread(rank.stream.launch, int)
        with pytest.raises(TypeError, match="plain function"):
            rank.stream.launch(anyio.sleep, 1)


async def test_an_event_wait_times_out_on_the_device(single):
    async with single("hang:rank=0,op=1") as (rank, job):
        side = rank.device.new_stream()
        rank.stream.launch(nothing)
        side.wait_stream(rank.stream)
        with pytest.raises(RuntimeError, match="error code is 107020"):
            await side.synchronize()
        assert round(job.now) == 1866


async def test_an_unrelated_collective_does_not_make_a_kernel_run_early(single):
    async with single() as (rank, _):
        tensor = rank.device.zeros(1)
        await rank.world.barrier()
        rank.world.all_reduce(rank.device.zeros(1))
        rank.stream.launch(tensor.add_, 1, duration=10)
        await anyio.sleep(1)
        await rank.stop_device()
        assert tensor.item() == 0


@pytest.mark.parametrize("patience", [0.5, 1.000005])  # the second expires as the error arrives
async def test_a_cancelled_await_does_not_swallow_an_error(single, patience):
    async with single() as (rank, _):
        rank.stream.launch(lambda: 1 / 0, duration=1)
        asyncio.get_running_loop().call_later(patience, asyncio.current_task().cancel)
        with pytest.raises(asyncio.CancelledError):
            await rank.device.synchronize()
        await anyio.sleep(2)
        with pytest.raises(ZeroDivisionError):
            await rank.device.synchronize()


async def test_host_tensors_are_read_at_the_call(single):
    async with single() as (rank, _):
        staging, scalar, out = torch.zeros(1), torch.tensor(0.0), rank.device.zeros(3)
        for value in range(3):
            rank.stream.launch(out[value : value + 1].copy_, staging.fill_(value))
            rank.stream.launch(out[value].add_, other=scalar.fill_(10 * value))
        assert (await rank.device.to_host(out)).tolist() == [0, 11, 22]
        with pytest.raises(RuntimeError, match="same device"):
            rank.stream.launch(torch.add, out, other=torch.ones(3))


async def test_launches_in_a_list_are_resolved(single):
    async with single() as (rank, _):
        one = rank.stream.launch(torch.ones, 1)
        assert (await rank.stream.launch(torch.cat, [one, one])).tolist() == [1, 1]


async def test_the_gradient_of_an_input_can_be_sent_back(single):
    async with single() as (rank, _):
        activation = rank.device.tensor([1.0]).requires_grad_()
        loss = rank.stream.launch(lambda x: (x * 2).sum(), activation)
        await rank.stream.launch(torch.Tensor.backward, loss)
        await rank.world.all_reduce(activation.grad)
        assert activation.grad.item() == 2


@pytest.mark.parametrize("on_host", [True, False])
async def test_a_launch_sees_the_learning_rate_and_training_mode_of_its_call(single, on_host):
    def look():
        rates.append(optimizer.param_groups[0]["lr"])
        modes.append("train" if model[0].training else "eval")

    def advance():
        optimizer.param_groups[0]["lr"] *= 2
        model.train(not model.training)

    async with single() as (rank, _):
        model = torch.nn.Sequential(torch.nn.Linear(1, 1))
        optimizer, rates, modes = torch.optim.SGD(model.parameters(), lr=1), [], []
        rank.track(model, optimizer)
        for _ in range(3):
            rank.stream.launch(look)
            if on_host:
                advance()
            else:
                rank.stream.launch(advance)
        await rank.device.synchronize()
    assert rates == [1, 2, 4]
    assert modes == ["train", "eval", "train"]
    assert optimizer.param_groups[0]["lr"] == 8
    assert model.training is False


async def test_polling_raises_a_held_back_error_and_cannot_spin_for_ever(monkeypatch, single):
    monkeypatch.setattr(rank_client, "_MAX_POLLS", 100)
    async with single() as (rank, _):
        work = rank.world.all_reduce(rank.device.zeros(1, dtype=torch.float64))
        with pytest.raises(npu.StuckError, match="polled 100 times with no await"):
            any(iter(work.is_completed, None))
        await anyio.sleep(1)
        with pytest.raises(RuntimeError, match="at::kDouble"):
            work.is_completed()
