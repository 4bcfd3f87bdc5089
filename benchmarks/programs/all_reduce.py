"""hccl beside gloo, in turns within the same two processes."""

import json
import os
import time

import torch
import torch.distributed as dist

RANK, ROUNDS = int(os.environ["RANK"]), 7


def microseconds_each(elements, repeats, device, group):
    tensor = torch.full((elements,), float(RANK), device=device)
    dist.barrier(hosts)
    began = time.perf_counter()
    for _ in range(repeats):
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    tensor[0].item()
    seconds = time.perf_counter() - began
    assert tensor.eq(1).all()
    # A repeated maximum changes nothing, so one more round shows that data still moves.
    dist.all_reduce(tensor.fill_(-1 - RANK), dist.ReduceOp.MAX, group)
    assert tensor.eq(-1).all()
    return 1e6 * seconds / repeats


torch.npu.set_device(RANK)
dist.init_process_group("hccl")
hosts = dist.new_group(backend="gloo")
results = {}
for name, size in {"1 KiB": (256, 200), "16 MiB": (4 << 20, 5)}.items():
    sides = ("npu", None), ("cpu", hosts)
    _, *rounds = ([microseconds_each(*size, *side) for side in sides] for _ in range(1 + ROUNDS))
    results[name] = list(zip(*rounds, strict=True))
if RANK == 0:
    print(json.dumps(results))
dist.destroy_process_group()
