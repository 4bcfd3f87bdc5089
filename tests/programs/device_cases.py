"""Reported faults that come from the device's rules. Nothing is caught; `fixed` is the twin."""

import math
import os
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from rank_kit import RANK, join, main, no_stdout, ones, raises, say, summed

import torch_npu

GIB = 1 << 30


def raw(nbytes):
    """Allocate that many bytes on the device."""
    return torch.empty(int(nbytes), dtype=torch.uint8, device="npu")


def float64_repeat(fixed):
    tensor = torch.ones(2, dtype=torch.float32 if fixed else torch.float64).npu()
    tensor.repeat_interleave(2)  # float64_repeat


def complex_index(fixed):
    table, index = torch.ones(3, dtype=torch.complex64).npu(), torch.tensor([0]).npu()
    (torch.view_as_real(table) if fixed else table)[index]  # complex_index


def ten_dimensions(fixed):
    image = ones(1024).view([2] * 10)
    if fixed:
        image = image.flatten(0, 4)
    image.transpose(0, -1).flatten()  # ten_dimensions


def bad_token(fixed):
    table, ids = torch.nn.Embedding(5, 2).npu(), torch.tensor([1, 4 if fixed else 5]).npu()
    table(ids)  # bad_token
    say("returned")
    if not fixed:
        for _ in range(2):
            with raises("507035"):
                torch.npu.synchronize()
    torch.npu.synchronize()


def freed_weight(fixed):
    layer, x = torch.nn.Linear(64, 64).npu(), ones(64)
    kept = layer.weight.detach().clone()
    layer.weight.untyped_storage().resize_(0)
    if fixed:
        layer.weight.untyped_storage().resize_(kept.nbytes)
        layer.weight.data.copy_(kept)
    layer.weight.sum()  # freed_weight
    layer(x).sum().item()


def shrunk_bucket(fixed):
    join()
    bucket = ones(4096)
    if not fixed:
        bucket.untyped_storage().resize_(1024)
    dist.all_reduce(bucket)  # shrunk_bucket
    torch.npu.synchronize()


def take_a_share(share):
    free, total = torch.npu.mem_get_info()
    assert free < 0.45 * total
    raw(share * total)


def two_on_one_device(fixed):
    kept = raw(0.6 * torch.npu.mem_get_info()[1])
    share = 0.3 if fixed else 0.6
    (child := mp.get_context("spawn").Process(target=take_a_share, args=(share,))).start()
    child.join()
    del kept
    sys.exit(child.exitcode)


def touches_first(fixed):
    if not fixed:
        torch.ones(1).npu()  # touches_first
    hosts = join()
    dist.barrier(hosts)
    dist.all_gather_object(frees := [0, 0], torch.npu.mem_get_info()[0], hosts)
    if fixed:
        assert frees[0] == frees[1]
    else:
        assert frees[0] < frees[1] - (100 << 20)
    dist.barrier(hosts)


def many_groups(fixed):
    join()
    before, shared = torch.npu.mem_get_info()[0], dist.new_group()
    for _ in range(10):
        summed(group=shared if fixed else dist.new_group())
    assert (before - torch.npu.mem_get_info()[0]) // (400 << 20) == (1 if fixed else 10)
    raw(before - 2 * GIB)


def clashing_options(fixed):
    other = "" if fixed else ",max_split_size_mb:64"
    os.environ["PYTORCH_NPU_ALLOC_CONF"] = f"expandable_segments:True{other}"
    ones()


def freed_too_early(fixed):
    tensor, side = ones(), torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        doubled = tensor * 2  # freed_too_early
    if fixed:
        tensor.record_stream(side)
    del tensor
    kept = torch.full((4,), 7.0, device="npu")  # freed_too_early
    torch.npu.synchronize()
    assert doubled.tolist() == [2] * 4
    assert kept.tolist() == [7] * 4


def missing_wait(fixed):
    tensor, side = ones(), torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        tensor.mul_(2)  # missing_wait
    if fixed:
        torch.npu.current_stream().wait_stream(side)
    values = tensor.tolist()  # missing_wait
    if fixed:
        assert values == [2] * 4
    else:
        assert all(map(math.isnan, values))


def read_through_numpy(fixed):
    copy = ones().to("cpu", non_blocking=not fixed)  # read_through_numpy
    copy.numpy()  # read_through_numpy


def actor_and_reference(fixed):
    """Ranks 0 and 1 are one model, and ranks 2 and 3 another on the same devices."""
    if fixed:
        os.environ["HCCL_HOST_SOCKET_PORT_RANGE"] = "auto"
        os.environ["HCCL_NPU_SOCKET_PORT_RANGE"] = "auto"
    torch.npu.set_device(RANK % 2)
    with no_stdout():
        dist.init_process_group("gloo")
    for ranks in ([0, 1], [2, 3]):
        group = dist.new_group(ranks, backend="hccl")
        if RANK in ranks:
            assert summed(group=group) == 2
        dist.barrier()


def receive(rebuild, arguments):
    assert rebuild(*arguments).tolist() == [1] * 4


def shared_by_index(fixed):
    tensor = torch.ones(4, device="npu:1")
    rebuild, arguments = torch_npu.multiprocessing.reductions._npu_reduce_tensor(tensor)
    if fixed:  # the seventh argument is the device, which the child knows as npu:0
        arguments = (*arguments[:6], 0, *arguments[7:])
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "1"
    (child := mp.get_context("spawn").Process(target=receive, args=(rebuild, arguments))).start()
    del os.environ["ASCEND_RT_VISIBLE_DEVICES"]
    child.join()
    sys.exit(child.exitcode)


def one_output_in_nz(fixed):
    torch.npu.config.allow_internal_format = True
    weight = torch_npu.npu_format_cast(torch.ones(1, 32).half().npu(), 2 if fixed else 29)
    torch.nn.functional.linear(torch.ones(2, 32).half().npu(), weight)  # one_output_in_nz


def op_timeout(_):
    torch.npu.set_op_timeout_ms(30_000)
    ones().sum().item()


def sync_timeout(_):
    os.environ["ACL_DEVICE_SYNC_TIMEOUT"] = "20"
    ones()
    torch.npu.synchronize()


if __name__ == "__main__":
    sys.argv[2] = sys.argv[2] == "fixed"
    main(globals())
