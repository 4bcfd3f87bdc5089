"""A data-parallel job with all that could make a predicted step depend on the machine."""

import os
import queue
import threading

import torch
import torch.distributed as dist
from torch import nn

import torch_npu  # noqa: F401

WIDTH, STEPS = 2048, 3


def load(batches, device):
    """Put each batch on the device from a second thread, at its own pace."""
    for _ in range(STEPS):
        batches.put(torch.zeros(WIDTH, WIDTH, device=device))


def main():
    device = torch.device("npu", int(os.environ["LOCAL_RANK"]))
    torch.npu.set_device(device)
    dist.init_process_group("hccl")
    layers = [nn.Linear(WIDTH, WIDTH, device=device) for _ in range(4)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    # Two optimizers, of which the second steps once for each of its parts, as a wrapper's does.
    first = torch.optim.AdamW(layers[0].parameters())
    second = torch.optim.SGD(nn.ModuleList(layers[1:]).parameters(), lr=0.1)
    batches = queue.Queue(maxsize=1)
    threading.Thread(target=load, args=(batches, device), daemon=True).start()
    for _ in range(STEPS):
        loss = model(batches.get()).sum()
        loss.backward()
        for optimizer in (first, second, second):
            optimizer.step()
        model.zero_grad()
        work = dist.all_reduce(loss.detach(), async_op=True)
        while not work.is_completed():
            pass
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
