"""Jobs with no injected fault, whose ranks therefore try to meet in shared memory."""

import os
import random
import signal
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from rank_kit import RANK, SIZE, join, main, ones, raises, recover, summed

from npu_async.dropin.process.direct import meetings

ROUNDS = 3


def drawn(rank, count, turn):
    return torch.randn(count, generator=torch.manual_seed(SIZE * turn + rank))


def check_collectives(count, turn):
    """Do one collective of each kind that can meet there, and check the bits of its result."""
    every = [drawn(rank, SIZE * count, turn) for rank in range(SIZE)]
    total, own = sum(every[1:], every[0]), every[RANK]
    dist.all_reduce(tensor := own.npu())
    assert torch.equal(tensor.cpu(), total)
    dist.reduce(tensor := own.npu(), dst=1)
    assert torch.equal(tensor.cpu(), total if RANK == 1 else own)
    dist.broadcast(tensor := own.npu(), src=SIZE - 1)
    assert torch.equal(tensor.cpu(), every[-1])
    dist.all_gather_into_tensor(tensor := ones(SIZE * SIZE * count), own.npu())
    assert torch.equal(tensor.cpu(), torch.cat(every))
    dist.reduce_scatter_tensor(tensor := ones(count), own.npu())
    assert torch.equal(tensor.cpu(), total.chunk(SIZE)[RANK])


def healthy():
    join()
    meetings._PATIENCE *= 400  # or a busy machine would decide which of them meet
    for turn in range(ROUNDS):
        for count in (4, 20_000, 400_000):
            check_collectives(count, turn)


def impatient():
    """Ranks give up as others arrive, and all of them have to agree on where they meet."""
    join()
    meetings._PATIENCE = 1_000_000
    delays = random.Random(RANK)
    for turn in range(300):
        time.sleep(delays.choice((0, 0, 0.001, 0.002)))
        tensor = torch.full((4,), float(turn * RANK), device="npu")
        dist.all_reduce(tensor)
        while not torch.npu.current_stream().query():  # Each query has the core look again.
            pass
        assert tensor.tolist() == [turn * sum(range(SIZE))] * 4


def after_two_sums():
    hosts = join()
    assert summed() == summed() == SIZE
    return hosts


def other_shapes():
    """HCCL sees only the number of elements, so these calls agree."""
    after_two_sums()
    dist.all_reduce(tensor := ones((2, 3) if RANK else (3, 2)))
    assert tensor.sum().item() == 6 * SIZE


def other_sizes():
    after_two_sums()
    with raises("EI0002"):
        summed(4 + RANK)


def one_skips():
    after_two_sums()
    if RANK == 0:
        with raises("EI0002"):
            summed()


def killed_after_its_call():
    """Its replacement ends the rank's outage, but is no member of the old group."""
    after_two_sums()
    if RANK == 1:
        dist.all_reduce(ones())
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(1)
    replacement = "import torch; torch.npu.set_device(1); torch.ones(1, device='npu').item()"
    subprocess.run([sys.executable, "-c", replacement], env=os.environ | {"RANK": "1"}, check=True)
    with raises("EI0002"):
        summed()


def stopped_while_it_waits():
    hosts = after_two_sums()
    if RANK == 0:
        dist.all_reduce(ones())
    recover(hosts)
    assert summed() == summed() == SIZE


if __name__ == "__main__":
    main(globals())
