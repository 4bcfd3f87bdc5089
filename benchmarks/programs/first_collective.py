"""Prints when the first collective has ended."""

import os
import sys
import time

import torch
import torch.distributed as dist

rank, backend = int(os.environ["RANK"]), sys.argv[1]
if backend == "hccl":
    torch.npu.set_device(rank)
dist.init_process_group(backend)
tensor = torch.ones(1, device="npu" if backend == "hccl" else "cpu")
dist.all_reduce(tensor)
assert tensor.item() == dist.get_world_size()
os.write(1, f"{time.monotonic()}\n".encode())
dist.destroy_process_group()
