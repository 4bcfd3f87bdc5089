"""Training that survives a dead rank by starting again from its last checkpoint.

npu-async run --nproc 2 --max-restarts 1 --fault kill:rank=1,step=4 docs/examples/checkpoint.py DIR
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import torch_npu  # noqa: F401

rank, folder = int(os.environ["RANK"]), Path(sys.argv[1])
torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
torch.manual_seed(rank)
layers = torch.nn.Linear(8, 32), torch.nn.Dropout(0.2), torch.nn.Linear(32, 1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).npu())
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

first = 0
if (folder / "latest.pt").exists():
    saved = torch.load(folder / "latest.pt", map_location="cpu")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.npu.set_rng_state(saved["rng"][rank])  # dropout draws from the device's generator
    first = saved["step"]

for step in range(first, 6):
    inputs = torch.randn(16, 8, generator=torch.Generator().manual_seed(100 * rank + step)).npu()
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), inputs[:, :1]).backward()
    optimizer.step()
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, torch.npu.get_rng_state())
    if rank == 0:
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        folder.mkdir(parents=True, exist_ok=True)
        torch.save({**saved, "rng": states, "step": step + 1}, folder / "next.pt")
        (folder / "next.pt").replace(folder / "latest.pt")

if rank == 0:
    print("sum of weights:", sum(weight.sum().item() for weight in model.parameters()))
dist.destroy_process_group()
