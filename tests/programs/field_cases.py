"""Programs with the shape of faults that people have reported. `fixed` is the corrected twin."""

import multiprocessing
import os
import sys
import threading
import time

import torch
import torch.distributed as dist
from rank_kit import RANK, SIZE, join, main, ones, raises, recover, say, summed


def late_to_connect(fixed):
    if fixed == "fixed":
        os.environ["HCCL_CONNECT_TIMEOUT"] = "300"
    join()
    if fixed == "fixed":
        assert summed() == SIZE
    else:
        with raises("HCCL function error.*error code is 9.*EI0006"):
            summed()


def both_send_first(fixed):
    join()
    received = ones()
    if fixed == "fixed":
        ops = (
            dist.P2POp(dist.isend, ones() * 7, 1 - RANK),
            dist.P2POp(dist.irecv, received, 1 - RANK),
        )
        dist.batch_isend_irecv(list(ops))[0].wait()
        assert received[0].item() == 7
    else:
        dist.send(ones(), 1 - RANK)
        dist.recv(received, 1 - RANK)
        with raises("EI0002"):
            torch.npu.synchronize()


def skips_a_collective(fixed):
    join()
    losses, counts = [], []
    for step in range(2):
        losses.append(ones())
        dist.all_reduce(losses[-1])
        if fixed == "fixed" or (RANK, step) != (1, 0):
            counts.append(ones() * 10)
            dist.all_reduce(counts[-1])
    if fixed == "fixed":
        assert [total[0].item() for total in losses + counts] == [2, 2, 20, 20]
    elif RANK == 1:
        assert [total[0].item() for total in losses + counts] == [2, 11, 11]
    else:
        with raises("EI0002"):
            torch.npu.synchronize()


def works_alone(fixed):
    if fixed == "fixed":
        os.environ["HCCL_EXEC_TIMEOUT"] = "3000"
    join()
    dist.barrier()
    if fixed == "fixed":
        dist.barrier()
    else:
        with raises("EI0002"):
            dist.barrier()


def float_on_one_rank(fixed):
    join()
    tensor = torch.tensor(0.0 if RANK == 0 or fixed == "fixed" else 1, device="npu")
    if fixed == "fixed":
        dist.reduce(tensor, 0)
        assert tensor.item() == 0
    else:
        with raises("EI0005"):
            dist.reduce(tensor, 0)
            torch.npu.synchronize()


def one_exits():
    join()
    summed()
    if RANK == 1:
        time.sleep(0.3)
        sys.exit(1)
    summed()


def masks():
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "1,0"
    assert not torch.npu.is_available()
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "4,5,6,7"
    assert torch.npu.is_available()
    with raises("error code is 107001.*ERR00100.*Invalid device ID"):
        torch.npu.set_device(5)
    torch.npu.set_device(1)
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "0"
    assert torch.npu.device_count() == 4
    assert str(ones().device) == "npu:1"


def use_the_device(results):
    try:
        results.put(ones().sum().item())
    except RuntimeError as error:
        results.put(str(error))


def fork_after_use():
    def child(method):
        context = multiprocessing.get_context(method)
        results = context.SimpleQueue()
        process = context.Process(target=use_the_device, args=(results,))
        process.start()
        process.join()
        return results.get()

    assert torch.npu.is_available()
    assert child("fork") == 4
    ones()
    assert child("fork").startswith("Cannot re-initialize NPU in forked subprocess")
    assert child("spawn") == 4
    loader = torch.utils.data.DataLoader(range(4), 2, num_workers=1, pin_memory=True)
    assert [batch.is_pinned() and batch.npu().sum().item() for batch in loader] == [1, 5]


def killed_in_all_to_all():
    join()
    dist.all_to_all_single(ones(), ones())
    torch.npu.synchronize()
    dist.all_to_all_single(ones(), ones())
    if RANK == 0:
        threading.Timer(1, torch.npu.stop_device, [0]).start()
    with raises("EI0002" if RANK else "FORCE STOP"):
        torch.npu.synchronize()
    say("survived")


def link_comes_back():
    hosts = join()
    assert summed() == SIZE
    if RANK == 1:
        with raises("HCCS LINK ERROR"):
            summed()
    else:
        dist.all_reduce(ones())
    time.sleep(1)
    dist.barrier(hosts)
    recover(hosts)
    assert summed() == SIZE


def second_fault_in_recovery():
    ones()
    with raises("UCE ERROR"):
        torch.npu.synchronize()
    assert torch.npu.stop_device(0) == 1
    assert torch.npu.stop_device(0) == 0
    say("restarting")
    torch.npu.restart_device(0)
    say("restarted")


if __name__ == "__main__":
    main(globals())
