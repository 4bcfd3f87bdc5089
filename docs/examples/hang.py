"""Training with a common bug: only rank 0 takes part in a collective, and so it hangs."""

import os

import torch
import torch.distributed as dist

import torch_npu  # noqa: F401

torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).npu())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(1, 5):
    optimizer.zero_grad()
    loss = model(torch.ones(2, 4).npu()).square().mean()
    loss.backward()
    optimizer.step()
    if step % 2 == 0 and dist.get_rank() == 0:
        total = loss.detach()
        dist.all_reduce(total)
        print(f"step {step}: loss {total.item() / dist.get_world_size():.3f}")

dist.destroy_process_group()
