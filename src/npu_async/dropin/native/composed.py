"""Ops that the device has and the CPU's kernels cannot serve, composed of other ops."""

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from npu_async.dropin.native import rules
from npu_async.dropin.native.attention import attend
from npu_async.errors import NotEmulatedError

_aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_everything = torch.library.Library("_", "IMPL")


def _dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The CPU's kernel takes no generator, and so would draw from the CPU's."""
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    kept = torch.empty_like(input).bernoulli_(1 - p)
    return (input * kept).mul_(0.0 if p == 1 else 1 / (1 - p)), kept.bool()


def _zeros(size: list[int], **options: Any) -> Tensor:
    return torch.zeros(size, **options)


def _histc(input: Tensor, *args: Any, **options: Any) -> Tensor:
    """The CPU's kernel takes no integers."""
    values = input if input.is_floating_point() else input.float()
    return torch.histc(values, *args, **options, out=values.new_empty(0)).to(input.dtype)


def _gates(hidden: Tensor, bias: Tensor | None) -> Tensor:
    return hidden if bias is None else hidden + bias


def _lstm_cell(
    input: Tensor,
    hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    enter, forget, new, out = (_gates(input, input_bias) + _gates(hidden, hidden_bias)).chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return out.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(
    input: Tensor,
    hidden: Tensor,
    state: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    given, own = _gates(input, input_bias).chunk(3, 1), _gates(hidden, hidden_bias).chunk(3, 1)
    reset, keep = (given[0] + own[0]).sigmoid(), (given[1] + own[1]).sigmoid()
    new = (given[2] + reset * own[2]).tanh()
    return (state - new) * keep + new, new.new_empty(0)


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _by_channel(values: Tensor, input: Tensor) -> Tensor:
    return values.view(-1, *[1] * (input.dim() - 2))


def _batch_norm_stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(input), _other_dims(input), correction=0)
    return mean, (variance + eps).rsqrt()


def _batch_norm_gather_stats_with_counts(
    input: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = _wide(counts).sum()
    shares = _wide(counts).view(-1, 1) / total
    mean = (shares * means).sum(0)
    variance = (shares * (invstds.pow(-2) - eps + (means - mean).square())).sum(0)
    for running, value in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.data.lerp_(value.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _batch_norm_elemt(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    eps: float,
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    output = (input - _by_channel(mean, input)) * _by_channel(scale, input)
    return (output if bias is None else output + _by_channel(bias, input)).to(input.dtype)


def _batch_norm_backward_reduce(
    grad: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    total = _wide(grad).sum(_other_dims(input))
    centred = (grad * (input - _by_channel(mean, input))).sum(_other_dims(input))
    dtype = total.dtype if weight is None else weight.dtype
    return total, centred, (centred * invstd).to(dtype), total.to(dtype, copy=True)


def _batch_norm_backward_elemt(
    grad: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    count = counts.sum()
    slope = _by_channel(centred / count * invstd.square(), input)
    own = grad - _by_channel(total / count, input) - (input - _by_channel(mean, input)) * slope
    return (own * _by_channel(invstd if weight is None else invstd * weight, input)).to(input.dtype)


def _one_hot(input: Tensor, num_classes: int = -1) -> Any:
    """The CPU takes only int64."""
    return _aten.one_hot.default.decompose(input.long(), num_classes)


def _repeat_interleave(op: Any, input: Tensor, *args: Any, **options: Any) -> Any:
    """Here it is made of ops that take more dtypes than the device's own kernel."""
    rules.check_dtype("repeat_interleave", input.dtype)
    return op.decompose(input, *args, **options)


def _to_out_dtype(function: Any, *args: Any, **options: Any) -> Any:
    *tensors, dtype = args
    return function(*(each.float() for each in tensors), **options).to(dtype)


def _no_sparse_tensors(op: object, *_: object, **__: object) -> NoReturn:
    raise NotEmulatedError(f"{op} on a sparse tensor")


def register_composed() -> None:
    for kernel in (  # SyncBatchNorm's
        _batch_norm_stats,
        _batch_norm_gather_stats_with_counts,
        _batch_norm_elemt,
        _batch_norm_backward_reduce,
        _batch_norm_backward_elemt,
    ):
        _library.impl(kernel.__name__[1:], kernel, "PrivateUse1")
    for key in ("SparsePrivateUse1", "SparseCsrPrivateUse1"):
        _everything.fallback(_no_sparse_tensors, key)
    _library.impl("native_dropout", _dropout, "PrivateUse1")
    _library.impl("histc", _histc, "PrivateUse1")
    _library.impl("_efficientzerotensor", _zeros, "PrivateUse1")
    # TransformerEncoder then takes its ordinary path, which needs no nested tensors.
    _library.impl("_nested_tensor_from_mask_left_aligned", lambda *_: False, "PrivateUse1")
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        if "dtype" in getattr(_aten, name).overloads():
            _library.impl(
                f"{name}.dtype", partial(_to_out_dtype, getattr(torch, name)), "PrivateUse1"
            )
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _library.impl("one_hot", _one_hot, key)
        _library.impl("scaled_dot_product_attention", attend, key)
        for op in (_aten.repeat_interleave.self_int, _aten.repeat_interleave.self_Tensor):
            _library.impl(op, partial(_repeat_interleave, op), key)
    # torch calls these for any accelerator, but has only CUDA kernels for them.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        _library.impl("_thnn_fused_gru_cell", _gru_cell, key)
