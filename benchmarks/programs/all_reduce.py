"""Prints the microseconds of each all-reduce: `all_reduce.py BACKEND NAME:REPEATS...`."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist

RANK, RANKS, BACKEND = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), sys.argv[1]
DEVICE = "npu" if BACKEND == "hccl" else "cpu"
ELEMENTS = {"queued": 256, "small": 256, "large": 4 << 20}


def microseconds_of_calls(name, repeats):
    """Read each result back, or if the calls are queued only the last, within the last's time."""
    tensor = torch.full((ELEMENTS[name],), float(RANK), device=DEVICE)
    first, times = tensor[0], []
    dist.barrier()
    for left in reversed(range(repeats)):
        began = time.perf_counter()
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        if name != "queued" or not left:
            assert first.item() == RANKS - 1
        times.append(1e6 * (time.perf_counter() - began))
    assert tensor.eq(RANKS - 1).all()
    # A repeated maximum changes nothing, so one more round shows that data still moves.
    dist.all_reduce(tensor.fill_(-1 - RANK), dist.ReduceOp.MAX)
    assert tensor.eq(-1).all()
    return times


if BACKEND == "hccl":
    torch.npu.set_device(RANK)
dist.init_process_group(BACKEND)
results = {}
for name, repeats in (word.split(":") for word in sys.argv[2:]):
    microseconds_of_calls(name, 3)
    results[name] = microseconds_of_calls(name, int(repeats))
if RANK == 0:
    print(json.dumps(results))
dist.destroy_process_group()
