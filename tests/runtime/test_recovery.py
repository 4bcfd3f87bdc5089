import asyncio
import re

import anyio
import pytest
import torch
from support import (
    error_of,
    launch_step,
    mode,
    names,
    nothing,
    one_all_reduce,
    recover,
    tracked_model,
    two_all_reduces,
)

import npu_async as npu

UNSAFE = r"(?s)There is unsafe data in the input tensor\..*ERR00003 PTA invalid value"


async def hit(rank, tag="UCE ERROR"):
    """Launch an op, and check that it raises the device's error."""
    with pytest.raises(RuntimeError, match=tag):
        await rank.stream.launch(nothing)


@pytest.mark.parametrize(
    ("kind", "tag", "code", "status"),
    [
        ("uce", "UCE ERROR", 507053, "UCE_EXIT"),
        ("ecc", "HBM MULTI BIT ECC ERROR", 507054, "HBM_ECC_EXIT"),
        ("suspect-mem", "SUSPECT MEM ERROR", 507055, "SUSPECT_MEM_EXIT"),
        ("suspect-remote", "SUSPECT REMOTE ERROR", 507057, "SUSPECT_REMOTE_EXIT"),
        ("retry-failed", "HCCL OP RETRY FAILED", 507904, "HCCL_OP_RETRY_EXIT"),
    ],
)
async def test_one_fault_has_a_direct_form_then_a_queue_form(single, kind, tag, code, status):
    async with single(f"{kind}:rank=0,op=1") as (rank, _):
        rank.stream.launch(nothing)
        with pytest.raises(RuntimeError) as direct:
            await rank.device.synchronize()
        assert type(direct.value) is RuntimeError
        assert re.search(
            rf"NPU function error: {tag}.*, error code is {code}\n\[ERROR\] [\d-]{{13}}:\d\d:\d\d "
            r"\(PID:\d+, Device:0, RankID:0\) ERR00100 PTA call acl api failed",
            str(direct.value),
        )
        rank.stream.launch(nothing)  # returns; its launch then fails
        await anyio.sleep(0.001)
        assert rank.device.queue_status == status
        for _ in range(2):
            with pytest.raises(RuntimeError, match=f"^{tag}, ") as queued:
                rank.stream.launch(nothing)
        assert str(code) not in str(queued.value)
        assert await rank.stop_device() == 0
        await hit(rank, "^FORCE STOP, \n")
        await rank.restart_device()
        assert await rank.stream.launch(int) == 0


async def test_compact_output_has_no_suffix(single):
    async with single(env={"TORCH_NPU_COMPACT_ERROR_OUTPUT": 1}) as (rank, _):
        await rank.stop_device()
        assert await error_of(rank.device.synchronize()) == "FORCE STOP, "


async def test_an_untagged_error_is_raised_once_and_then_ops_vanish(single):
    async with single("aicore:rank=0,op=1") as (rank, _):
        await hit(rank, r"(?s)error code is 507015.*\[Error\]: The aicore execution is abnormal\.")
        rank.stream.launch(int)
        await anyio.sleep(0.001)
        await hit(rank, "^The Inner error is reported as above.*operator name is int")
        ran = []
        rank.stream.launch(ran.append, 1)
        await anyio.sleep(1)
        assert rank.device.queue_status == "CAN_EXIT"
        assert ran == []


async def test_the_ecc_time_is_on_the_clock_of_recorded_time(single):
    async with single("ecc:rank=0,op=2") as (rank, _):
        rank.stream.launch(nothing, duration=1.5)
        before = await rank.stream.record_event().recorded_time()
        await anyio.sleep(1)
        text = await error_of(rank.stream.launch(nothing))
        assert int(re.search(r"time us=(\d+)\.", text)[1]) == before + 1_000_005
        assert "time is , error code" in text


async def test_a_stop_drops_queued_work_and_releases_a_blocked_call(single):
    async with single() as (rank, job):
        tensor = rank.device.zeros(1)
        for _ in range(3):
            rank.stream.launch(tensor.add_, 1, duration=1)
        blocked = asyncio.create_task(error_of(rank.device.synchronize()))
        await anyio.sleep(1.5)
        await rank.stop_device()
        assert "FORCE STOP, error code is 107022" in await blocked
        await rank.restart_device()
        assert (await rank.device.to_host(tensor)).item() == 1
    assert [e.state for e in job.log.find("kernel.ended")] == ["completed", "aborted", "aborted"]


async def test_what_still_works_on_a_stopped_device(single):
    async with single() as (rank, _):
        await rank.stop_device()
        tensor = rank.device.empty(1)
        event = rank.stream.record_event()
        await event.synchronize()
        assert event.query()
        assert rank.device.memory_allocated() == 512
        urgent = rank.device.new_stream(sync_launch=True)
        urgent.launch(tensor.fill_, 4)
        await urgent.synchronize()
        assert tensor.item() == 4
        assert (await urgent.launch(torch.neg, tensor)).item() == -4
        for call in (rank.stream.query, lambda: rank.device.tensor([1])):
            with pytest.raises(RuntimeError, match="FORCE STOP"):
                call()
        assert "FORCE STOP" in await error_of(event.recorded_time())


@pytest.mark.parametrize(
    ("fault", "result", "again", "addresses", "flag", "marked"),
    [
        ("uce:target=param", 3, 3, 1, True, 1),
        ("uce:target=temp", 2, 0, 0, True, 0),
        ("uce:target=outside", 1, 0, 0, False, 0),
        ("ecc:target=param", 3, 3, 0, False, 0),
        ("suspect-mem:", 0, 0, 0, False, 0),
    ],
)
async def test_check_uce_in_memory(single, fault, result, again, addresses, flag, marked):
    async with single(f"{fault},rank=0,op=1", unchecked=["damage"]) as (rank, job):
        model, _ = tracked_model(rank)
        await hit(rank, "ERROR")
        assert len(rank.uce_addresses()) == fault.startswith("uce")
        await rank.stop_device()
        assert [await rank.check_uce_in_memory() for _ in range(2)] == [result, again]
        assert len(rank.uce_addresses()) == addresses
        assert rank.device.unsafe_check == flag
        assert sum(not rank.device.is_safe(p) for p in model.parameters()) == marked
        await rank.restart_device()
        assert rank.uce_addresses() == []
        assert await rank.check_uce_in_memory() == 0
        assert rank.device.unsafe_check == flag
    assert job.log.find("device.restarted")[0].repaired_ranges == addresses


@pytest.mark.parametrize(("has_neighbour", "result"), [(False, 2), (True, 3)])
async def test_a_freed_block_counts_as_persistent_while_its_segment_is_in_use(
    single, has_neighbour, result
):
    async with single("uce:rank=0,op=1") as (rank, job):
        kept = [rank.device.zeros(4)]
        await hit(rank)
        [fault] = job.log.find("fault.injected")
        assert rank.uce_addresses() == [{"ptr": fault.address, "size": 16}]
        if has_neighbour:
            kept.append(rank.device.empty(4))
        del kept[0]  # frees the damaged block
        await rank.stop_device()
        assert await rank.check_uce_in_memory() == result


class TestUnsafeTensors:
    async def test_the_mark_is_the_blocks_and_the_flag_is_separate(self, single):
        async with single() as (rank, _):
            device, tensor = rank.device, rank.device.zeros(4)
            device.mark_all_unsafe()
            assert not device.is_safe(tensor[1:])
            assert not device.is_safe(tensor.untyped_storage())
            assert device.is_safe(torch.ones(1))
            assert device.is_safe(device.zeros(1))
            await rank.stream.launch(tensor.copy_, torch.ones(4))
            assert not device.is_safe(tensor)  # with the flag off a copy clears nothing
            device.mark_safe(tensor[2:])
            assert device.is_safe(tensor)
            with pytest.raises(RuntimeError, match=r"(?s)could not be <class 'int'>.*ERR00002"):
                device.is_safe(3)

    async def test_ops_raise_at_dispatch_but_copies_clear_and_collectives_ignore(self, single):
        async with single() as (rank, _):
            device, launch, tensor = rank.device, rank.stream.launch, rank.device.zeros(4)
            await rank.restart_device(rebuild_all_resources=True)
            good = device.zeros(4)
            for refused in (
                lambda: launch(tensor.zero_),
                lambda: launch(torch.cat, [good, tensor]),
                lambda: launch(torch.neg, good, out=tensor),
                lambda: launch(good.copy_, tensor),
                lambda: device.record_stream(tensor, rank.stream),
            ):
                with pytest.raises(RuntimeError, match=UNSAFE):
                    refused()
            assert "unsafe data" in await error_of(device.to_host(tensor))
            await rank.world.broadcast(tensor, 0)
            assert not device.is_safe(tensor)
            launch(tensor[:1].copy_, good[:1])
            assert device.is_safe(tensor)

    async def test_python_code_is_checked_op_by_op(self, single):
        async with single() as (rank, _):
            model, optimizer = tracked_model(rank)
            saved = {key: value.clone() for key, value in model.state_dict().items()}
            await rank.restart_device(rebuild_all_resources=True)
            with pytest.raises(RuntimeError, match=UNSAFE):
                await launch_step(rank, model, optimizer)
            rank.stream.launch(model.load_state_dict, saved)
            rank.stream.launch(torch.Tensor.detach, model.weight)
            await launch_step(rank, model, optimizer)
            assert not torch.equal(model.weight, saved["weight"])

    @pytest.mark.parametrize(
        ("arguments", "marks", "rebuilds"),
        [((), False, 0), ((True,), True, 1), ((True, True), False, 1), ((False, True), False, 0)],
    )
    async def test_restart_arguments(self, single, arguments, marks, rebuilds):
        async with single() as (rank, job):
            tensor, side = rank.device.zeros(1), rank.device.new_stream()
            await rank.stop_device()
            await rank.restart_device(*arguments)
            assert (not rank.device.is_safe(tensor)) == marks
            assert rank.device.unsafe_check == marks
            assert await side.launch(int) == 0
        assert [event.streams for event in job.log.find("streams.rebuilt")] == [2] * rebuilds

    async def test_a_rebuilt_stream_no_longer_waits_for_its_old_work(self, single):
        async with single() as (rank, _):
            order = []
            rank.stream.launch(nothing, duration=5)
            rank.stream.launch(order.append, "old")
            await rank.restart_device(True, True)
            await rank.stream.launch(order.append, "new")
            await rank.device.synchronize()
            assert order == ["new", "old"]


class TestStepsOmittedOrOutOfOrder:
    async def test_restart_without_stop_on_a_healthy_device(self, cluster):
        async with cluster(2) as job:
            await job.run(one_all_reduce)
            first, second = job.ranks
            work = first.world.barrier()
            await first.restart_device()
            await second.world.barrier()
            await work
        assert len(job.log.find("workmeta.cleared")[0].pending) == 1

    async def test_restart_without_stop_after_a_fault(self, single):
        async with single("uce:rank=0,op=1") as (rank, _):
            await hit(rank)
            await rank.restart_device()
            assert rank.device.queue_status == "INIT"
            await hit(rank)

    async def test_stop_without_restart(self, run):
        async def program(rank):
            await rank.stop_device()
            assert rank.force_stopped
            raise KeyError("anything")

        [error] = (await run(program, 1, may_fail=True)).results
        assert str(error).startswith("FORCE STOP.\n[ERROR]")
        assert isinstance(error.__cause__, KeyError)

    async def test_stop_twice_and_restart_twice(self, single):
        async with single() as (rank, _):
            tensor = rank.device.zeros(1)
            assert await rank.stop_device() == 0
            assert await rank.stop_device() == 0
            await rank.restart_device(True)
            rank.device.mark_safe(tensor)
            await rank.restart_device(True)
            assert rank.device.is_safe(tensor) is False
            assert rank.force_stopped is False

    async def test_restart_before_the_program_has_seen_force_stop(self, single):
        async with single() as (rank, _):
            tensor = rank.device.zeros(1)
            rank.stream.launch(tensor.add_, 1, duration=1)
            await recover([rank])
            assert (await rank.device.to_host(tensor)).item() == 0

    @pytest.mark.parametrize("peer_is_waiting", [True, False])
    async def test_stop_on_some_ranks_only(self, cluster, peer_is_waiting):
        async with cluster(2, env=mode(0)) as job:
            await job.run(one_all_reduce)
            first, second = job.ranks
            work = second.world.barrier() if peer_is_waiting else None
            await recover([first])
            first.world.barrier()
            assert "EI0002" in await error_of(work or second.world.barrier())
            assert round(job.now) == 1836

    async def test_stop_with_the_task_queue_off(self, single):
        async with single(env={"TASK_QUEUE_ENABLE": 0}) as (rank, _):
            await rank.stop_device()
            await hit(rank, r"^FORCE STOP\.\n")
            with pytest.raises(RuntimeError, match="FORCE STOP"):
                rank.device.zeros(1)
            assert await rank.device.new_stream().launch(int) == 0
            await rank.device.synchronize()

    async def test_restart_after_error_exit_waits_for_ever(self, cluster):
        async def program(rank):
            await hit(rank, "507015")
            await hit(rank, "The Inner error")
            await recover([rank])
            await rank.stream.launch(nothing)

        async with cluster(1, faults=["aicore:rank=0,op=1"]) as job:
            with pytest.raises(npu.StuckError, match="launch waits for the launch thread"):
                await job.run(program)

    async def test_check_before_the_stop(self, single):
        async with single("uce:rank=0,op=1,target=temp") as (rank, _):
            await hit(rank)
            assert "UCE ERROR" in await error_of(rank.check_uce_in_memory())

    async def test_check_before_torch_npu_saw_the_fault(self, single):
        async with single("uce:rank=0,at=1") as (rank, _):
            await anyio.sleep(2)
            await rank.stop_device()
            assert await rank.check_uce_in_memory() == 0

    async def test_check_skipped(self, single):
        async with single("uce:rank=0,op=1", unchecked=["damage"]) as (rank, _):
            tensor = rank.device.zeros(8, dtype=torch.uint8)
            await hit(rank)
            await recover([rank])
            assert (await rank.stream.launch(torch.clone, tensor)).all()

    async def test_empty_cache_or_destroy_between_stop_and_restart(self, single):
        async with single() as (rank, _):
            unused = rank.new_group([0])
            await rank.world.barrier()
            await rank.stop_device()
            assert "FORCE STOP" in await error_of(rank.device.empty_cache())
            assert "FORCE STOP" in await error_of(rank.world.destroy())
            await unused.destroy()

    @pytest.mark.parametrize("clears", [False, True])
    async def test_run_status_without_clearing_the_work_list(self, single, clears):
        async with single(timeout=10) as (rank, job):
            await rank.world.barrier()
            rank.world.set_watchdog_status("STOP")
            await anyio.sleep(20)
            if clears:
                rank.world.clear_workmeta_list()
            rank.world.set_watchdog_status(1)
            await anyio.sleep(2)
            assert rank.alive == clears
        assert len(job.log.find("watchdog.timeout")) == (not clears)

    async def test_no_run_status_leaves_collectives_unwatched(self, cluster):
        async def program(rank):
            rank.world.set_watchdog_status("STOP")
            return await error_of(two_all_reduces(rank))

        async with cluster(2, timeout=10, faults=["hang:rank=1,collective=2"]) as job:
            job.inject("kill:rank=1,at=2000")
            assert "EI0002" in (await job.run(program, return_exceptions=True))[0]
        assert not job.log.find("watchdog.timeout")

    async def test_no_reinit_leaves_the_communicator_suspended(self, single):
        async with single() as (rank, _):
            await rank.world.barrier()
            await rank.stop_device()
            await rank.restart_device()
            text = await error_of(rank.world.barrier())
            assert text.startswith("The Inner error")
            assert "error code is 22 " in text

    async def test_wait_on_a_handle_from_before_the_stop(self, cluster):
        async with cluster(2) as job:
            await job.run(one_all_reduce)
            rank = job.ranks[0]
            tensor = rank.device.tensor([1.0])
            work = rank.world.all_reduce(tensor)
            await anyio.sleep(0.1)
            await rank.stop_device()
            with pytest.raises(RuntimeError, match="FORCE STOP"):
                work.wait()
            await rank.restart_device()
            await work
            assert tensor.item() == 1
            assert work.is_completed() is False

    async def test_rebuilding_without_a_barrier_loses_the_fresh_key(self, run):
        async def program(rank):
            await one_all_reduce(rank)
            await anyio.sleep(rank.index)
            await rank.reinit_process_group()
            return await error_of(one_all_reduce(rank))

        root, late = (await run(program)).results
        assert "EI0006" in root
        assert "retrieving hcclUniqueId from [0]" in late


@pytest.mark.parametrize("rebuild_link", [False, True])
async def test_both_forms_of_reinit_match_afresh_although_sequence_numbers_differ(
    cluster, rebuild_link
):
    async with cluster(2) as job:
        await job.run(one_all_reduce)
        for _ in range(3):
            job.ranks[0].world.barrier()
        await anyio.sleep(0.1)
        await recover(job.ranks, rebuild_link)
        assert await job.run(one_all_reduce) == [[2, 4]] * 2
    assert sorted(event.work_seq for event in job.log.find("work.started")[-2:]) == [2, 5]
    between = ["comm.destroyed", "comm.created"] if rebuild_link else ["comm.resumed"]
    lifecycle = job.log.find("comm.created", "comm.destroyed", "comm.resumed", rank=0)
    assert names(lifecycle) == ["comm.created", *between, "comm.destroyed"]


async def test_a_resume_covers_every_group_and_a_rebuild_only_one(single):
    async with single() as (rank, _):
        group = rank.new_group([0])
        await group.barrier()
        await rank.stop_device()
        assert await rank.reinit_process_group(rank.world, rebuild_link=False) is None
        await rank.restart_device()
        await group.barrier()
        await rank.stop_device()
        assert await rank.reinit_process_group() is rank.world
        await rank.restart_device()
        assert "suspended" in await error_of(group.barrier())


async def test_launch_blocking_makes_an_op_raise_its_own_fault(single):
    async with single("uce:rank=0,op=1", env={"ASCEND_LAUNCH_BLOCKING": 1}) as (rank, job):
        rank.stream.launch(nothing)
        rank.stream.launch(nothing)
        assert "UCE ERROR" in await error_of(rank.device.synchronize())
    assert job.log.find("host.raised")[0].call == "launch"
    assert [event.state for event in job.log.find("kernel.ended")] == ["failed", "withdrawn"]


@pytest.mark.parametrize("call", ["reinit_process_group", "stop_device"])
async def test_a_recovery_call_does_not_overtake_its_own_tasks_barrier(run, call):
    async def program(rank):
        await anyio.sleep(rank.index)
        rank.world.barrier().wait()
        await getattr(rank, call)()
        await rank.restart_device()

    done = await run(program)
    assert [event.state for event in done.log.find("work.ended")] == ["completed"] * 2


async def test_a_sync_launch_stream_can_save_from_a_stopped_device_after_a_recovery(single):
    async with single() as (rank, _):
        tensor = rank.device.zeros(1)
        await rank.restart_device(True)
        await rank.stream.launch(nothing)
        await rank.stop_device()
        with rank.device.new_stream(sync_launch=True):
            rank.device.mark_safe(tensor)
            assert await rank.device.to_host(tensor) == await rank.device.to_host(
                rank.device.zeros(1)
            )


async def test_rebuilding_a_group_that_is_destroyed_first_does_nothing(single):
    async with single() as (rank, job):
        group = rank.new_group([0])
        await asyncio.gather(
            rank.restart_device(), group.destroy(), rank.reinit_process_group(group)
        )
        await rank.world.barrier()
    assert [event.group for event in job.log.find("comm.created")] == ["0"]
