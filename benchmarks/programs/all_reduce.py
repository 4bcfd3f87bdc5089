"""hccl beside gloo, in turns within the same processes: `all_reduce.py NAME:REPEATS...`."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist

RANK, RANKS, ROUNDS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), 5
SIZES = {"small": 256, "read back": 256, "large": 4 << 20}


def microseconds_each(name, repeats, device, group):
    tensor = torch.full((SIZES[name],), float(RANK), device=device)
    first = tensor[0]
    dist.barrier(group)
    began = time.perf_counter()
    for _ in range(repeats):
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
        assert name != "read back" or first.item() == RANKS - 1
    first.item()
    seconds = time.perf_counter() - began
    assert tensor.eq(RANKS - 1).all()
    # A repeated maximum changes nothing, so one more round shows that data still moves.
    dist.all_reduce(tensor.fill_(-1 - RANK), dist.ReduceOp.MAX, group)
    assert tensor.eq(-1).all()
    return 1e6 * seconds / repeats


torch.npu.set_device(RANK)
dist.init_process_group("hccl")
sides = [("npu", None)]
if "alone" not in sys.argv:
    sides.append(("cpu", dist.new_group(backend="gloo")))
results = {}
for name, repeats in (word.split(":") for word in sys.argv[1:] if ":" in word):
    _, *rounds = (
        [microseconds_each(name, int(repeats), *side) for side in sides] for _ in range(1 + ROUNDS)
    )
    results[name] = list(zip(*rounds, strict=True))
if RANK == 0:
    print(json.dumps(results))
dist.destroy_process_group()
