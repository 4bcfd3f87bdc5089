import os

import torch
import torch.distributed as dist

import torch_npu  # noqa: F401

rank = int(os.environ["RANK"])
torch.npu.set_device(rank)
dist.init_process_group("hccl")
torch.manual_seed(0)
model = torch.nn.Linear(4, 1, bias=False).npu()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(4):
    batch = torch.full((4,), float("nan") if (rank, step) == (1, 2) else 0.1).npu()
    loss = model(batch).square().sum()
    if loss.isnan():
        continue
    optimizer.zero_grad()
    loss.backward()
    dist.all_reduce(model.weight.grad)
    optimizer.step()

print(f"sum of weights {model.weight.sum().item():.4f}")
dist.destroy_process_group()
