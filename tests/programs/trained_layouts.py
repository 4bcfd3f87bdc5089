"""One small language model in many layouts, each of which trains it on the same global batch."""

import os
import sys

import torch
import torch.distributed as dist
from layouts import RANK, RANKS, own_group
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_npu  # noqa: F401

VOCABULARY, WIDTH, LENGTH, GLOBAL_BATCH = 2048, 256, 64, 32


class Decoder(nn.Module):
    """Looks up positions before its tokens, and the tokens again after its layers."""

    def __init__(self):
        super().__init__()
        self.positions, self.tokens = nn.Embedding(LENGTH, WIDTH), nn.Embedding(VOCABULARY, WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, tokens):
        x = self.positions(torch.arange(LENGTH, device="npu")[None]) + self.tokens(tokens)
        return self.down(self.up(x)) + self.tokens(tokens)


def batch(rows):
    return torch.randint(VOCABULARY, (rows, LENGTH), device="npu")


def train(model, replicas=RANKS, optimizer=None):
    """Make steps of two micro-batches, with an evaluation in each."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), foreach=False)
    for _ in range(3):
        with torch.no_grad():
            model(batch(3))
        for _ in range(2):
            model(tokens=batch(GLOBAL_BATCH // replicas // 2)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def zero_1():
    """The model is compiled, and has fewer parameters than ranks to hold their state."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(torch.compile(Decoder().npu(), backend="eager"))
    train(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW))


def hsdp_and_tensor():
    """The embeddings are whole on both ranks of a tensor-parallel group."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    names = ("replicas", "shards", "tensor")
    mesh = init_device_mesh("npu", (2, RANKS // 4, 2), mesh_dim_names=names)
    styles = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(Decoder().npu(), mesh["tensor"], styles)
    train(fully_shard(model, mesh=mesh["replicas", "shards"]), replicas=RANKS // 2)


def pipeline():
    """Two stages under torch's own schedule. Each rank keeps the whole model beside its stage."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    half, whole = RANKS // 2, Decoder()
    stages, replicas, is_first = own_group(half, 2), own_group(1, half), half > RANK
    part = nn.Sequential(*([whole.tokens] if is_first else [whole.up, whole.down])).npu()
    stage = PipelineStage(part, RANK // half, 2, torch.device("npu"), group=stages)
    schedule = Schedule1F1B(stage, 2, loss_fn=lambda result, _: result.sum())
    optimizer = torch.optim.AdamW(part.parameters())
    for _ in range(3):
        tokens = batch(GLOBAL_BATCH // half)
        if is_first:
            schedule.step(tokens)
        else:
            schedule.step(target=tokens)
        for parameter in part.parameters():
            dist.all_reduce(parameter.grad, group=replicas)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
