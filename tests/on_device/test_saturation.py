"""Saturation mode and its overflow flag, in a script."""

import pytest
import torch

import torch_npu
from npu_async.dropin.native.load import native
from npu_async.dropin.process.state import state
from npu_async.ops.saturation import Saturation
from torch_npu.npu.amp import GradScaler
from torch_npu.npu.utils import clear_npu_overflow_flag, get_npu_overflow_flag, npu_check_overflow

LARGEST = 65504


@pytest.fixture
def saturation(monkeypatch, either_way):
    """Switch to the mode, which a process otherwise takes only as it starts."""
    torch.npu.synchronize()
    monkeypatch.setenv("INF_NAN_MODE_FORCE_DISABLE", "1")
    monkeypatch.setattr(state.session().process, "saturation", Saturation(lambda _: True))
    native.set_saturates(True)
    yield
    torch.npu.synchronize()
    native.set_saturates(False)


def halves(*values):
    return torch.tensor(values, dtype=torch.float16).npu()


@pytest.mark.usefixtures("saturation")
@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda: halves(12, 0).exp(), [LARGEST, 1]),
        (lambda: halves(-1, 4).sqrt(), [0, 2]),
        (lambda: halves(-300, 3).mul_(300), [-LARGEST, 900]),
        (lambda: torch.tensor([1e6]).npu().half(), [LARGEST]),
        (lambda: torch.ones(1).npu() / 0, [torch.finfo().max]),
        (lambda: torch._foreach_mul([halves(300)], 300)[0], [LARGEST]),
        (lambda: halves(6e4).index_add_(0, torch.tensor([0]).npu(), halves(6e4)), [LARGEST]),
        (lambda: torch_npu.npu_swiglu(halves(300, 300)), [LARGEST]),
    ],
)
def test_a_computed_value_saturates_and_sets_the_flag(compute, expected):
    assert not get_npu_overflow_flag()
    assert compute().tolist() == expected
    assert get_npu_overflow_flag()
    assert GradScaler.get_npu_overflow_flag()


@pytest.mark.usefixtures("saturation")
def test_an_infinity_that_is_only_moved_stays():
    scores = halves(torch.inf, 1).masked_fill(torch.tensor([False, True]).npu(), -torch.inf)
    assert torch.cat([scores.clone(), torch.full_like(scores, torch.inf)]).isinf().all()
    assert torch.maximum(scores, scores).sort().values.isinf().all()
    assert not get_npu_overflow_flag()


@pytest.mark.usefixtures("saturation")
def test_the_flag_is_read_and_cleared_in_the_streams_order():
    status = torch_npu.npu_alloc_float_status(halves(0))
    before = torch_npu.npu_get_float_status(status)
    large = halves(12).exp()
    after = torch_npu.npu_get_float_status(status)
    clear_npu_overflow_flag()
    assert not npu_check_overflow(large)
    assert before.tolist() == [0] * 8
    assert after.tolist() == [1] + [0] * 7
    assert npu_check_overflow(large + large)
    assert not npu_check_overflow(large)


@pytest.mark.usefixtures("saturation")
@pytest.mark.filterwarnings("ignore:Device do not support double")
@pytest.mark.parametrize("kind", [GradScaler, lambda scale: torch.amp.GradScaler("npu", scale)])
def test_a_scaler_finds_an_overflow_by_the_flag(kind):
    weight = torch.ones(1, device="npu", requires_grad=True)
    optimizer, scaler, seen = torch.optim.SGD([weight], lr=0.25), kind(65536.0), []
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(weight.half().float().sum()).backward()
        assert weight.grad.isfinite().all()
        scaler.step(optimizer)
        scaler.update()
        seen.append((weight.item(), scaler.get_scale()))
    assert seen == [(1, 32768), (0.75, 32768)]


def test_outside_the_mode_an_overflow_is_infinite_and_sets_no_flag():
    assert halves(12).exp().isinf().item()
    assert not GradScaler.get_npu_overflow_flag()
    with pytest.raises(RuntimeError, match="Unsupported api"):
        get_npu_overflow_flag()
