"""In the async API a missing wait on the device fails the run, even if the timing hides it."""

import asyncio
from pathlib import Path

import pytest
import torch

import npu_async as npu


def lines_marked(name):
    """Return the places of this file's lines that end with this name as a comment."""
    lines = enumerate(Path(__file__).read_text().splitlines(), 1)
    return [f"test_hidden_races.py:{n}" for n, line in lines if line.endswith(f"  # {name}")]


async def finished_stream(rank, fixed):
    tensor, side = rank.device.zeros(4), rank.device.new_stream()
    side.launch(tensor.add_, 1)  # finished_stream
    await asyncio.sleep(1)
    if fixed:
        rank.stream.wait_stream(side)
    await rank.device.to_host(tensor)  # finished_stream


async def stream_made_later(rank, fixed):
    tensor = rank.device.zeros(4)
    rank.stream.launch(tensor.add_, 1)  # stream_made_later
    side = rank.device.new_stream()
    side.launch(lambda: None, duration=1)
    if fixed:
        side.wait_stream(rank.stream)
    await side.launch(tensor.sum)  # stream_made_later


async def stream_made_after_it_ran(rank, fixed):
    tensor = rank.device.zeros(4)
    rank.stream.launch(lambda: tensor.add_(1))  # stream_made_after_it_ran
    await asyncio.sleep(1)
    side = rank.device.new_stream()
    if fixed:
        side.wait_stream(rank.stream)
    await side.launch(tensor.sum)  # stream_made_after_it_ran


async def finished_collective(rank, fixed):
    tensor = rank.device.zeros(4)
    work = rank.world.all_reduce(tensor)  # finished_collective
    rank.stream.launch(lambda: None, duration=5)
    if fixed:
        work.wait()
    await rank.stream.launch(lambda: tensor.sum())  # finished_collective


async def polled_collective(rank, fixed):
    tensor = rank.device.zeros(4)
    work = rank.world.all_reduce(tensor)  # polled_collective
    await asyncio.sleep(5)
    if fixed:
        assert work.is_completed()
    await rank.stream.launch(tensor.neg_)  # polled_collective


async def freed_while_queued(rank, fixed):
    tensor, side = rank.device.zeros(4), rank.device.new_stream()
    side.launch(tensor.sum, duration=1)  # freed_while_queued
    if fixed:
        rank.device.record_stream(tensor, side)
    del tensor
    rank.device.zeros(4)  # freed_while_queued


async def freed_after_its_use(rank, fixed):
    tensor, side = rank.device.zeros(4), rank.device.new_stream()
    side.launch(torch.sum, tensor)  # freed_after_its_use
    await asyncio.sleep(1)
    if fixed:
        rank.stream.wait_stream(side)
    del tensor
    await rank.stream.launch(torch.ones, 4)  # freed_after_its_use


PROGRAMS = [
    finished_stream,
    stream_made_later,
    stream_made_after_it_ran,
    finished_collective,
    polled_collective,
    freed_while_queued,
    freed_after_its_use,
]


@pytest.mark.parametrize("program", PROGRAMS)
async def test_a_race_that_left_the_data_right_fails_with_both_lines(cluster, program):
    async with cluster(2) as opened:
        with pytest.raises(npu.RunError, match="with no wait in between"):
            await opened.run(program, False)
    [finding] = npu.explain(opened.log).findings
    assert finding.verdict == "race"
    lines = [source.rpartition("/")[2] for source in finding.sources]
    assert lines == lines_marked(program.__name__)


@pytest.mark.parametrize("program", PROGRAMS)
async def test_its_twin_passes(run, program):
    done = await run(lambda rank: program(rank, True))
    assert npu.explain(done.log).verdict == "ok"


async def test_a_tensor_that_is_still_held_or_was_allocated_earlier_takes_no_block(run):
    async def program(rank):
        tensor, side = rank.device.zeros(4), rank.device.new_stream()
        earlier = rank.stream.launch(torch.ones, 4, duration=1)
        view = tensor[1:]
        side.launch(tensor.sum, duration=2)
        del tensor
        rank.device.zeros(4)
        del view
        await earlier

    done = await run(program, 1)
    assert npu.explain(done.log).verdict == "ok"


@pytest.mark.parametrize(("waits", "expected"), [(False, 0), (True, 1)])
async def test_a_download_that_is_read_at_once_is_stale(single, waits, expected):
    async with single() as (rank, _):
        host = torch.zeros(1)
        copy = rank.stream.launch(host.copy_, rank.device.tensor([1.0]), non_blocking=True)
        if waits:
            await copy
        assert host.item() == expected


@pytest.mark.parametrize(("waits", "expected"), [(False, 2), (True, 1)])
async def test_an_upload_takes_what_numpy_wrote_meanwhile(single, waits, expected):
    async with single() as (rank, _):
        host, tensor = torch.ones(1), rank.device.zeros(1)
        copy = rank.stream.launch(tensor.copy_, host, non_blocking=True)
        if waits:
            await copy
        host.numpy()[0] = 2
        assert (await rank.device.to_host(tensor)).item() == expected
