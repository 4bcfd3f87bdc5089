"""Tensors that overrun their storages, and pages that were never repaired."""

import asyncio

import pytest
import torch
from support import error_of, nothing

import npu_async as npu

OPS = [torch.neg, torch.clone, lambda tensor: tensor.zero_(), npu.ops.npu_swiglu]


def left_with(rank, nbytes, count=4096):
    tensor = rank.device.zeros(count)
    tensor.untyped_storage().resize_(nbytes)
    return tensor


@pytest.mark.parametrize("op", OPS)
async def test_a_launch_refuses_a_freed_tensor(single, op):
    async with single() as (rank, _):
        assert "not allocated yet" in await error_of(rank.stream.launch(op, left_with(rank, 0)))
        assert "not allocated yet" in await error_of(rank.device.to_host(left_with(rank, 0)))


@pytest.mark.parametrize("op", OPS)
async def test_a_launch_on_a_shrunk_tensor_fails_the_device(single, op):
    async with single() as (rank, job):
        rank.stream.launch(op, left_with(rank, 16))
        assert "507035" in await error_of(rank.device.synchronize())
    [finding] = npu.explain(job.log).findings
    assert "used a bad address" in finding.summary
    assert "float32[4096] whose storage has been shrunk to 16 bytes" in finding.summary
    assert "test_bad_memory.py" in finding.sources[0]


async def test_a_copy_within_the_block_is_only_noted(single):
    async with single() as (rank, job):
        copy = await rank.stream.launch(torch.clone, left_with(rank, 8, count=4))
        assert copy.isnan().tolist() == [False, False, True, True]
    assert "stays within the allocator's block" in job.log.find("notice")[0].text


@pytest.mark.parametrize(("nbytes", "text"), [(0, "error code is 2 (EI0003"), (16, "507035")])
async def test_a_collective_on_such_a_tensor_fails_and_names_its_line(single, nbytes, text):
    async with single() as (rank, job):
        error = await error_of(rank.world.all_reduce(left_with(rank, nbytes)))
    assert text in error
    assert "uses a tensor of float32[4096] whose storage has been" in error
    assert "test_bad_memory.py" in (str(npu.explain(job.log)) if nbytes else error)


async def test_freeing_a_storage_under_a_work_is_not_emulated():
    async def program(rank):
        tensor = rank.device.zeros(4096)
        work = rank.world.all_reduce(tensor)
        tensor.untyped_storage().resize_(0)
        await work

    with pytest.raises(NotImplementedError, match="a work has yet to use"):
        async with npu.Cluster(2) as cluster:
            await cluster.run(program)


async def stop_and_restart(rank):
    await rank.stop_device()
    await rank.restart_device()


async def test_a_page_whose_error_no_call_saw_faults_again_until_it_is_repaired(single):
    async with single("uce:rank=0,op=1", unchecked=["damage"]) as (rank, job):
        damaged = rank.device.zeros(4)
        rank.stream.launch(nothing)
        await asyncio.sleep(1)
        await stop_and_restart(rank)
        await rank.stream.launch(torch.neg, rank.device.zeros(4))
        assert "UCE ERROR" in await error_of(rank.stream.launch(torch.neg, damaged))
        await stop_and_restart(rank)
        await rank.stream.launch(torch.neg, damaged)
    assert [event.repaired_ranges for event in job.log.find("device.restarted")] == [0, 1]
    assert "never repaired" in str(npu.explain(job.log))


@pytest.mark.parametrize(("target", "faults_again"), [("outside", True), ("temp", False)])
async def test_a_page_that_the_check_has_dropped_faults_again_unless_it_was_released(
    single, target, faults_again
):
    async with single(f"uce:rank=0,op=1,target={target}") as (rank, _):
        assert "UCE ERROR" in await error_of(rank.stream.launch(nothing))
        await rank.stop_device()
        await rank.check_uce_in_memory()
        await rank.restart_device()
        error = await error_of(rank.stream.launch(torch.neg, rank.device.zeros(4)))
        assert ("UCE ERROR" in (error or "")) == faults_again
