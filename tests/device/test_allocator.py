"""The allocator by itself: its options, its batches, and what it promises will fit."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_async.device.allocator import Allocation, Allocator
from npu_async.device.allocator_config import read_config
from npu_async.device.allowance import allowance_of
from npu_async.device.batches import BatchRun
from npu_async.device.block_sizes import ROUNDING
from npu_async.device.memory_snapshot import segments
from npu_async.device.occupancy import CONTEXT_BYTES, Occupancy
from npu_async.errors import Failure
from npu_async.events.inputs import BlockBatch, BlockRequest

MIB = 1 << 20
EXPANDABLE = "expandable_segments:True"
MODES = ["", EXPANDABLE, "max_split_size_mb:20", "roundup_power2_divisions:2"]
SIZES = st.integers(1, 3000) | st.integers(1, 2 * MIB) | st.integers(MIB, 40 * MIB)
QUICKLY = settings(derandomize=True, database=None, deadline=None, max_examples=25)


class Device:
    """Allocates blocks whose sizes are whole numbers of MiB."""

    def __init__(self, options, mebibytes=4096):
        capacity = mebibytes * MIB + CONTEXT_BYTES
        self.allocator = Allocator(0, capacity, Occupancy(), read_config(options, None))
        self.free = self.allocator.free
        self._last = 0

    def take_bytes(self, nbytes):
        self._last += 1
        self.allocator.allocate(Allocation(self._last, nbytes, 1), 0)
        return self._last

    def take(self, mebibytes):
        return self.take_bytes(int(mebibytes * MIB) - ROUNDING.padding)

    def address(self, block):
        return self.allocator.live[block].address

    @property
    def reserved(self):
        return self.allocator.reserved / MIB

    def stat(self, key):
        return self.allocator.stats.flat()[key]


def test_the_end_of_an_expandable_segment_is_used_last():
    device = Device(EXPANDABLE)
    first = device.take(12)
    address = device.address(first)
    device.take(4)
    device.free(first)
    assert device.address(device.take(3)) == address  # though the 4 MiB at the end fit better


def test_a_hole_is_mapped_again_before_the_segment_grows():
    device = Device(EXPANDABLE)
    _, middle, _ = device.take(30), device.take(60), device.take(30)
    address = device.address(middle)
    device.free(middle)
    device.allocator.empty_cache()
    assert device.reserved == 80  # only the two pages from 40 to 80 were wholly free
    described = segments(device.allocator)
    assert [segment["total_size"] for segment in described] == [40 * MIB, 40 * MIB]
    assert all(segment["is_expandable"] for segment in described)
    assert device.address(device.take(55)) == address
    assert device.reserved == 120


@pytest.mark.parametrize(("option", "gap"), [("", 16384), (",base_addr_aligned_kb:0", 512)])
def test_a_large_block_of_an_expandable_segment_is_aligned(option, gap):
    device = Device(EXPANDABLE + option)
    first, second = device.take_bytes(2 * MIB), device.take_bytes(2 * MIB)
    assert device.address(second) - device.address(first) == 2 * MIB + gap


@pytest.mark.parametrize(
    ("options", "sizes", "reserved"),
    [
        ("segment_size_mb:64", [2], 20),
        (f"{EXPANDABLE},segment_size_mb:64", [2], 64),
        (f"{EXPANDABLE},segment_size_mb:64,large_segment_size_mb:32", [2], 32),
        ("large_segment_size_mb:32", [2], 32),
        ("page_size:1g", [0.5], 2),
        ("page_size:1g", [100, 100], 1024),
        ("page_size:1g", [1100], 2048),
        (f"{EXPANDABLE},page_size:1g", [600, 600], 2048),
    ],
)
def test_the_options_for_the_size_of_segments(options, sizes, reserved):
    device = Device(options)
    for size in sizes:
        device.take(size)
    assert device.reserved == reserved


@pytest.mark.parametrize(("fraction", "reserved"), [(0.1, 350), (1, 550)])
def test_under_a_fraction_the_oldest_unused_segments_are_collected(fraction, reserved):
    device = Device(f"garbage_collection_threshold:0.5,per_process_memory_fraction:{fraction}")
    old, recent = device.take(200), device.take(100)
    device.free(old)
    device.free(recent)
    device.free(device.take(100))
    device.take(250)
    assert device.reserved == reserved
    assert device.stat("num_alloc_retries") == 0


def test_oversize_blocks_are_counted_and_released_ahead_of_the_cache():
    device = Device("max_split_size_mb:64", mebibytes=200)
    small, oversize = device.take(30), device.take(150)
    assert device.stat("max_split_size") == 64 * MIB
    assert device.stat("oversize_allocations.current") == 1
    device.free(small)
    device.free(oversize)
    device.take(40)
    assert device.reserved == 70
    assert device.stat("oversize_allocations.current") == 0
    assert device.stat("oversize_segments.freed") == 1
    assert device.stat("num_alloc_retries") == 0


def after_batch(options, batch, watcher=None):
    """Return the figures and the live blocks that a batch leaves."""
    allocator = Device(options, mebibytes=1 << 16).allocator
    if watcher:
        allocator.watchers.append(watcher)
    survivors = BatchRun(allocator, batch, pytest.fail).run()
    assert {allocation.id for allocation in survivors} == allocator.live.keys()
    places = {id_: (block.address, block.size) for id_, block in allocator.live.items()}
    return allocator.stats.flat(), places


@QUICKLY
@given(st.lists(st.tuples(SIZES, st.integers(1, 9)), min_size=1, max_size=5))
@pytest.mark.parametrize("options", MODES[:3])
def test_repeats_that_are_only_counted_give_what_each_step_would(options, steps):
    requests = tuple(BlockRequest(nbytes, 1, 0, 0) for nbytes, _ in steps)
    changes = [change for index, (_, age) in enumerate(steps) for change in (index, -age)]
    batch = BlockBatch(1, requests, tuple(changes), repeats=41)
    seen = []
    watched = after_batch(options, batch, lambda action, _: seen.append(action))
    assert seen.count("alloc") == 41 * len(steps)
    assert after_batch(options, batch) == watched


@QUICKLY
@given(st.lists(SIZES, max_size=40), st.lists(SIZES, min_size=1, max_size=5), st.integers(50, 900))
@pytest.mark.parametrize("options", MODES)
def test_what_is_allowed_without_asking_fits(options, earlier, later, mebibytes):
    device = Device(options, mebibytes)
    for nbytes in earlier:
        with contextlib.suppress(Failure):
            device.take_bytes(nbytes)
    for block in list(device.allocator.live)[::2]:
        device.free(block)
    allowance, retries = allowance_of(device.allocator, True), device.stat("num_alloc_retries")
    new_bytes = allowance.new_bytes
    cached = {}
    for room in allowance.cached:
        cached = {True: room.small, False: room.large}
    for nbytes in later * 20:
        size = ROUNDING.size_of(nbytes)
        is_small = size <= allowance.small_size
        if not cached or size > max(cached[is_small], new_bytes):
            break
        if size > cached[is_small]:
            new_bytes -= size
        cached[is_small] -= size if is_small else size + allowance.slack
        device.take_bytes(nbytes)
    assert device.stat("num_alloc_retries") == retries
