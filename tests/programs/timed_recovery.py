"""Tensor and data parallel training whose recovery takes times that a test can know.

With "in-place" a monitor notices a fault, and every rank goes back to a copy of its own state.
With "busy" each step and the recovery also keep the CPU busy for a while.
"""

import copy
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import torch_npu

PATIENCE, PAUSE, STEPS, WIDTH = 45, 0.25, 4, 2048
DEVICE = int(torch.distributed.get_node_local_rank())


def keep_busy():
    deadline = time.monotonic() + (0.1 if "busy" in sys.argv else 0)
    while time.monotonic() < deadline:
        pass


def train(first):
    for step in range(first, STEPS):
        optimizer.zero_grad()
        outputs = model(torch.randn(4096, WIDTH, device="npu"))
        dist.all_reduce(outputs.detach(), group=mesh.get_group("tp"))
        outputs.square().mean().backward()
        keep_busy()
        dist.all_reduce(model.weight.grad, group=mesh.get_group("dp"))
        torch.npu.synchronize()
        copies[step] = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        torch.npu.synchronize()
        optimizer.step()


def monitor():
    torch.npu.set_device(DEVICE)
    if not is_done.wait(PATIENCE):
        torch_npu.npu.stop_device(DEVICE)


def recover():
    """Restart the device, and return the step to go on from."""
    watcher.join()
    dist.barrier(on_host)
    time.sleep(PAUSE)
    keep_busy()
    dist.reinit_process_group(None, rebuild_link=False)
    torch_npu.npu.restart_device(DEVICE)
    latest = torch.tensor(max(copies))
    dist.all_reduce(latest, dist.ReduceOp.MIN, on_host)
    weights, state = copies[int(latest)]
    model.load_state_dict(weights)
    if "forgetful" not in sys.argv:
        optimizer.load_state_dict(state)
    return int(latest)


torch.npu.set_device(DEVICE)
dist.init_process_group("hccl")
on_host = dist.new_group(backend="gloo") if "in-place" in sys.argv else None
mesh = init_device_mesh("npu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
torch.manual_seed(0)
model = torch.nn.Linear(WIDTH, WIDTH, bias=False).npu()
optimizer = torch.optim.AdamW(model.parameters())
copies, is_done = {}, threading.Event()
watcher = threading.Thread(target=monitor, daemon=True)
if on_host is not None:
    watcher.start()
try:
    train(0)
except RuntimeError as error:
    if "FORCE STOP" not in str(error):
        raise
    train(recover())
torch.npu.synchronize()
is_done.set()
dist.destroy_process_group()
