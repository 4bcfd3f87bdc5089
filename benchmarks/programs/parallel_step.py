"""A step of DDP and of FSDP2 on the device, beside the same on the CPU with gloo, in turns."""

import json
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

RANK, ROUNDS, STEPS = int(os.environ["RANK"]), 5, 3


class Training:
    def __init__(self, kind, device, group):
        torch.manual_seed(0)
        layers = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, torch.relu) for _ in range(2)]
        self.model, self.device, self.group = nn.Sequential(*layers).to(device), device, group
        if kind == "DDP":
            self.model = nn.parallel.DistributedDataParallel(self.model, process_group=group)
        else:
            mesh = DeviceMesh.from_group(group, device)
            for module in (*layers, self.model):
                fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.batch = torch.randn(64, 8, 128, generator=torch.manual_seed(RANK))

    def milliseconds_a_step(self):
        dist.barrier(self.group)
        began = time.perf_counter()
        for _ in range(STEPS):
            self.optimizer.zero_grad()
            loss = (self.model(self.batch.to(self.device)) - 1).square().mean()
            loss.backward()
            self.optimizer.step()
            self.loss = loss.item()
        return 1e3 * (time.perf_counter() - began) / STEPS


torch.npu.set_device(RANK)
dist.init_process_group("hccl")
groups = {"npu": dist.group.WORLD, "cpu": dist.new_group(backend="gloo")}
results = {}
for kind in ("DDP", "FSDP2"):
    sides = [Training(kind, device, group) for device, group in groups.items()]
    _, *rounds = ([side.milliseconds_a_step() for side in sides] for _ in range(1 + ROUNDS))
    assert abs(sides[0].loss - sides[1].loss) < 1e-3
    results[kind] = list(zip(*rounds, strict=True))
if RANK == 0:
    print(json.dumps(results))
dist.destroy_process_group()
