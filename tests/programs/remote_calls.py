"""RPC on the NPU_TENSORPIPE backend, between two ranks."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
from rank_kit import RANK, main, raises, say
from torch.distributed import rpc
from torch.distributed.nn import RemoteModule

import torch_npu
from torch_npu.distributed.rpc.options import NPUTensorPipeRpcBackendOptions

KEPT = {}
OTHER = f"worker{1 - RANK}"


def start(folder, name, maps, size=2, **options):
    """Start RPC, with `maps` as the device map from rank 0 to rank 1."""
    given = NPUTensorPipeRpcBackendOptions(
        init_method=f"file://{folder}/{name}", num_worker_threads=4, **options
    )
    if maps and RANK == 0:
        given.set_device_map(OTHER, maps)
    rpc.init_rpc(f"worker{RANK}", rpc.BackendType.NPU_TENSORPIPE, RANK, size, given)


def where(value):
    """Return a value with each tensor replaced by the name of its device."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: str(t.device), value)


def echo(value):
    value["views"][0].data.mul_(2)
    return where(value), value


def on(device):
    """Return a tensor on that device."""
    return torch.ones(1, device=device)


def own_rref():
    return rpc.RRef([on("npu:3")])


def fetch(reference):
    return where(reference.local_value())


@rpc.functions.async_execution
def later(tensor):
    future = torch.futures.Future()
    future.set_result(tensor + 1)
    return future


@torch.jit.script
def scripted(tensor: torch.Tensor) -> torch.Tensor:
    return tensor + 1


def call_back():
    with raises("Request device mapping is not available for destination worker0, but found"):
        rpc.rpc_sync("worker0", where, (on("npu:3"),))
    with raises("Response device mapping is not available for destination worker1, but found"):
        rpc.rpc_sync("worker0", on, ("npu:0",))


def through_the_device(tensor):
    return (tensor.to("npu:3") * 2).cpu()


def tensors():
    torch.npu.config.allow_internal_format = True
    whole = torch_npu.npu_format_cast(torch.arange(6.0).view(2, 3).npu(), 29)
    value = {"views": [whole, whole[1, 1:]], "others": (torch.nn.Parameter(on(1)), on("cpu"))}
    seen, back = rpc.rpc_sync(OTHER, echo, (value,))
    assert seen == {"views": ["npu:3"] * 2, "others": ("npu:2", "cpu")}
    assert where(back) == where(value)
    assert back["views"][1].tolist() == [8, 10]
    assert whole[1, 1].item() == 4
    assert torch_npu.get_npu_format(back["views"][0]) == 2
    assert type(back["others"][0]) is torch.nn.Parameter
    total = rpc.rpc_async(OTHER, torch.add, (on(0), on(0)), {"alpha": 2}).wait()
    assert total.item() == 3
    assert where(total) == "npu:0"
    assert rpc.rpc_sync(OTHER, later, (on(1),)).item() == 2
    assert rpc.rpc_sync(OTHER, scripted, (on("cpu"),)).item() == 2

    reference = rpc.remote(OTHER, torch.mul, (on(1), 5))
    assert rpc.rpc_sync(OTHER, fetch, (reference,)) == "npu:2"
    assert where(reference.to_here()) == "npu:1"
    assert reference.rpc_sync().sum().item() == 5
    assert where(rpc.rpc_sync(OTHER, own_rref).to_here()) == ["npu:0"]
    module = RemoteModule(f"{OTHER}/npu:3", torch.nn.Linear, (1, 2))
    assert where(module(on(0))) == "npu:0"

    with raises(r"only supports CPU .* Request .* for device npu:4 but received.*ERR02001"):
        rpc.rpc_async(OTHER, where, (on(4),))
    for attempt in (lambda: rpc.rpc_sync(OTHER, on, (4,)), rpc.remote(OTHER, on, (4,)).to_here):
        with raises("Response device mapping .* for device npu:4"):
            attempt()
    rpc.rpc_sync(OTHER, call_back)
    with raises("TorchScript function with NPU tensors is not emulated"):
        rpc.rpc_sync(OTHER, scripted, (on(0),))
    with raises("RPC ran for more than set timeout"):
        rpc.rpc_sync(OTHER, time.sleep, (0.3,), timeout=0.05)


def gradients():
    with dist_autograd.context() as context:
        leaf = on("cpu").requires_grad_()
        dist_autograd.backward(context, [rpc.rpc_sync(OTHER, torch.mul, (leaf, 3)).sum()])
        assert dist_autograd.get_gradients(context)[leaf].item() == 3
    with dist_autograd.context() as context:
        dist_autograd.backward(context, [rpc.rpc_sync(OTHER, through_the_device, (leaf,)).sum()])
        assert dist_autograd.get_gradients(context)[leaf].item() == 2
    with dist_autograd.context(), raises("distributed autograd .* not emulated"):
        rpc.rpc_sync(OTHER, torch.Tensor.to, (leaf, "npu:3"))


def stopped():
    kept = rpc.remote(OTHER, on, (3,))
    kept.to_here()
    assert rpc.rpc_sync(OTHER, torch.npu.stop_device, (3,)) == 0
    for attempt in (
        lambda: rpc.rpc_sync(OTHER, where, (on(0),)),
        lambda: rpc.rpc_sync(OTHER, on, (3,)),
        lambda: rpc.remote(OTHER, later, (on(0),)).to_here(),
        kept.to_here,
    ):
        with raises("FORCE STOP"):
            attempt()
    assert rpc.rpc_sync(OTHER, where, (on(1),)) == "npu:2"
    rpc.rpc_sync(OTHER, torch.npu.restart_device, (3,))
    assert rpc.rpc_sync(OTHER, torch.neg, (on(0),)).item() == -kept.to_here().item() == -1


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def joins_later(folder):
    """Have rank 0 join a dynamic group, which has no size, after rank 1 has started it."""
    done = Path(folder, "done")
    if RANK == 0:
        while not Path(folder, "up").exists():
            time.sleep(0.02)
    start(folder, "dynamic", {0: 1}, size=None)
    Path(folder, "up").touch()
    if RANK == 0:
        assert rpc.rpc_sync(OTHER, where, (on(0),)) == "npu:1"
        rpc.shutdown()
        done.touch()
        return
    while not done.exists():
        time.sleep(0.02)
    rpc.shutdown()


def reduce_later():
    dist.all_reduce(KEPT.setdefault("tensor", on(3)))


def beside_a_collective():
    dist.all_reduce(KEPT.setdefault("tensor", on(3 * RANK)))  # connects
    if RANK == 0:
        rpc.rpc_sync(OTHER, reduce_later, timeout=20)
        assert rpc.rpc_sync(OTHER, torch.neg, (on(0),), timeout=20).item() == -1
        dist.all_reduce(KEPT["tensor"])
        assert KEPT["tensor"].item() == 4


def everything(folder):
    with raises("worker0 has target devices with invalid indices", ValueError):
        start(folder, "bad", {0: 8})
    dist.init_process_group("hccl")
    start(folder, "good", {0: 3, 1: 2})
    beside_a_collective()
    if RANK == 0:
        gradients()
        tensors()
        stopped()
    rpc.shutdown()
    joins_later(folder)


def killed_peer(folder):
    start(folder, "last", {"cpu": 1})
    if RANK:
        time.sleep(100)
    assert rpc.rpc_sync(OTHER, where, (on("cpu"),)) == "npu:1"
    assert where(rpc.rpc_sync(OTHER, on, (1,))) == "cpu"
    began = time.monotonic()
    for function in (die, int):
        with raises("EOF|ECONNRE|EPIPE|pipe closed"):
            rpc.rpc_sync(OTHER, function)
    assert time.monotonic() - began < 10
    rpc.shutdown(graceful=False)
    say("done")


if __name__ == "__main__":
    main(globals())
