"""Small training jobs of four shapes, none of which recovers: `training.py SHAPE`."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import torch_npu  # noqa: F401

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
STEPS, WIDTH = 5, 16


def batch():
    return torch.randn(8, WIDTH).npu()


def train(model, compute_gradients):
    torch.manual_seed(RANK + 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(STEPS):
        optimizer.zero_grad()
        compute_gradients()
        optimizer.step()


def ddp(model):
    replica = nn.parallel.DistributedDataParallel(model)
    train(model, lambda: replica(batch()).square().mean().backward())


def fsdp(model):
    fully_shard(model)
    train(model, lambda: model(batch()).square().mean().backward())


def pipeline(model):
    def compute_gradients():
        inputs = batch()
        if RANK:
            dist.recv(inputs, RANK - 1)
        outputs = model(inputs.requires_grad_())
        gradient = outputs.detach().clone()
        if RANK < RANKS - 1:
            dist.send(outputs.detach(), RANK + 1)
            dist.recv(gradient, RANK + 1)
        outputs.backward(gradient)
        if RANK:
            dist.send(inputs.grad, RANK - 1)

    train(model, compute_gradients)


def grid(model):
    """Pairs add up their outputs, and the ranks in the same place of each pair are replicas."""
    pair, _ = dist.new_subgroups(2)
    replicas, _ = dist.new_subgroups_by_enumeration([list(range(n, RANKS, 2)) for n in (0, 1)])

    def compute_gradients():
        outputs = model(batch())
        total = outputs.detach().clone()
        dist.all_reduce(total, group=pair)
        outputs.backward(total)
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, group=replicas)

    train(model, compute_gradients)


torch.npu.set_device(RANK)
dist.init_process_group("hccl")
dist.barrier(device_ids=[RANK])
torch.manual_seed(0)
layers = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
globals()[sys.argv[1]](nn.Sequential(*layers).npu())
dist.barrier(device_ids=[RANK])
dist.destroy_process_group()
