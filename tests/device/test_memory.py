import contextlib
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import nothing

from npu_async.device.allocator import Allocation, Allocator
from npu_async.device.allocator_config import read_config
from npu_async.device.memory_stats import format_size
from npu_async.device.occupancy import Occupancy
from npu_async.errors import Failure
from npu_async.events.inputs import BlockBatch, BlockRequest
from npu_async.settings.visible import visible_devices

MIB = 1 << 20


def raw(rank, nbytes):
    """Allocate that many bytes on the device."""
    return rank.device.empty(nbytes, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("nbytes", "allocated", "reserved"),
    [
        (0, 0, 0),
        (480, 512, 2 * MIB),
        (512, 1024, 2 * MIB),
        (MIB, 1_049_088, 20 * MIB),
        (10 * MIB, 10 * MIB + 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # what is left is too small to split off
    ],
)
async def test_block_and_segment_sizes(single, nbytes, allocated, reserved):
    async with single() as (rank, _):
        tensor = raw(rank, nbytes)
        assert rank.device.memory_allocated() == allocated
        assert rank.device.memory_reserved() == reserved
        del tensor
        assert rank.device.memory_allocated() == 0
        assert rank.device.memory_reserved() == reserved
        await rank.device.empty_cache()
        assert rank.device.memory_reserved() == 0


async def test_a_view_keeps_its_block_and_peaks_are_kept(single):
    async with single() as (rank, _):
        view = raw(rank, 480)[3:]
        raw(rank, 480)
        stats = rank.device.memory_stats()
        assert stats["allocation.small_pool.current"] == 1
        assert stats["allocation.all.peak"] == 2
        assert stats["requested_bytes.all.current"] == 480
        assert stats["inactive_split_bytes.all.current"] == 2 * MIB - 512
        assert list(stats) == sorted(stats)
        rank.device.reset_peak_memory_stats()
        assert rank.device.memory_stats()["allocation.all.peak"] == 1
        assert view[0] == 0xFF


async def test_the_cache_is_per_stream(single):
    async with single() as (rank, _):
        raw(rank, 100)
        raw(rank, 100)
        assert rank.device.memory_reserved() == 2 * MIB
        with rank.device.new_stream():
            raw(rank, 100)
        assert rank.device.memory_reserved() == 4 * MIB


async def test_record_stream_holds_a_block_until_the_stream_catches_up_or_a_restart(single):
    async with single() as (rank, _):
        side = rank.device.new_stream()
        side.launch(nothing, duration=10)
        rank.device.record_stream(raw(rank, 480), side)
        stats = rank.device.memory_stats()
        assert stats["allocated_bytes.all.current"] == 0
        assert stats["active_bytes.all.current"] == 512
        await rank.restart_device()
        assert not side.query()
        assert rank.device.memory_stats()["active_bytes.all.current"] == 0


async def test_out_of_memory_has_upstreams_text_and_leaves_the_device_usable(single):
    async with single() as (rank, _):
        kept = raw(rank, 480)
        with pytest.raises(torch.OutOfMemoryError) as info:
            raw(rank, 100 << 30)
        assert str(info.value).startswith(
            "NPU out of memory. Tried to allocate 100.00 GiB (NPU 0; 60.97 GiB total capacity; "
            "512 bytes already allocated; 512 bytes current active; 60.66 GiB free; "
            "2.00 MiB reserved in total by PyTorch).If reserved memory is >> allocated"
        )
        with pytest.raises(torch.OutOfMemoryError, match="more than 1EB"):
            raw(rank, 1 << 60)
        assert (await rank.stream.launch(kept.fill_, 3))[0] == 3


async def test_the_cache_and_garbage_are_released_before_giving_up(single):
    async with single() as (rank, _):
        rank.device.set_memory_fraction(30.5 * MIB / rank.device.total_memory)
        cycle = [raw(rank, 2 * MIB)]
        cycle.append(cycle)
        del cycle
        kept = raw(rank, 25 * MIB)
        assert rank.device.memory_stats()["num_alloc_retries"] == 1
        with pytest.raises(torch.OutOfMemoryError, match=r"free; 30\.50 MiB allowed; "):
            await rank.stream.launch(torch.clone, kept)


@pytest.mark.parametrize(
    ("nbytes", "text"), [(1024, "1024 bytes"), (MIB, "1024.00 KiB"), (1 << 30, "1024.00 MiB")]
)
def test_each_unit_includes_its_limit(nbytes, text):
    assert format_size(nbytes) == text


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.lists(st.tuples(st.booleans(), st.integers(1, 3000) | st.integers(1, 64 * MIB)), max_size=60)
)
@pytest.mark.parametrize(
    "options",
    ["", "expandable_segments:True", "max_split_size_mb:24", "roundup_power2_divisions:4"],
)
def test_blocks_never_overlap_and_all_memory_comes_back(options, steps):
    allocator = Allocator(0, 1 << 40, Occupancy(), read_config(options, None))
    for number, (frees, size) in enumerate(steps):
        if frees and allocator.live:
            allocator.free(list(allocator.live)[size % len(allocator.live)])
            if size % 3 == 0:
                allocator.empty_cache()
        else:
            allocator.allocate(Allocation(number, size, 1), stream=size % 2)
        spans = sorted((block.address, block.size) for block in allocator.blocks())
        assert all(a + size <= b for (a, size), (b, _) in itertools.pairwise(spans))
        assert allocator.stats.current("reserved_bytes") == sum(size for _, size in spans)
        live = sum(block.size for block in allocator.live.values())
        assert allocator.stats.current("allocated_bytes") == live
    for number in list(allocator.live):
        allocator.free(number)
    allocator.empty_cache()
    assert not any(value for key, value in allocator.stats.flat().items() if "current" in key)


@pytest.mark.parametrize(
    ("count", "masks"),
    [
        (8, [None]),
        (2, ["0,1", "2,5"]),
        (1, ["0,", "0, 1", "0,,1", "0-3", "0,-1,2", "0,32,1", "0,32,0", "1a,2", "0," + "9" * 5000]),
        (0, ["", "1,0", "0,0", "0,1,1", ",0", "8", "-1", "npu0", "NoDevFiles"]),
    ],
)
def test_visible_device_masks(count, masks):
    assert [len(visible_devices(mask, 8).physical_ids) for mask in masks] == [count] * len(masks)


async def test_a_mask_renumbers_devices_and_the_log_says_what_it_cut(cluster):
    async with cluster(3, env={"ASCEND_RT_VISIBLE_DEVICES": "4,6, 7"}) as job:
        assert [(r.device.index, r.device.physical_id) for r in job.ranks] == [
            (0, 4),
            (1, 6),
            (0, 4),
        ]
    assert "gives only 4,6: reading stops at ' '" in job.log.find("notice")[0].text


@pytest.mark.parametrize(
    ("chip", "name", "mebibytes", "last_index"),
    [("A2", "Ascend910B3", 62_432, 7), ("A3", "Ascend910_9382", 62_740, 15)],
)
async def test_chip_profiles(cluster, chip, name, mebibytes, last_index):
    async with cluster(16, chip=chip) as job:
        device = job.ranks[15].device
        assert device.name == name
        assert device.total_memory == mebibytes * MIB
        assert device.index == last_index


@pytest.mark.parametrize("expandable", [False, True])
async def test_expandable_segments_cure_fragmentation(single, expandable):
    options = f"expandable_segments:{expandable},per_process_memory_fraction:0.01"  # 624 MiB
    async with single(env={"PYTORCH_NPU_ALLOC_CONF": options}) as (rank, _):
        raw(rank, 400 * MIB)  # its segment stays cached
        kept = raw(rank, 20 * MIB)
        with contextlib.nullcontext() if expandable else pytest.raises(torch.OutOfMemoryError):
            raw(rank, 500 * MIB)
        assert rank.device.memory_allocated() >= kept.nbytes


def test_options_at_run_time_are_fewer_and_reset_the_limit_on_splits():
    config = read_config("max_split_size_mb:50,base_addr_aligned_kb:4", None)
    changed = config.changed_by("expandable_segments:True")
    assert changed == read_config("expandable_segments:True,base_addr_aligned_kb:4", None)
    assert config.changed_by("") == config
    with pytest.raises(Failure, match="unsupported setting: base_addr_aligned_kb"):
        config.changed_by("base_addr_aligned_kb:8")


async def test_a_collective_on_a_list_needs_room_for_its_flat_buffer(single):
    async with single() as (rank, _):
        tensor, gathered = raw(rank, 40 * MIB), [raw(rank, 40 * MIB)]
        before = rank.device.memory_allocated()
        await rank.world.all_gather(gathered, tensor)
        assert rank.device.memory_allocated() == before
        assert rank.device.memory_stats()["requested_bytes.all.peak"] == 120 * MIB
        await rank.device.empty_cache()
        rank.device.set_memory_fraction(100 * MIB / rank.device.total_memory)
        with pytest.raises(torch.OutOfMemoryError):
            await rank.world.all_gather(gathered, tensor)
        await rank.world.all_gather_into_tensor(gathered[0], tensor)


async def test_a_batched_allocation_that_fails_is_raised_by_the_next_call(single):
    async with single() as (rank, opened):
        too_large = BlockRequest(rank.device.total_memory, 1, 0, 0)
        rank.device._process.call(BlockBatch(1 << 40, (too_large,), (0,)))
        with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
            await rank.device.synchronize()
        await rank.device.synchronize()
    assert len(opened.log.find("host.raised")) == 1


@pytest.mark.parametrize(("mib", "expected"), [(5, 6), (9, 12), (33, 33), (65, 80), (129, 136)])
def test_a_size_between_two_entries_of_the_divisions_is_not_rounded_by_them(mib, expected):
    config = read_config("roundup_power2_divisions:[8:2,64:4,>:16]", None)
    assert config.block_size(mib * MIB) // MIB == expected
