"""Trains a model that is wide enough to lose its values by shapes, and small enough to compute.

Each rank prints one line of JSON: the allocator's figures after each stage, and what it has read.
"""

import json
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torch_npu  # noqa: F401

WIDTH, TOKENS, EXPERTS = 512, 256, 4
rank = int(os.environ["RANK"])
torch.npu.set_device(rank)
dist.init_process_group("hccl")
torch.manual_seed(0)
seen = {"memory": []}


def note_memory():
    torch.npu.synchronize()
    stats = torch.npu.memory_stats()
    names = ("allocation.all.allocated", "allocated_bytes.all.current", "allocated_bytes.all.peak")
    seen["memory"].append([stats[name] for name in names])


def new_model():
    block = nn.TransformerEncoderLayer(WIDTH, 4, WIDTH, 0.1, batch_first=True)
    return nn.Sequential(nn.Embedding(1000, WIDTH), block, nn.Linear(WIDTH, 1000)).npu()


def train(model):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        tokens = torch.randint(1000, (1, TOKENS)).npu()
        loss = nn.functional.cross_entropy(model(tokens)[0], tokens[0])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach()
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        seen["loss"] = mean.item()  # reads the loss
    note_memory()


def pass_along():
    """Send an activation and its real metadata in one batch, as a pipeline does."""
    sent = [torch.randn(TOKENS, WIDTH).npu(), torch.tensor([rank, TOKENS]).npu()]
    received = list(map(torch.empty_like, sent))
    sends = [dist.P2POp(dist.isend, tensor, 1 - rank) for tensor in sent]
    receives = [dist.P2POp(dist.irecv, tensor, 1 - rank) for tensor in received]
    for work in dist.batch_isend_irecv(sends + receives if rank else receives + sends):
        work.wait()
    seen["metadata"] = received[1].tolist()
    objects = [None, None]
    dist.all_gather_object(objects, bytes([rank]) * 500_000)
    overflowed = torch.randn(4 * TOKENS, WIDTH).npu().isnan()
    dist.broadcast(overflowed, 0)
    seen["overflowed"] = overflowed.any().item()
    parts = [torch.empty(40_000).npu() for _ in range(2)]
    dist.all_gather(parts, torch.full((40_000,), rank + 2.0).npu())
    seen["gathered"] = [part[-1].item() for part in parts]
    order = (torch.arange(100_000) * (1 - rank)).npu()
    dist.broadcast(order, 0)
    seen["order"] = order[-1].item()
    seen["objects"] = [sum(data) for data in objects]
    note_memory()


def route():
    """Exchange the counts of a router's choices, and then the tokens themselves."""
    hidden = torch.randn(4 * TOKENS, WIDTH).npu()
    chosen = (hidden @ torch.randn(WIDTH, EXPERTS).npu()).argmax(-1)
    counts = chosen.bincount(minlength=EXPERTS)
    incoming = torch.empty_like(counts)
    dist.all_to_all_single(incoming, counts)
    seen["experts"] = counts.tolist()
    sends, receives = (part.view(2, -1).sum(1).tolist() for part in (counts, incoming))
    arrived = hidden.new_empty(sum(receives), WIDTH)
    dist.all_to_all_single(arrived, hidden[chosen.argsort()], receives, sends)


train(nn.parallel.DistributedDataParallel(new_model()))
train(fully_shard(new_model(), mesh=init_device_mesh("npu", (2,))))
pass_along()
route()
os.write(1, f"{json.dumps({'rank': rank, **seen})}\n".encode())
dist.destroy_process_group()
