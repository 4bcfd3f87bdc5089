"""Tensors on the device, and where it differs from the CPU."""

import copy
import io
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_npu
from npu_async.dropin.native import rules


@pytest.fixture(autouse=True)
def warn_again(monkeypatch):
    monkeypatch.setattr(rules, "_warned", set())


def test_importing_torch_brings_up_the_device():
    import torch.npu.amp

    assert torch.npu is torch_npu.npu
    assert torch.npu.amp is torch_npu.npu.amp
    assert torch.accelerator.current_accelerator().type == "npu"
    assert torch.accelerator.device_count() == torch.npu.device_count() == 8
    assert torch.get_device_module() is torch.npu


# torch 2.10 warns of any gradient that comes from another device's stream.
@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
@pytest.mark.parametrize("index", [0, 7])
def test_backward_on_any_device(index, either_way):
    weight = torch.tensor([1.0, 2.0], device=f"npu:{index}", requires_grad=True)
    weight.to("npu:3").square().sum().backward()
    assert weight.grad.device == weight.device
    assert weight.grad.tolist() == [2, 4]
    assert repr(weight.grad) == f"tensor([2., 4.], device='npu:{index}')"


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(8, 4, 2, bidirectional=True),
        lambda: nn.GRU(8, 4),
        lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0),
        lambda: nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2)),
    ],
)
def test_modules_train_as_on_the_cpu(make, either_way):
    torch.manual_seed(0)
    model, data = make(), torch.randn(5, 3, 8)
    results = []
    for device in ("cpu", "npu"):
        moved = copy.deepcopy(model).to(device)
        optimizer = torch.optim.SGD(moved.parameters(), lr=0.1, fused=True)
        output = moved(data.to(device))
        (output[0] if isinstance(output, tuple) else output).sin().sum().backward()
        optimizer.step()
        results.append({key: value.cpu() for key, value in moved.state_dict().items()})
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:CAUTION")
def test_an_encoder_in_eval_mode_takes_a_padding_mask():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, data = nn.TransformerEncoder(layer, 1).eval(), torch.randn(1, 3, 8)
    mask = torch.tensor([[False, False, True]])
    expected = model(data, src_key_padding_mask=mask).detach()
    with torch.no_grad():
        got = model.npu()(data.npu(), src_key_padding_mask=mask.npu())
    torch.testing.assert_close(got.cpu(), expected)


def test_a_new_thread_starts_on_device_0():
    seen = []
    with torch.npu.device(1):
        thread = threading.Thread(target=lambda: seen.append(torch.ones(1, device="npu").device))
        thread.start()
        thread.join()
        seen.append(torch.ones(1).npu().device)
    assert list(map(str, seen)) == ["npu:0", "npu:1"]


def test_a_cast_to_double_gives_float_but_a_move_keeps_it():
    with pytest.warns(UserWarning, match="Device do not support double dtype now"):
        assert torch.ones(1).npu().half().double().dtype is torch.float32
    assert torch.ones(1).npu().to("npu", torch.float64).dtype is torch.float64
    assert torch.ones(1).double().npu().dtype is torch.float64


def test_channels_last_is_refused_and_results_are_contiguous():
    image = torch.randn(2, 4, 4, 3).npu().permute(0, 3, 1, 2)
    packed, last = image.contiguous(), {"memory_format": torch.channels_last}
    for text, ask in (
        ("Only contiguous_format", lambda: packed.to(**last)),
        ("NPU contiguous operator", lambda: packed.contiguous(**last)),
        ("creating a npu tensor", lambda: torch.empty(1, 2, 2, 2, device="npu", **last)),
    ):
        with pytest.raises(RuntimeError, match=f"(?s){text}.*ERR01007"):
            ask()
    assert nn.Conv2d(3, 2, 3).npu()(F.pad(image, (1, 1))).is_contiguous()


def test_gelu_takes_the_tanh_form():
    data = torch.linspace(-3, 3, 9)
    assert torch.equal(F.gelu(data.npu()).cpu(), F.gelu(data, approximate="tanh"))


def test_half_precision_that_the_cpu_lacks(either_way):
    data = torch.rand(1, 1, 2, 2, 2).half()
    expected = F.avg_pool3d(data.float(), 2).half()
    torch.testing.assert_close(F.avg_pool3d(data.npu(), 2).cpu(), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled_functions_run_op_by_op():
    with pytest.warns(UserWarning, match="generates no code"):
        assert torch.compile(lambda x: x * 2 + 1)(torch.ones(1).npu()).item() == 3


def test_mixed_devices():
    here = torch.ones(2).npu()
    assert (here + torch.tensor(2.0))[torch.tensor([0])].item() == 3
    with pytest.raises(RuntimeError, match=r"(?s)Expected NPU tensor.*ERR01002"):
        here + torch.ones(2)
    with pytest.raises(RuntimeError, match=r"index is on cpu.*wrapper_NPU__index_select"):
        here.index_select(0, torch.tensor([0]))
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        here + here.to("npu:1")


def test_a_bad_argument_raises_at_the_call(either_way):
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.ones(2, 3).npu() @ torch.ones(2, 3).npu()
    torch.npu.synchronize()


def test_bad_data_in_a_queued_op_raises_later(always_queue):
    torch.ones(2, dtype=torch.int64).npu() // torch.tensor([1, 0]).npu()
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        torch.npu.synchronize()
    assert torch.ones(1).npu().item() == 1


def test_an_operator_with_only_a_cpu_kernel_falls_back(monkeypatch):
    library = torch.library.Library("only_cpu", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: 2 * x, "CPU")
    with pytest.warns(UserWarning, match="CAUTION: The operator 'only_cpu::twice'"):
        assert torch.ops.only_cpu.twice(torch.ones(1).npu()).is_npu
    monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")
    with pytest.raises(RuntimeError, match="CPU fallback is disabled"):
        torch.ops.only_cpu.twice(torch.ones(1).npu())


def test_storage_resizes_saves_and_loads(either_way):
    tensor = torch.arange(4.0, device="npu:2")
    tensor.untyped_storage().resize_(64)
    assert tensor.resize_(100)[:4].tolist() == [0, 1, 2, 3]
    assert torch.UntypedStorage(8, device="npu").nbytes() == 8
    torch.save(tensor[:4], file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert loaded.device == tensor.device
    assert loaded.tolist() == [0, 1, 2, 3]


def test_legacy_tensor_types():
    tensor = torch.npu.HalfTensor([1, 2])
    assert isinstance(tensor, torch.npu.HalfTensor)
    assert tensor.type(torch.npu.IntTensor).type() == "torch.npu.IntTensor"
    assert torch.npu.FloatTensor(2, 3).shape == (2, 3)


def test_each_device_has_its_own_generator(either_way):
    torch.manual_seed(3)
    on_cpu, first = torch.get_rng_state(), torch.rand(8, device="npu:0")
    assert torch.equal(first.cpu(), torch.rand(8, device="npu:1").cpu())
    state = torch.npu.get_rng_state()
    assert state.view(torch.int64).tolist() == [3, 4]
    dropped = F.dropout(torch.ones(200).npu())
    assert not torch.equal(dropped, F.dropout(torch.ones(200).npu()))
    torch.npu.set_rng_state(state)
    assert torch.equal(dropped, F.dropout(torch.ones(200).npu()))
    assert set(dropped.tolist()) == {0, 2}
    assert torch.equal(on_cpu, torch.get_rng_state())
    own = torch.Generator("npu").manual_seed(3)
    assert torch.equal(first, torch.rand(8, device="npu", generator=own))


def test_bad_generator_states_are_refused():
    with pytest.raises(RuntimeError, match="RNG state is wrong size"):
        torch.npu.set_rng_state(torch.zeros(5, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="offset must be a multiple of 4"):
        torch.npu.set_rng_state(torch.tensor([1, 3]).view(torch.uint8))
    with pytest.raises(RuntimeError, match="Expected a 'npu' device type for generator"):
        torch.rand(1, device="npu", generator=torch.Generator())


def test_resuming_dropout_needs_the_devices_generator():
    def train(model, steps):
        for _ in range(steps):
            model.zero_grad()
            checkpoint(model, torch.ones(4, 4).npu(), use_reentrant=False).sum().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        return model[0].weight

    torch.manual_seed(0)
    train(model := nn.Sequential(nn.Linear(4, 16), nn.Dropout()).npu(), 2)
    saved, on_cpu, on_npu = copy.deepcopy(model), torch.get_rng_state(), torch.npu.get_rng_state()
    unbroken = train(model, 2)
    torch.manual_seed(0)
    torch.set_rng_state(on_cpu)
    assert not torch.equal(train(copy.deepcopy(saved), 2), unbroken)
    torch.npu.set_rng_state(on_npu)
    assert torch.equal(train(saved, 2), unbroken)


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
def test_autocast(low):
    layer, data = nn.Linear(4, 4).npu(), torch.rand(4, 4).npu()
    with torch.npu.amp.autocast(dtype=low):
        hidden = layer(data)
        assert [result.dtype for result in (hidden, hidden.relu(), hidden.sum(dtype=low))] == [
            low
        ] * 3
        wide = (
            hidden.exp(),
            hidden**2,
            hidden.softmax(1),
            hidden.addcmul(hidden, data),
            hidden.sum(),
        )
        assert {result.dtype for result in wide} == {torch.float32}
        assert torch.einsum("ij,jk", data, data).dtype is low
        assert F.cross_entropy(hidden, torch.arange(4).npu()).dtype is torch.float32
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype is torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(data, data)
    wide[-1].backward()
    assert layer.weight.grad.dtype is torch.float32


@pytest.mark.filterwarnings("ignore:Device do not support double")
@pytest.mark.parametrize(("dynamic", "left", "scale"), [(True, 0.5, 4), (False, -torch.inf, 8)])
def test_a_dynamic_grad_scaler_skips_an_overflow(dynamic, left, scale):
    weight = nn.Parameter(torch.ones(1).npu())
    optimizer, scaler = (
        torch.optim.SGD([weight], lr=1),
        torch.npu.amp.GradScaler(8, dynamic=dynamic),
    )
    for factor in (float("inf"), 0.5):
        optimizer.zero_grad()
        scaler.scale(weight * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.item() == left
    assert scaler.get_scale() == scale
    assert scaler.state_dict()["dynamic"] is dynamic


def test_histc_takes_integers_as_mixtures_of_experts_need():
    counts = torch.histc(torch.tensor([0, 3, 3, 1], dtype=torch.int32).npu(), 4, 0, 3)
    assert counts.dtype == torch.int32
    assert counts.tolist() == [1, 1, 0, 2]
