"""Makes one call after each of a series of marks, so that the log gives each call's times."""

import sys

import torch
import torch.distributed as dist
from operator_cases import CASES

import torch_npu


def mark(name):
    torch_npu.npu.mstx.mark(name)


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="npu")


def chain(x, weight):
    for _ in range(20):
        x = (x @ weight).relu_()


def each_kind_of_op():
    x, weight, small = half(4096, 4096), half(4096, 4096), torch.ones(4, device="npu")
    many = [half(1024, 1024) for _ in range(30)]
    on_host = torch.empty(4096, 4096, dtype=torch.bfloat16)
    pinned = on_host.pin_memory()
    offloaded = torch.nn.Parameter(torch.empty(1 << 26))
    offloaded.grad = torch.empty(1 << 26)
    optimizer = torch.optim.SGD([offloaded])
    calls = {
        "matmul": lambda: x @ weight,
        "relu": x.relu,
        "view": lambda: x.view(-1).unsqueeze(0),
        "item": small[0].item,
        "nonzero": small.nonzero,
        "blocking download": x.cpu,
        "pinned download": lambda: pinned.copy_(x, non_blocking=True),
        "pinned upload": lambda: x.copy_(pinned, non_blocking=True),
        "pageable upload": lambda: x.copy_(on_host, non_blocking=True),
        "foreach": lambda: torch._foreach_mul_(many, 2),
        "loop": lambda: [tensor.mul_(2) for tensor in many],
        "fallback": x.lgamma,
        "step on the host": optimizer.step,
        "chain": lambda: chain(x, weight),
    }
    for name, call in calls.items():
        mark(name)
        call()
        mark("between")
        torch.npu.synchronize()
    for name, case in CASES.items():
        inputs = case.inputs("npu")
        mark(f"fused {name}")
        found, _ = case.function(torch_npu, *inputs)
        outputs = found if isinstance(found, list | tuple) else [found]
        if sums := [output.sum() for output in outputs if getattr(output, "requires_grad", False)]:
            torch.autograd.backward(sums)
        mark("between")


def behind_a_collective():
    """Rank 0 has to queue its ops, since rank 1 joins the collective only once they are issued."""
    dist.init_process_group("hccl")
    torch.npu.set_device(dist.get_rank())
    x, weight, on_host = half(4096, 4096), half(4096, 4096), dist.new_group(backend="gloo")
    dist.all_reduce(x)
    name = dist.group.WORLD._get_backend(x.device).get_hccl_comm_name(dist.get_rank())
    if dist.get_rank() == 0:
        dist.all_reduce(x)
    mark("chain")
    chain(x, weight)
    mark("between")
    dist.barrier(on_host)
    if dist.get_rank() == 1:
        dist.all_reduce(x)
    mark("matmul")
    x @ weight
    mark("matmul with a collective")
    torch_npu.npu_mm_reduce_scatter_base(x, weight, name, 2)


globals()[sys.argv[1]]()
