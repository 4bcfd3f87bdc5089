"""Ops on a tensor whose storage `resize_` has shrunk or freed."""

import pytest
import torch

import torch_npu
from npu_async.dropin.process.state import state

pytestmark = pytest.mark.usefixtures("either_way")
NOT_ALLOCATED = r"(?s)its data is not allocated yet.*ERR01003.*freed by resize_"
BAD_ADDRESS = r"(?s)507035.*MTE instruction is out of range.*shrunk to 16 bytes"
USES = {
    "read": lambda tensor: tensor + 1,
    "write": lambda tensor: tensor.zero_(),
    "out": lambda tensor: torch.neg(torch.ones_like(tensor), out=tensor),
    "list": lambda tensor: torch._foreach_add_([torch.ones_like(tensor), tensor], 1),
    "steps": lambda tensor: torch.ones_like(tensor) @ tensor,
    "fused": lambda tensor: torch_npu.npu_swiglu(tensor),
    "shape from data": lambda tensor: tensor.nonzero(),
    "clone": lambda tensor: tensor.clone(),
    "cast": lambda tensor: tensor.half(),
    "download": lambda tensor: tensor.cpu(),
    "late download": lambda tensor: tensor.to("cpu", non_blocking=True),
    "upload": lambda tensor: tensor.copy_(torch.ones(tensor.shape)),
}


def left_with(nbytes, tensor):
    tensor.untyped_storage().resize_(nbytes)
    return tensor


@pytest.fixture
def restarts():
    """Bring the device back after a test that has failed it, and its launch thread too."""
    yield
    state.session().process.device.queue.launcher_alive = True
    torch.npu.stop_device(0)
    torch.npu.restart_device(0)


@pytest.mark.parametrize("use", USES)
def test_a_freed_tensor_is_refused_at_the_call(use):
    with pytest.raises(RuntimeError, match=NOT_ALLOCATED):
        USES[use](left_with(0, torch.ones(64, 64).npu()))
    torch.npu.synchronize()


@pytest.mark.parametrize("use", USES)
@pytest.mark.usefixtures("restarts")
def test_a_shrunk_tensor_fails_the_device(use):
    def use_and_wait():
        USES[use](left_with(16, torch.ones(64, 64).npu()))
        torch.npu.synchronize()

    with pytest.raises(RuntimeError, match=BAD_ADDRESS):
        use_and_wait()


@pytest.mark.usefixtures("restarts")
def test_the_call_returns_its_own_tensor_before_the_device_fails():
    tensor = left_with(16, torch.ones(8).npu())
    assert tensor.add_(1) is tensor
    assert tensor.untyped_storage().nbytes() == 16
    with pytest.raises(RuntimeError, match=BAD_ADDRESS):
        torch.npu.synchronize()


def test_a_tensor_that_has_to_be_reordered_is_refused_by_cann():
    turned = torch.ones(8, 8).npu().t()
    with pytest.raises(RuntimeError, match="EZ1001: ViewShape overlap"):
        left_with(16, turned).relu()


def test_a_format_cast_refuses_a_freed_tensor():
    with pytest.raises(RuntimeError, match=NOT_ALLOCATED):
        torch_npu.npu_format_cast(left_with(0, torch.ones(4, 4).npu()), 29)


@pytest.mark.parametrize(("nbytes", "text"), [(0, "not allocated yet"), (16, "on the host")])
def test_a_host_tensor_is_checked_too(nbytes, text):
    on_device = torch.ones(4096).npu()
    with pytest.raises(RuntimeError, match=text):
        on_device.copy_(left_with(nbytes, torch.ones(4096)))
    with pytest.raises(RuntimeError, match=text):
        left_with(nbytes, torch.ones(4096)).copy_(on_device)


def test_a_copy_within_the_block_works_and_reads_nan_beyond_the_storage():
    tensor = left_with(8, torch.arange(4.0).npu())
    expected = torch.tensor([0, 1, torch.nan, torch.nan])
    torch.testing.assert_close(tensor.clone().cpu(), expected, equal_nan=True)
    assert tensor.copy_(torch.tensor([5, 6, 7, 8])) is tensor
    assert tensor.clone()[:2].tolist() == [5, 6]
    assert torch_npu.get_storage_size(tensor) == 2


def test_a_copy_past_a_part_of_a_combined_tensor_overwrites_the_next_part():
    whole, part = torch.zeros(6).npu(), left_with(8, torch.ones(4).npu())
    torch_npu.npu_change_data_ptr(part, whole, 1)
    part.copy_(torch.full((4,), 7.0).npu())
    assert whole.tolist() == [0, 7, 7, 7, 7, 0]


def test_a_weight_may_be_freed_between_the_forward_and_the_backward():
    weight = torch.full((4, 4), 2.0).npu()
    kept, x = weight.clone(), torch.ones(1, 4, device="npu", requires_grad=True)
    loss = (x @ weight).sum()
    left_with(0, weight)
    assert torch.zeros_like(weight).sum().item() == 0
    left_with(kept.nbytes, weight).data.copy_(kept)
    loss.backward()
    assert x.grad.tolist() == [[8] * 4]


def test_a_resize_to_the_same_shape_brings_no_storage_back():
    tensor = left_with(0, torch.ones(4).npu())
    assert tensor.resize_(4).untyped_storage().nbytes() == 0
    assert tensor.resize_(2, 2).untyped_storage().nbytes() == 16


def test_a_pinned_buffer_may_be_freed_while_its_copy_is_under_way():
    source, target = (torch.ones(1 << 16, pin_memory=True) for _ in range(2))
    on_device = source.to("npu", non_blocking=True)
    target.copy_(on_device, non_blocking=True)
    left_with(0, source), left_with(0, target)
    assert on_device.sum().item() == 1 << 16
