"""PyTorch's own parallel wrappers, on the device with hccl and on the CPU with gloo."""

import torch
import torch.distributed as dist
from rank_kit import RANK, SIZE, join, main, say
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))


def batch(step, device, rank=RANK):
    return torch.randn(8, 8, generator=torch.Generator().manual_seed(10 * step + rank)).to(device)


def trained(model, backward, optimizer=None):
    """Train for four steps, and return the whole weights on the host."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(4):
        optimizer.zero_grad()
        backward(step)
        optimizer.step()
    whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return [weight.detach().cpu() for weight in whole]


def ddp(device, group, hook=None):
    model = nn.parallel.DistributedDataParallel(
        mlp().to(device), process_group=group, bucket_cap_mb=0.0005
    )
    if hook:
        model.register_comm_hook(group, hook)
    return trained(model, lambda step: model(batch(step, device)).square().mean().backward())


def ddp_with_a_hook(device, group):
    return ddp(device, group, allreduce_hook)


def tied(device, group):
    """Train with DDP a model whose embedding and output share their weight."""
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Embedding(10, 8), nn.LayerNorm(8), nn.Linear(8, 10, bias=False))
    inner[2].weight = inner[0].weight
    optimizer = torch.optim.AdamW(inner.parameters(), lr=0.01)  # made before the move
    model = nn.parallel.DistributedDataParallel(inner.to(device), process_group=group)
    assert inner[2].weight is inner[0].weight

    def backward(step):
        tokens = (batch(step, device)[0].abs() * 3).long()
        nn.functional.cross_entropy(model(tokens), tokens.roll(1)).backward()

    return trained(model, backward, optimizer)


def fsdp2(device, group):
    model, mesh = mlp(), DeviceMesh.from_group(group, device.type)
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    # The root moves its inputs to the device itself.
    return trained(model, lambda step: model(batch(step, "cpu")).square().mean().backward())


def dtensor(device, group):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(mlp().to(device), DeviceMesh.from_group(group, device.type), plan)
    return trained(model, lambda step: model(batch(step, device, 0)).square().mean().backward())


def pipeline(device, group):
    part = (mlp()[:2] if RANK == 0 else mlp()[2:]).to(device)
    stage = PipelineStage(part, RANK, SIZE, device, group=group)
    # Both give the same gradients, and 1F1B hangs on torch 2.7's gloo.
    kind = Schedule1F1B if device.type == "npu" else ScheduleGPipe
    schedule = kind(stage, 4, loss_fn=nn.functional.mse_loss)

    def backward(step):
        data = batch(step, device, 0)
        if RANK == 0:
            schedule.step(data)
        else:
            schedule.step(target=data)

    return trained(part, backward)


def synchronized_batch_norm():
    """Compare with plain batch norm over both ranks' data, since the CPU has no other."""
    results = []
    for norm, device, ranks in (
        (nn.BatchNorm1d, "cpu", range(SIZE)),
        (nn.SyncBatchNorm, "npu", [RANK]),
    ):
        model = nn.Sequential(mlp()[0], norm(32), nn.Tanh()).to(device)
        model(torch.cat([batch(0, device, rank) for rank in ranks])).exp().sum().backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        if device == "npu":
            for gradient in gradients:
                dist.all_reduce(gradient)
        results.append([tensor.cpu() for tensor in (*gradients, *model.buffers())])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def compare():
    hosts = join()
    untrained = [parameter.detach() for parameter in mlp().parameters()]
    for program in (ddp, ddp_with_a_hook, tied, fsdp2, dtensor, pipeline):
        # FSDP2 computes what DDP does, and on the CPU torch 2.7's gets other weights.
        expected = (ddp if program is fsdp2 else program)(torch.device("cpu"), hosts)
        torch.testing.assert_close(program(torch.device("npu", RANK), dist.group.WORLD), expected)
        assert not any(torch.equal(new, old) for new in expected for old in untrained)
        say(program.__name__)
    synchronized_batch_norm()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(globals())
