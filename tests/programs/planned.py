"""Programs whose memory is known, for `npu-async plan` and for out-of-memory errors."""

import contextlib
import itertools
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import torch_npu  # noqa: F401

MIB, GIB = 1 << 20, 1 << 30
WIDTH = 4096  # A weight then has 64 MiB in float32, and so has a batch of as many rows.


def joined():
    rank = int(os.environ["RANK"])
    torch.npu.set_device(rank)
    dist.init_process_group("hccl")
    return rank


def model_of(layers, **options):
    linear = (nn.Linear(WIDTH, WIDTH, bias=False, device="npu", **options) for _ in range(layers))
    return nn.Sequential(*linear)


def batch(rows=WIDTH, **options):
    return torch.randn(rows, WIDTH, device="npu", **options)


def of_size(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="npu")


def plain():
    """Accumulate gradients for ever, with a second optimizer that steps half as often."""
    signal.signal(signal.SIGTERM, lambda *_: print("saving"))
    first, second = model_of(2), model_of(1)
    optimizers = [torch.optim.AdamW(model.parameters()) for model in (first, second)]
    stray = of_size(100 * MIB)
    batch().topk(2)
    for step in itertools.count(1):
        for _ in range(3):
            second(first(batch(8 * WIDTH))).sum().backward()  # forward
            torch.npu.reset_peak_memory_stats()
        for optimizer in optimizers[: 2 - step % 2]:
            optimizer.step()
            optimizer.zero_grad()
        print(f"step {step} with {stray.numel()}")


def stacks():
    """Each rank trains in another way, and the last needs more than its device has."""
    rank = joined()
    own = [dist.new_group([member]) for member in range(dist.get_world_size())][rank]
    if rank == 1:
        flat_buffers()
    model = nn.parallel.DistributedDataParallel(model_of(4), process_group=own)
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        model(batch(WIDTH * (8 if rank == 0 else 256))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


class MasterWeights:
    """Steps a flat float32 copy of flat bfloat16 weights, one half at a time."""

    def __init__(self, model):
        parameters = list(model.parameters())
        self.weights = torch.cat([parameter.data.view(-1) for parameter in parameters])
        sums = torch.zeros_like(self.weights, dtype=torch.float32)
        count = len(parameters)
        parts = zip(parameters, self.weights.chunk(count), sums.chunk(count), strict=True)
        for parameter, weights, main_grad in parts:
            parameter.data, parameter.main_grad = weights.view_as(parameter), main_grad
            parameter.register_post_accumulate_grad_hook(self.add_up)
        masters = (half.float() for half in self.weights.chunk(2))
        self.halves = list(zip(masters, sums.chunk(2), strict=True))
        self.inner = torch.optim.AdamW([master for master, _ in self.halves])

    @staticmethod
    def add_up(parameter):
        parameter.main_grad.add_(parameter.grad.view(-1))
        parameter.grad = None

    def step(self):
        for master, gradient in self.halves:
            master.grad = gradient
            self.inner.step()
            master.grad = None


def flat_buffers():
    model = model_of(4, dtype=torch.bfloat16)
    optimizer = MasterWeights(model)
    optimizer.step()  # This makes the state before any pass.
    while True:
        model(batch(16 * WIDTH, dtype=torch.bfloat16)).sum().backward()
        optimizer.step()


def pipeline():
    """The second stage waits for the first before each forward pass."""
    rank = joined()
    model = model_of(1 + rank)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    while True:
        if rank == 0:
            hidden, gradient = model(batch()), batch()
            dist.send(hidden.detach(), 1)
            dist.recv(gradient, 1)
            hidden.backward(gradient)
        else:
            hidden = batch()
            dist.recv(hidden, 0)
            model(hidden.requires_grad_()).sum().backward()
            dist.send(hidden.grad, 0)
        optimizer.step()


def nearly_full():
    model = model_of(1)
    model(batch()).argmax(dim=1)
    of_size(58 * GIB)


def crashes():
    of_size(100 * GIB)
    raise ValueError("a bug")


def catches():
    """Run out of memory with real values, and go on."""
    torch.npu.set_per_process_memory_fraction(0.002)
    layer = nn.Linear(1024, 1024, bias=False, device="npu")
    kept = [torch.empty(5 * MIB, device="npu") for _ in range(4)]  # kept
    with contextlib.suppress(torch.OutOfMemoryError):
        layer(torch.empty(1, 1024, device="npu").expand(16_384, -1))  # refused
    print(len(kept))


def fills_the_host():
    hoard = []
    for _ in range(40):
        hoard.append(torch.ones(16 * MIB, device=sys.argv[2]))
        time.sleep(0.02)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
