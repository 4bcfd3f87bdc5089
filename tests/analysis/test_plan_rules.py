"""When a plan ends a job, what it counts as spare, and its answer, without starting a process."""

import pytest
import torch
from msgspec.structs import replace

import npu_async as npu
from npu_async.analysis.plan.answer import NoAnswer, Planner
from npu_async.analysis.plan.wording import fields_of
from npu_async.device.allocator import Allocation, Allocator
from npu_async.device.allocator_config import read_config
from npu_async.device.occupancy import CONTEXT_BYTES, Occupancy
from npu_async.events.base import MemoryHolders, RunSettings, run_start
from npu_async.events.derived import RankDied
from npu_async.events.inputs import KeepWorkspace, ProcessStart, RunClose
from npu_async.events.memory import DeviceMemory, MemoryPeaks, Peak
from npu_async.runtime.holdings.origins import Origins
from npu_async.runtime.holdings.peaks import PeakWatch
from npu_async.runtime.holdings.sorting import ModuleNames
from npu_async.runtime.holdings.steps import (
    MOST_STEPS,
    MOST_STEPS_BEFORE_A_MODELS_PASS,
    StepCount,
)

MIB, GIB = 1 << 20, 1 << 30


def an_optimizer():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)])


@pytest.mark.parametrize(("priming", "has_modules"), [(2, False), (2, True), (100, True)])
def test_steps_before_the_first_pass_are_not_the_two_that_are_wanted(priming, has_modules):
    count, optimizer, enough = StepCount(), an_optimizer(), []
    for step in range(priming + 2):
        if step >= priming:
            count.note_pass()
        count.note_step(optimizer)
        enough.append(count.is_enough([optimizer], has_modules))
    assert enough == [False] * (priming + 1) + [True]
    assert count.most == 2


@pytest.mark.parametrize(
    ("has_modules", "most"), [(False, MOST_STEPS), (True, MOST_STEPS_BEFORE_A_MODELS_PASS)]
)
def test_a_program_that_never_makes_a_pass_is_ended_all_the_same(has_modules, most):
    count, optimizer = StepCount(), an_optimizer()
    for _ in range(most):
        assert not count.is_enough([optimizer], has_modules)
        count.note_step(optimizer)
    assert count.is_enough([optimizer], has_modules)
    assert (count.most, count.idle([optimizer])) == (most, 0)


def started(rank, attempt):
    return ProcessStart("node", {}, 1, rank=rank, attempt=attempt)


def stepped(rank, attempt, spare, **fields):
    """Return the report of a process whose peak is 50 GiB."""
    outside, limit = MemoryHolders(0, 0, 0, ()), 50 * GIB + spare
    memory = DeviceMemory(0, limit, limit, 50 * GIB, 50 * GIB, outside, ())
    peak = Peak(memory, 50 * GIB, spare, outside, limit, 2)
    return MemoryPeaks((peak,), 2, rank=rank, attempt=attempt, **fields)


def planner_after(*events):
    planner = Planner()
    for event in (run_start(0, RunSettings(0, "A2", 0, "paced", {})), *events):
        planner.feed(event)
    return planner


def answer_of(planner):
    planner.feed(RunClose())
    return planner.answer("ok", recovered=False)


def test_made_up_routing_widens_the_margin_and_is_named():
    report = stepped(0, 0, 6 * GIB)
    dense, routed = (
        fields_of(answer_of(planner_after(started(0, 0), replace(report, has_made_up_routing=on))))
        for on in (False, True)
    )
    assert (dense["fits"], dense["model_error"]) == ("yes", 0.10)
    assert (routed["fits"], routed["model_error"]) == ("marginal", 0.15)
    assert "--expert-skew" in " ".join(routed["notes"])
    assert "--expert-skew" not in " ".join(dense["notes"])


def test_an_optimizer_that_never_steps_allows_no_answer_but_no():
    roomy, full = (
        answer_of(planner_after(started(0, 0), replace(report, steps=0, idle_optimizers=1)))
        for report in (stepped(0, 0, 10 * GIB), stepped(0, 0, -GIB))
    )
    assert "no optimizer stepped on rank 0" in roomy.problem
    assert full.worst.fits == "no"


def test_an_answer_says_that_no_pass_was_seen():
    planner = planner_after(started(0, 0), stepped(0, 0, GIB, has_had_a_pass=False))
    assert "with no forward or backward pass" in " ".join(fields_of(answer_of(planner))["notes"])


@pytest.mark.parametrize("world_size", [0, 1])
def test_each_of_the_processes_that_count_as_one_rank_is_waited_for(world_size):
    small = stepped(0, 0, 10 * GIB, world_size=world_size)
    planner = planner_after(started(0, 0), started(0, 1), small)
    assert not planner.progress.has_run_enough
    planner.feed(stepped(0, 1, -GIB, world_size=world_size))
    assert planner.progress.has_run_enough
    assert answer_of(planner).worst.fits == "no"


def test_a_lost_worker_with_no_rank_leaves_no_answer():
    lost = RankDied("lost", RankDied.LOST, rank=0, attempt=1)
    planner = planner_after(started(0, 0), started(0, 1), stepped(0, 0, 10 * GIB), lost)
    assert planner.progress.has_run_enough
    assert isinstance(answer_of(planner), NoAnswer)


def test_the_parent_of_a_distributed_job_is_counted_and_not_waited_for():
    starts = started(0, 0), started(0, 1), started(1, 0)
    planner = planner_after(*starts, stepped(0, 1, 10 * GIB, world_size=2))
    assert not planner.progress.has_run_enough
    planner.feed(stepped(1, 0, 10 * GIB, world_size=2))
    assert planner.progress.has_run_enough
    assert fields_of(answer_of(planner))["notes"][-1].endswith("gave no peak: 1.")


def test_the_free_parts_of_pages_that_are_in_use_are_not_spare():
    config = read_config("expandable_segments:True", None)
    allocator = Allocator(0, 400 * MIB + CONTEXT_BYTES, Occupancy(), config)
    watch = PeakWatch(allocator, Origins())
    for block in range(1, 21):
        allocator.allocate(Allocation(block, (2 if block % 2 else 17) * MIB, 1), 0)
    for block in range(2, 21, 2):
        allocator.free(block)
    allocator.allocate(Allocation(21, 190 * MIB, 1), 0)
    allocator.empty_cache()
    assert watch.peak(ModuleNames(())).spare == allocator.limit - allocator.reserved <= 20 * MIB


@pytest.mark.parametrize("taker", ["communicator", "workspace"])
async def test_the_cache_is_not_spare_for_what_is_outside_the_allocator(taker):
    async def program(rank):
        process = rank.device._process
        allocator = process.device.allocator
        watch = PeakWatch(allocator, Origins())
        tensor = rank.device.empty(1)
        half = (allocator.balance - GIB) // 2
        for stream in range(2):  # Each stream caches a segment of its own.
            allocator.allocate(Allocation(1 << 40, half, 1), stream)
            allocator.free(1 << 40)
        before = watch.peak(ModuleNames(())).spare
        if taker == "workspace":
            process.call(KeepWorkspace(400 * MIB))
        else:
            await rank.world.all_reduce(tensor)
        return before, watch.peak(ModuleNames(())).spare, allocator.balance

    async with npu.Cluster(2) as opened:
        results = await opened.run(program)
    for before, after, free in results:
        assert before > 20 * GIB
        assert after == free < GIB
