"""Triton kernels among a job's other work. The first word names the case."""

import sys
import time

import torch
import torch.distributed as dist
import triton
import triton.language as tl


@triton.jit
def double(source, target):
    places = tl.arange(0, 4)
    tl.store(target + places, 2 * tl.load(source + places))


@triton.jit
def count_to(limit, count):
    """Never ends if the limit is zero or one."""
    reached = 2.0
    while reached != tl.load(limit):
        reached += 1
    tl.store(count, reached)


def doubled(source):
    target = torch.empty_like(source)
    double[(1,)](source, target)
    return target


def behind_a_collective():
    total, count = torch.ones(4, device="npu"), torch.zeros(1, device="npu")
    dist.all_reduce(total)
    if dist.get_rank() == 1:
        time.sleep(1)
    dist.all_reduce(total)
    count_to[(1,)](doubled(total), count)
    assert count.item() == 8


def on_two_streams():
    """Both streams only read `shared`. One then reads what the other writes, with no wait."""
    shared, side = torch.ones(4, device="npu"), torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        written = doubled(shared)
    doubled(shared)
    written.neg()


def in_training():
    """The optimizer sees each gradient only through a kernel."""
    weight = torch.nn.Parameter(torch.ones(4, device="npu"))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for _ in range(3):
        weight.square().sum().backward()
        dist.all_reduce(torch.ones(1, device="npu"))
        weight.grad = doubled(weight.grad)
        optimizer.step()
        optimizer.zero_grad()


def alone():
    """Its only launches are three kernels."""
    for _ in range(3):
        doubled(torch.empty(4, device="npu"))
        torch.npu.synchronize()
        print("launched")


if __name__ == "__main__":
    dist.init_process_group("hccl")
    torch.npu.set_device(dist.get_rank())
    globals()[sys.argv[1]]()
