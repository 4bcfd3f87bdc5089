"""Jobs whose step has many backward passes. The argument names the job."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_npu  # noqa: F401

WIDTH, TOKENS, PASSES, STEPS = 2048, 4096, 48, 3


class Recomputed(nn.Linear):
    def forward(self, given):
        return checkpoint(super().forward, given, use_reentrant=True)


def layers(is_first=True, middle=nn.Linear):
    first = nn.Embedding(WIDTH, WIDTH) if is_first else nn.Linear(WIDTH, WIDTH)
    return nn.Sequential(first, middle(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)).npu()


def tokens(rows=1):
    return torch.zeros(rows, TOKENS, dtype=torch.int64, device="npu")


def accumulating(rank, is_sharded=False, late_bytes=0, warms_up=False):
    model = layers(middle=Recomputed)
    if is_sharded:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    first, *others = model.parameters()
    optimizers = torch.optim.AdamW([first]), torch.optim.AdamW(others)
    if warms_up:
        model(tokens()).sum().backward()
        for optimizer in optimizers:
            optimizer.zero_grad()
    for _ in range(STEPS):
        for _ in range(PASSES):
            model(tokens()).sum().backward()
        torch.empty(late_bytes if rank else 0, dtype=torch.uint8, device="npu")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def pipeline(rank, schedule_name):
    from torch.distributed import pipelining

    model = layers(is_first=rank == 0)
    device = torch.device("npu", torch.npu.current_device())
    stage = pipelining.PipelineStage(model, rank, dist.get_world_size(), device)
    schedule = getattr(pipelining, schedule_name)(stage, PASSES, lambda output, _: output.sum())
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(STEPS):
        if rank == 0:
            schedule.step(tokens(PASSES))
        else:
            schedule.step(target=tokens(PASSES))
        optimizer.step()
        optimizer.zero_grad()


JOBS = {
    "ddp": accumulating,
    "fsdp": lambda rank: accumulating(rank, is_sharded=True),
    "late_peak": lambda rank: accumulating(rank, late_bytes=1 << 30),
    "warm_up": lambda rank: accumulating(rank, warms_up=True),
    "1f1b": lambda rank: pipeline(rank, "Schedule1F1B"),
    "gpipe": lambda rank: pipeline(rank, "ScheduleGPipe"),
}

if __name__ == "__main__":
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    JOBS[sys.argv[1]](dist.get_rank())
