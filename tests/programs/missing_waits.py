"""Programs that lack a wait, for a run with no options. With `fixed` each has its wait.

Each returns what it read. `everything` runs each many times, and prints the distinct results.
"""

import ctypes
import io
import json
import time

import torch
import torch.distributed as dist
from rank_kit import RANK, join, main, ones, raises, recover, say

import torch_npu

TRIES = 40


def side_stream():
    side = torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    return side


def side_reads_early(fixed):
    tensor = torch.ones(4, device="npu")  # side_reads_early
    with torch.npu.stream(side_stream() if fixed else torch.npu.Stream()):
        return tensor.sum().item()  # side_reads_early


def default_reads_early(fixed):
    tensor, side = ones(), side_stream()
    with torch.npu.stream(side):
        tensor.mul_(2)  # default_reads_early
        for _ in range(40):
            ones()
    if fixed:
        torch.npu.current_stream().wait_stream(side)
    return tensor.sum().item()  # default_reads_early


def overwritten_while_read(fixed):
    tensor, side = ones((2, 2)), side_stream()
    with torch.npu.stream(side):
        tensor[:, 1].sum()  # overwritten_while_read
    tensor[:, 0 if fixed else 1].zero_()  # overwritten_while_read
    torch.npu.synchronize()


def unwaited_all_reduce(fixed):
    tensor = ones()
    work = dist.all_reduce(tensor, async_op=True)  # unwaited_all_reduce
    time.sleep(0.002)  # for it to be over, on most tries
    if fixed:
        work.wait()
    return tensor[0].item()  # unwaited_all_reduce


def unwaited_send(fixed):
    tensor = ones()
    work = (dist.irecv if RANK else dist.isend)(tensor, 1 - RANK)  # unwaited_send
    if fixed:
        work.wait()
    tensor.zero_()  # unwaited_send


def freed_in_use(fixed):
    tensor, side = ones(1000), side_stream()
    with torch.npu.stream(side):
        tensor.sum()  # freed_in_use
    if fixed:
        tensor.record_stream(side)
    del tensor
    torch.zeros(1000, device="npu")  # freed_in_use


def freed_in_a_download(fixed):
    """The race is harmless if the copy is dropped too, as a worker drops an unwanted result."""
    tensor, side = ones(2000), side_stream()
    with torch.npu.stream(side):
        copy = tensor.to("cpu", non_blocking=True)  # freed_in_a_download
    if fixed:
        del copy
    del tensor
    torch.zeros(2000, device="npu")  # freed_in_a_download


def early_download(fixed):
    """A wait for a collective is no wait for another stream's download."""
    side = side_stream()
    with torch.npu.stream(side):
        copy = ones().to("cpu", non_blocking=True)
    dist.all_reduce(ones())
    (side if fixed else torch.npu.current_stream()).synchronize()
    return float(copy.numpy()[0])


def refilled_by_numpy(fixed):
    buffer = torch.zeros(8).pin_memory()
    array = buffer.numpy()
    buffer[:4].to("npu", non_blocking=True)  # refilled_by_numpy
    array[4 if fixed else 3] = 1  # refilled_by_numpy


def refilled_by_pointer(fixed):
    buffer = torch.zeros(4, 4).pin_memory()
    buffer[:, 0].to("npu", non_blocking=True)  # refilled_by_pointer
    if fixed:
        ones().sum().item()
    ctypes.memset(buffer[2].data_ptr(), 1, 4)  # refilled_by_pointer


def refilled_by_torch(fixed):
    buffer = torch.zeros(4).pin_memory()
    buffer.to("npu", non_blocking=True)  # refilled_by_torch
    uploaded = torch.npu.current_stream().record_event()
    while fixed and not uploaded.query():
        pass
    buffer.fill_(1)  # refilled_by_torch


CASES = (
    side_reads_early,
    default_reads_early,
    overwritten_while_read,
    unwaited_all_reduce,
    unwaited_send,
    freed_in_use,
    freed_in_a_download,
    early_download,
    refilled_by_numpy,
    refilled_by_pointer,
    refilled_by_torch,
)


def offloads_into_its_upload():
    buffer = torch.ones(4).pin_memory()
    for _ in range(3):
        buffer.copy_(buffer.to("npu", non_blocking=True) * 2, non_blocking=True)
    torch.npu.synchronize()
    assert buffer.tolist() == [8] * 4


def fills_one_bucket_while_another_is_reduced():
    flat = ones(600)
    work = dist.all_reduce(flat[:300], async_op=True)
    for index in range(300, 600):
        flat[index].mul_(3)
    work.wait()
    assert flat.sum().item() == 1500


def drops_a_tensor_that_a_collective_holds():
    tensor, side = ones(2000), side_stream()
    with torch.npu.stream(side):
        dist.all_reduce(tensor.div_(2), async_op=True)
    del tensor
    ones(2000)


def drops_a_tensor_that_a_callback_used():
    held = [ones(3000)]
    future = dist.all_reduce(ones(), async_op=True).get_future()
    total = future.then(lambda _: held.pop().sum())
    ones(3000)
    assert total.wait().item() == 3000


def reads_what_a_broadcast_sends():
    tensor = ones()
    work = dist.broadcast(tensor, 0, async_op=True)
    if RANK != 0:
        work.wait()
    assert tensor.sum().item() == 4


def replays_a_graph_on_another_stream():
    graph, tensor = torch.npu.NPUGraph(), ones()
    with torch.npu.stream(torch.npu.Stream()):
        graph.capture_begin()
        doubled = tensor * 2
        graph.capture_end()
    graph.replay()
    assert doubled.tolist() == [2] * 4


def goes_on_after_an_op_that_raised():
    tensor = ones()
    with torch.npu.stream(side_stream()), raises("must match"):
        tensor.add_(ones(3))
    assert tensor.sum().item() == 4


def saves_in_the_background():
    model, file = torch.nn.Linear(1, 1, device="npu"), io.BytesIO()
    torch.nn.init.ones_(model.bias)
    torch_npu.utils.save_async(model.state_dict(), file, model=model)
    model(ones(1))
    assert torch.load(io.BytesIO(file.getvalue()))["bias"].item() == 1


def repairs_what_a_stop_dropped(hosts):
    tensor = ones()
    if RANK == 0:
        dist.all_reduce(tensor, async_op=True)
    recover(hosts)
    with torch.npu.stream(torch.npu.Stream()):
        assert tensor.sum().item() == 4


def everything(variant):
    hosts, fixed = join(), variant == "fixed"
    results = {case.__name__: set() for case in CASES}
    for case in CASES:
        for _ in range(TRIES):
            results[case.__name__].add(str(case(fixed)))
            torch.npu.synchronize()
    say(json.dumps({name: sorted(seen) for name, seen in results.items()}))
    if fixed:
        offloads_into_its_upload()
        fills_one_bucket_while_another_is_reduced()
        drops_a_tensor_that_a_collective_holds()
        drops_a_tensor_that_a_callback_used()
        reads_what_a_broadcast_sends()
        replays_a_graph_on_another_stream()
        goes_on_after_an_op_that_raised()
        saves_in_the_background()
        torch.npu.synchronize()
        dist.barrier(hosts)
        repairs_what_a_stop_dropped(hosts)


def warned():
    say(side_reads_early(fixed=False))


def refills():
    for case in (refilled_by_numpy, refilled_by_pointer, refilled_by_torch):
        case(fixed=False)
        torch.npu.synchronize()


if __name__ == "__main__":
    main(globals())
