import copy
import gc

import pytest
import torch
from torch.testing import assert_close

from torch_npu import optim
from torch_npu.utils import is_combined_tensor_valid

DECAY = {"lr": 0.05, "weight_decay": 0.1}


def trained(make, steps=4, **options):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(3, 2).npu(), torch.randn(5, 3).npu()
    optimizer = make(model.parameters(), **options)
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()
    return model, optimizer


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("Adam", {}),
        ("AdamW", {"amsgrad": True}),
        ("Adadelta", {}),
        ("RMSprop", {"momentum": 0.5, "centered": True}),
    ],
)
def test_it_steps_as_torchs_does(name, options):
    kinds = getattr(optim, f"NpuFused{name}"), getattr(torch.optim, name)
    assert_close(*(trained(kind, **DECAY, **options)[0].state_dict() for kind in kinds))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        # From weights of [[3, 4]] and a gradient of [[4, -3]], which is at right angles to them.
        ("Lamb", {}, [3 - 0.5 / 2**0.5, 4 + 0.5 / 2**0.5]),
        ("AdamP", {}, [3 - 0.112, 4 + 0.084]),
        ("BertAdam", {"weight_decay": 0}, [3 - 0.1**0.5, 4 + 0.1**0.5]),
        ("RMSpropTF", {}, [3 - 0.4 / 2.5**0.5, 4 + 0.3 / 1.8**0.5]),
    ],
)
def test_the_first_step_of_those_that_torch_lacks(name, options, expected):
    weights = torch.tensor([[3.0, 4.0]]).npu()
    weights.grad = torch.tensor([[4.0, -3.0]]).npu()
    getattr(optim, f"NpuFused{name}")([weights], lr=0.1, **options).step()
    assert weights[0].tolist() == pytest.approx(expected, abs=1e-4)


def test_parameters_and_gradients_move_into_flat_buffers():
    model, optimizer = trained(optim.NpuFusedAdamW)
    assert is_combined_tensor_valid(optimizer.get_combined_params()[0], list(model.parameters()))
    assert_close(optimizer.combined_params_indexed_by_group[0][0][6:], model.bias.data)
    assert_close(copy.deepcopy(model).state_dict(), model.state_dict())
    assert optimizer.clip_grad_norm_fused_(0.01) > 0.01
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert norm.item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "options", "lasting", "temporaries"),
    [
        ("AdamW", {}, 2, 2),
        ("Adam", {"weight_decay": 0.1}, 2, 3),
        ("SGD", {"momentum": 0.9}, 1, 0),
        ("Adadelta", {}, 2, 2),
        ("RMSprop", {}, 1, 1),
        ("RMSpropTF", {}, 1, 2),
        ("Lamb", {}, 5, 2),
        ("BertAdam", {}, 2, 2),
    ],
)
def test_a_step_takes_whole_flat_buffers(name, options, lasting, temporaries):
    params = [torch.ones(2048, device="npu") for _ in range(32)]
    for param in params:
        param.grad = torch.ones_like(param)
    flat_bytes = sum(param.nbytes for param in params)
    optimizer = getattr(optim, f"NpuFused{name}")(params, lr=0.1, **options)
    optimizer.zero_grad()
    gc.collect()
    before = torch.npu.memory_stats()["requested_bytes.all.current"]
    optimizer.step()
    torch.npu.reset_peak_memory_stats()
    optimizer.step()
    stats = torch.npu.memory_stats()
    at_rest, peak = stats["requested_bytes.all.current"], stats["requested_bytes.all.peak"]
    assert round((at_rest - before) / flat_bytes) == lasting
    assert round((peak - at_rest) / flat_bytes) == temporaries


@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_it_goes_on_from_a_state_that_was_loaded_before_its_first_step(name, options):
    kind = getattr(optim, f"NpuFused{name}")
    model, optimizer = trained(kind, **DECAY, **options)
    twin = copy.deepcopy(model)
    resumed = kind(twin.parameters(), **DECAY, **options)
    resumed.load_state_dict(optimizer.state_dict())
    for own, other in zip(twin.parameters(), model.parameters(), strict=True):
        own.grad = other.grad.clone()
    resumed.step()
    optimizer.step()
    assert_close(twin.state_dict(), model.state_dict())
    assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"])


def test_a_replaced_gradient_is_not_seen_as_on_hardware():
    model, optimizer = trained(optim.NpuFusedSGD, lr=1)
    expected = model.bias - model.bias.grad
    model.bias.grad = torch.zeros_like(model.bias)
    with pytest.warns(UserWarning, match="NpuFusedSGD steps with stale gradients"):
        optimizer.step()
    assert_close(model.bias, expected)


def test_what_it_refuses():
    model, optimizer = trained(optim.NpuFusedAdam)
    with pytest.raises(ValueError, match="set_to_none is not supported"):
        optimizer.zero_grad(set_to_none=True)
    with pytest.raises(ValueError, match="Invalid beta parameter at index 1"):
        optim.NpuFusedAdam(model.parameters(), betas=(0.9, 1))
    with pytest.raises(TypeError, match="either float32 or float16"):
        optim.NpuFusedAdam(model.bfloat16().parameters()).step()
