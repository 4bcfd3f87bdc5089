"""Prints the steps' times and the last loss with DDP and FSDP2: `parallel_step.py BACKEND`."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

RANK, BACKEND = int(os.environ["RANK"]), sys.argv[1]
DEVICE = "npu" if BACKEND == "hccl" else "cpu"
FIRST_STEPS, TIMED_STEPS = 3, 9


def model_for(kind):
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, torch.relu) for _ in range(2)]
    model = nn.Sequential(*layers).to(DEVICE)
    if kind == "DDP":
        return nn.parallel.DistributedDataParallel(model)
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE)
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    return model


def train(kind):
    model, times = model_for(kind), []
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(64, 8, 128, generator=torch.manual_seed(RANK))
    for _ in range(FIRST_STEPS + TIMED_STEPS):
        began = time.perf_counter()
        optimizer.zero_grad()
        loss = (model(batch.to(DEVICE)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        last_loss = loss.item()
        times.append(1e3 * (time.perf_counter() - began))
    return {"milliseconds": times[FIRST_STEPS:], "loss": last_loss}


if BACKEND == "hccl":
    torch.npu.set_device(RANK)
dist.init_process_group(BACKEND)
results = {kind: train(kind) for kind in ("DDP", "FSDP2")}
if RANK == 0:
    print(json.dumps(results))
dist.destroy_process_group()
