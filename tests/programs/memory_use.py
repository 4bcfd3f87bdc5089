"""Checks what a script's tensors and collectives take from the allocator."""

import random

import torch
import torch.distributed as dist
from rank_kit import RANK, join, main, raises, say

from npu_async.device.allocator import Allocation, Allocator
from npu_async.device.allocator_config import read_config
from npu_async.device.occupancy import Occupancy
from npu_async.errors import Failure

MIB = 1 << 20


def raw(nbytes, dtype=torch.uint8):
    return torch.empty(nbytes, dtype=dtype, device="npu")


def stat(name):
    return torch.npu.memory_stats()[name]


def follow_a_twin(options, fraction):
    """Make the same requests of the device and, one by one, of an allocator with no script."""
    torch.npu.memory._set_allocator_settings(options)
    torch.npu.set_per_process_memory_fraction(fraction)
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats()
    torch.npu.reset_accumulated_memory_stats()
    twin = Allocator(0, torch.npu.mem_get_info()[1], Occupancy(), read_config(options, None))
    twin.set_fraction(fraction)
    draw, live = random.Random(0), {}
    sizes = [draw.randrange(1, draw.choice([4096, MIB, 40 * MIB])) for _ in range(1500)]
    for number, nbytes in enumerate(sizes + [3000, 5 * MIB, 700] * 400):
        is_a_loop = number >= len(sizes)
        while live and (len(live) > 3 if is_a_loop else draw.random() < 0.45):
            freed = min(live) if is_a_loop else draw.choice(list(live))
            del live[freed]
            twin.free(freed)
        try:
            twin.allocate(Allocation(number, nbytes, 1), 0)
        except Failure:
            with raises("NPU out of memory"):
                raw(nbytes)
        else:
            live[number] = raw(nbytes)
    stats = torch.npu.memory_stats()
    assert {key: value for key, value in twin.stats.flat().items() if stats[key] != value} == {}
    return stats["num_ooms"]


def short_lived():
    for is_expandable in (False, True):
        options = f"expandable_segments:{is_expandable}"
        assert follow_a_twin(options, 1.0) == 0
        assert follow_a_twin(options, 0.008) > 0


def a_full_device():
    kept = raw(torch.npu.mem_get_info()[0] - 64 * MIB)
    tensor = raw(16, torch.float32)
    for _ in range(20_000):
        tensor = tensor + tensor
        raw(20 * MIB)
    say(stat("allocation.all.allocated"))
    del kept


def taken_by(call):
    """Return the MiB that a collective holds until it is waited for, and its peak."""
    torch.npu.synchronize()
    before = torch.npu.memory_allocated()
    torch.npu.reset_peak_memory_stats()
    work = call()
    held = torch.npu.memory_allocated() - before
    work.wait()
    assert torch.npu.memory_allocated() == before
    return round(held / MIB), round((torch.npu.max_memory_allocated() - before) / MIB)


def copies():
    one, two, other = raw(2 * MIB), [raw(2 * MIB), raw(2 * MIB)], [raw(2 * MIB), raw(2 * MIB)]
    whole, on_root = raw(4 * MIB), None if RANK else two
    assert taken_by(lambda: dist.all_gather(two, one, async_op=True)) == (4, 4)
    assert taken_by(lambda: dist.all_gather_into_tensor(whole, one, async_op=True)) == (0, 0)
    assert taken_by(lambda: dist.all_to_all(two, other, async_op=True)) == (8, 8)
    assert taken_by(lambda: dist.all_reduce(one, async_op=True)) == (0, 8)
    scattered = taken_by(lambda: dist.scatter(one, on_root, 0, async_op=True))
    assert scattered == ((8, 8) if RANK else (4, 4))
    floats = [tensor.zero_().view(torch.float32) for tensor in (one, *two)]
    assert taken_by(lambda: dist.reduce_scatter(floats[0], floats[1:], async_op=True)) == (4, 4)
    before = torch.npu.memory_allocated()
    dist.all_gather(two, one, async_op=True)
    torch.npu.synchronize()
    assert torch.npu.memory_allocated() == before  # the work has been dropped


def fate_of_an_input(is_freed_first):
    """Return what has become of a collective's input, once it is both freed and waited for."""
    output = raw(2048)
    torch.npu.synchronize()
    raw(1)  # which takes back what the streams are done with
    before = torch.npu.memory_stats()
    tensor = raw(1024)
    work = dist.all_gather_into_tensor(output, tensor, async_op=True)
    fates = []
    if not is_freed_first:
        work.wait()
    del tensor
    for _ in range(2):
        raw(1)
        names = ("allocation", "active")
        kept = [
            name for name in names if stat(f"{name}.all.current") > before[f"{name}.all.current"]
        ]
        fates.append(kept[0] if kept else "free")
        work.wait()
    return fates


def collectives():
    join()
    copies()
    fates = *fate_of_an_input(is_freed_first=False), *fate_of_an_input(is_freed_first=True)
    if RANK == 0:
        say(*fates)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(globals())
