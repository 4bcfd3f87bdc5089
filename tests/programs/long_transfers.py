"""Steps whose all-reduces would keep hardware's links busy for over a minute."""

import torch
import torch.distributed as dist

import torch_npu  # noqa: F401

dist.init_process_group("hccl")
torch.npu.set_device(dist.get_rank() % 8)
weight = torch.nn.Parameter(torch.zeros(4, device="npu"))
optimizer = torch.optim.SGD([weight], lr=0.1)
gradients = torch.empty(8 << 30, device="npu")
for _ in range(40):
    weight.sum().backward()
    dist.all_reduce(gradients)
    optimizer.step()
torch.npu.synchronize()
dist.destroy_process_group()
