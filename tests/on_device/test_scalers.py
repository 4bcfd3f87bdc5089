"""torch_npu's two scalers of the loss."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import torch_npu
from torch_npu.npu.amp import GradScaler
from torch_npu.optim import NpuFusedSGD


def weight(dtype=torch.float32, device="npu"):
    return torch.ones(2, dtype=dtype, device=device, requires_grad=True)


def iterate(scaler, optimizer, loss):
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


@pytest.fixture
def world():
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_fsdps_scaler_is_torch_npus():
    assert ShardedGradScaler is torch_npu._ShardedGradScaler
    assert isinstance(ShardedGradScaler(), GradScaler)
    assert ShardedGradScaler().is_enabled()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("device", ["npu", "cpu"])
def test_the_sharded_scaler_skips_an_overflow_and_grows_again(world, device, dtype, capsys):
    shard, scaler = weight(dtype, device), ShardedGradScaler(init_scale=8, growth_interval=1)
    optimizer = torch.optim.SGD([shard], lr=1)
    iterate(scaler, optimizer, shard.sum().npu() * torch.inf)
    assert shard.tolist() == [1, 1]
    assert scaler.get_scale() == 4
    assert capsys.readouterr().out == "Gradient overflow. Skipping step\n"
    iterate(scaler, optimizer, shard.sum().npu() / 2)
    assert shard.tolist() == [0.5, 0.5]
    assert scaler.get_scale() == 8


def test_the_sharded_scaler_needs_a_group_and_a_step_before_an_update():
    shard, scaler = weight(torch.float16), ShardedGradScaler(init_scale=2)
    loss = scaler.scale(shard.sum())
    assert loss.dtype is torch.float16
    with pytest.raises(RuntimeError, match="No inf checks were recorded prior to update"):
        scaler.update()
    with pytest.raises(ValueError, match="process group has not been initialized"):
        scaler.unscale_(torch.optim.SGD([shard]))


def test_a_fused_optimizers_float16_buffer_is_unscaled():
    half, scaler = weight(torch.float16), GradScaler(4, growth_interval=1)
    optimizer = NpuFusedSGD([half], lr=1)
    iterate(scaler, optimizer, half.sum() / 2)
    assert half.tolist() == [0.5, 0.5]
    iterate(scaler, optimizer, half.sum() * torch.inf)
    assert half.tolist() == [0.5, 0.5]


def test_another_optimizers_float16_gradients_are_refused():
    half = weight(torch.float16)
    with pytest.raises(TypeError, match="Attempting to unscale FP16 gradients"):
        iterate(GradScaler(4), torch.optim.SGD([half]), half.sum())


@pytest.mark.parametrize("kind", [GradScaler, ShardedGradScaler])
def test_torchs_fused_optimizers_refuse_the_scaler_that_they_are_handed(kind):
    param = weight()
    with pytest.raises(TypeError, match="unexpected keyword argument 'grad_scaler'"):
        iterate(kind(), torch.optim.AdamW([param], fused=True), param.sum())


def test_each_change_of_the_scale_is_printed(capsys):
    param, scaler = weight(), GradScaler(4, growth_interval=1)
    optimizer = torch.optim.SGD([param])
    iterate(scaler, optimizer, param.sum())
    iterate(scaler, optimizer, param.sum() * torch.inf)
    assert capsys.readouterr().out.splitlines() == [
        "Loss scaler increasing loss scale to 8.0",
        "Gradient overflow. Skipping step",
        "Loss scaler reducing loss scale to 4.0",
    ]


def test_an_optimizer_with_no_gradients_and_an_update_with_no_step_pass():
    scaler = GradScaler(4, growth_interval=2)
    iterate(scaler, torch.optim.SGD([weight()]), weight().sum())
    scaler.update()
    assert scaler.get_scale() == 8


def test_bad_arguments_get_torch_npus_errors():
    with pytest.raises(ValueError, match="growth factor must be > 1"):
        GradScaler(growth_factor=1)
    scaler = GradScaler()
    with pytest.raises(ValueError, match="Device type of outputs should be npu"):
        scaler.scale(torch.ones(1))
    with pytest.raises(TypeError, match="must be a Tensor or an iterable"):
        scaler.scale(1.0)
    scaler.scale(weight())
    with pytest.raises(TypeError, match="new_scale should be a float"):
        scaler.update(2)
    scaler.update(2.0)
    assert scaler.get_scale() == 2
    with pytest.raises(KeyError, match="dynamic"):
        scaler.load_state_dict(torch.amp.GradScaler("cpu").state_dict())
