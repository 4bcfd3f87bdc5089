"""Steps whose all-reduces would keep hardware's links busy for over a minute."""

import os

import torch
import torch.distributed as dist

import torch_npu  # noqa: F401

torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
weight = torch.nn.Parameter(torch.zeros(4, device="npu"))
optimizer = torch.optim.SGD([weight], lr=0.1)
gradients = torch.empty(8 << 30, device="npu")
for _ in range(40):
    weight.sum().backward()
    dist.all_reduce(gradients)
    optimizer.step()
torch.npu.synchronize()
dist.destroy_process_group()
