"""Each case has a race, and with `fixed` the wait that it lacks."""

import io
import threading

import torch
import torch.distributed as dist
from rank_kit import join, main, ones


def two_streams(fixed):
    tensor, side = ones(), torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        tensor.mul_(2)  # two_streams
    if fixed:
        torch.npu.current_stream().wait_stream(side)
    tensor.sum()  # two_streams


def no_wait(fixed):
    tensor = ones()
    work = dist.all_reduce(tensor, async_op=True)  # no_wait
    if fixed:
        work.wait()
    tensor.neg()  # no_wait


def early_read(fixed):
    copy = ones().to("cpu", non_blocking=True)  # early_read
    if fixed:
        torch.npu.current_stream().synchronize()
    assert (copy.tolist() == [1] * 4) == fixed  # early_read


def early_save(fixed):
    copy = ones().to("cpu", non_blocking=not fixed)  # early_save
    torch.save(copy, io.BytesIO())  # early_save


def early_reuse(fixed):
    buffer = torch.ones(4).pin_memory()
    buffer.to("npu", non_blocking=True)  # early_reuse
    if fixed:
        torch.npu.current_stream().record_event().synchronize()
    buffer.zero_()  # early_reuse


def other_thread(fixed):
    def allocate():
        if fixed:
            torch.npu.set_device(1)
        assert torch.ones(1, device="npu").device.index == fixed  # other_thread

    torch.npu.set_device(1)
    (thread := threading.Thread(target=allocate)).start()
    thread.join()


def halves():
    """Two streams may work on two parts of a tensor."""
    tensor, side = ones((4, 4)), torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        tensor[:, 0].mul_(2)
    tensor[1, 1:].mul_(2)


def everything(fixed):
    join()
    for case in (other_thread, two_streams, no_wait, early_read, early_save, early_reuse):
        case(fixed == "fixed")
        torch.npu.synchronize()
        torch.npu.set_device(0)
    halves()


if __name__ == "__main__":
    main(globals())
