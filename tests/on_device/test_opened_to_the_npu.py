"""Parts of torch and torch_npu that hardware runs, and a plain custom device would refuse."""

import ctypes
import io

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

from npu_async.dropin.native import rules


def test_attention_holds_no_score_matrix(either_way, workspaces_apart):
    torch.manual_seed(0)
    on_host = torch.randn(1, 2, 1024, 8, requires_grad=True)
    query, mask = on_host.detach().npu(6).requires_grad_(), torch.rand(1, 1, 1, 1024) > 0.3
    torch.npu.reset_peak_memory_stats(6)
    before = torch.npu.memory_allocated(6)
    for tensor in (query, on_host):
        attended = scaled_dot_product_attention(tensor, tensor, tensor, mask.to(tensor.device))
        attended.square().sum().backward()
    assert torch.npu.max_memory_allocated(6) - before < 1024 * 1024 * 4
    torch.testing.assert_close(query.grad.cpu(), on_host.grad)


@pytest.mark.filterwarnings("ignore")
def test_flex_attention():
    query = torch.randn(1, 1, 16, 16)
    got = flex_attention(*[query.npu()] * 3)
    torch.testing.assert_close(got.cpu(), scaled_dot_product_attention(query, query, query))


def test_mixed_factors_and_int32_classes(either_way):
    half = torch.eye(2).half().npu()
    assert (half @ half.float()).dtype is torch.float16
    classes = torch.tensor([1], dtype=torch.int32).npu()
    assert torch.nn.functional.one_hot(classes, 2).tolist() == [[0, 1]]
    if "dtype" in torch.ops.aten.mm.overloads():
        assert torch.mm(half, half, out_dtype=torch.float32).dtype is torch.float32


def test_an_op_with_no_kernel_warns_and_runs():
    rules._warned.clear()
    with pytest.warns(UserWarning, match="CAUTION: The operator 'aten::hypot"):
        assert torch.tensor(3.0).npu().hypot(torch.tensor(4.0).npu()) == 5


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_lazy_modules_and_typed_storages():
    assert torch.nn.LazyLinear(3).npu()(torch.ones(1, 2).npu()).shape == (1, 3)
    storage = torch.ones(1).npu()._typed_storage()
    assert isinstance(storage, torch.npu.FloatStorage)
    assert not isinstance(storage, torch.npu.HalfStorage)


def test_an_old_file_heeds_a_dict_for_its_location():
    torch.save(torch.ones(1), file := io.BytesIO(), _use_new_zipfile_serialization=False)
    file.seek(0)
    assert torch.load(file, {"cpu": "npu:0"}, weights_only=False).is_npu


def test_an_external_stream_runs_ops_but_cannot_be_waited_for():
    handle = ctypes.c_void_p()
    assert torch.npu.npurt().npuStreamCreate(ctypes.addressof(handle)) == 0
    with torch.npu.stream(stream := torch.npu.ExternalStream(handle.value)):
        assert torch.ones(2).npu().sum().item() == 2
    with pytest.raises(RuntimeError, match="NPUStream::synchronize"):
        stream.synchronize()


def test_a_sync_can_be_made_an_error():
    tensor = torch.ones(1).npu()
    torch.npu.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing NPU operation"):
            (tensor + 1).item()
    finally:
        torch.npu.set_sync_debug_mode(0)


@pytest.mark.filterwarnings("ignore:Device do not support double")
def test_one_overflow_skips_the_steps_of_later_optimizers_too(capsys):
    scaler, weights = torch.npu.amp.GradScaler(), [torch.ones(1, device="npu") for _ in range(2)]
    optimizers = [torch.optim.SGD([weight.requires_grad_()], lr=1) for weight in weights]
    scaler.scale(weights[0] * torch.inf + weights[1]).backward()
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    assert [weight.item() for weight in weights] == [1, 1]
    assert scaler.get_scale() == 32768
    assert capsys.readouterr().out.count("Gradient overflow") == 2


def test_class_targets_and_indices_may_be_int32():
    scores, picks = torch.randn(4, 3), torch.tensor([0, 2, 1, 1])
    on_device = scores.npu().requires_grad_()
    loss = torch.nn.functional.cross_entropy(on_device, picks.int().npu())
    loss.backward()
    torch.testing.assert_close(loss.cpu(), torch.nn.functional.cross_entropy(scores, picks))
    assert on_device.take(picks.int().npu()).cpu().equal(scores.take(picks))
