"""Ops that the device has and the CPU's kernels cannot serve, composed of other ops."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_async.ops.sharding import has_dtensors
from npu_async.ops.torchs_steps import by_torchs_steps


def matmul_backward(
    grad: Tensor | None, self: Tensor, other: Tensor, mask: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of a matmul's factors. Autograd sums them over what was broadcast."""
    if grad is None:
        return None, None
    left, right = self, other
    if other.dim() == 1:
        right, grad = other[:, None], grad[..., None]
    if self.dim() == 1:
        left, grad = self[None], grad[..., None, :]
    of_left = of_right = None
    if mask[1]:
        of_right = _summed_product(left, grad) if right.dim() == 2 else left.mH @ grad
        of_right = of_right.squeeze(-1) if other.dim() == 1 else of_right
    if mask[0]:
        of_left = _summed_product(grad.mH, right.mH) if left.dim() == 2 else grad @ right.mH
        of_left = of_left.squeeze(-2) if self.dim() == 1 else of_left
    return of_left, of_right


def _summed_product(left: Tensor, right: Tensor) -> Tensor:
    """Return the sum of `left.mH @ right` over the batch, which takes no result for each."""
    return left.flatten(0, -2).mH @ right.flatten(0, -2)


def zeros(size: list[int], **options: Any) -> Tensor:
    return torch.zeros(size, **options)


# These two take torch's own steps, but have a shorter list of dtypes than `fill_`.


def ones(size: list[int], **options: Any) -> Tensor:
    return torch.empty(size, **options).fill_(1)


def ones_like(input: Tensor, **options: Any) -> Tensor:
    return torch.empty_like(input, **options).fill_(1)


def histc(input: Tensor, *args: Any, **options: Any) -> Tensor:
    """Count values of any dtype in bins, where the CPU's kernel takes no integers."""
    values = input if input.is_floating_point() else input.float()
    return torch.histc(values, *args, **options, out=values.new_empty(0)).to(input.dtype)


# torch calls the two fused cells for any accelerator, but has only CUDA kernels for them.


def _gates(hidden: Tensor, bias: Tensor | None) -> Tensor:
    return hidden if bias is None else hidden + bias


def lstm_cell(
    input: Tensor,
    hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    enter, forget, new, out = (_gates(input, input_bias) + _gates(hidden, hidden_bias)).chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return out.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def gru_cell(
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


# SyncBatchNorm calls the five ops below, for which the CPU has no kernels.


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _by_channel(values: Tensor, input: Tensor) -> Tensor:
    return values.view(-1, *[1] * (input.dim() - 2))


def batch_norm_stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(input), _other_dims(input), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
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


def batch_norm_elemt(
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


def batch_norm_backward_reduce(
    grad: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    total = _wide(grad).sum(_other_dims(input))
    centred = (grad * (input - _by_channel(mean, input))).sum(_other_dims(input))
    dtype = total.dtype if weight is None else weight.dtype
    return total, centred, (centred * invstd).to(dtype), total.to(dtype, copy=True)


def batch_norm_backward_elemt(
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


def one_hot(input: Tensor, num_classes: int = -1) -> Any:
    """Encode classes in their own dtype. One that is out of range gives zeros, and no error."""
    steps = functools.partial(by_torchs_steps, torch.ops.aten.one_hot.default)
    if num_classes == 0 or not input.numel():
        return steps(input.long(), num_classes)
    within = input.clamp(0, num_classes - 1 if num_classes > 0 else None)
    encoded = steps(within.long(), num_classes).to(input.dtype)
    return encoded.mul_((within == input).unsqueeze(-1))


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """Scale a weight to its norm by steps, where torch would call a kernel that hardware lacks."""
    v, g = v.contiguous(), g.contiguous()
    return v * g.div(torch.norm_except_dim(v, 2, dim))


def remainder_of_number(number: float, other: Tensor) -> Tensor:
    """Make a tensor of the number, so that the rule on the promoted dtype sees it."""
    dtype = torch.result_type(number, other)
    return torch.remainder(torch.tensor(number, device="cpu", dtype=dtype), other)


def ctc_loss(overload: str) -> Callable[..., Any]:
    """Return the loss's steps, after one that meets a bad class. The CPU's kernel checks none."""

    def steps(
        log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, *options: Any
    ) -> Any:
        lengths = torch.as_tensor(target_lengths).reshape(-1, 1)
        is_padded = targets.dim() == 2 and len(targets) == len(lengths)
        if (is_padded or targets.dim() == 1) and log_probs.dim():
            device = log_probs.device
            targets = targets.to(device, torch.int64)
            if is_padded:
                places = torch.arange(targets.size(1), device=device)
                targets = targets.where(places < lengths.to(device, non_blocking=True), 0)
            classes = torch.arange(log_probs.size(-1), device=device)
            targets = classes.index_select(0, targets.flatten()).view(targets.shape)
        op = getattr(torch.ops.aten.ctc_loss, overload)
        return by_torchs_steps(op, log_probs, targets, input_lengths, target_lengths, *options)

    return steps


def repeat_interleave_by_counts(
    self: Tensor, repeats: Tensor, dim: int | None = None, output_size: int | None = None
) -> Any:
    """Repeat each slice by its own count. With `output_size`, the host waits for no count."""
    flat, along = (self.flatten(), 0) if dim is None else (self, dim)
    slices = flat.size(along)
    is_usual = slices and repeats.shape in ((), (1,), (slices,)) and not has_dtensors(self)
    if not output_size or not is_usual:
        steps = torch.ops.aten.repeat_interleave.self_Tensor.decompose
        return steps(self, repeats, dim, output_size=output_size)
    counts = repeats.expand(slices)
    ends = counts.cumsum(0)
    places = torch.arange(output_size, device=ends.device)
    is_wrong = (ends[-1] != output_size) | (counts < 0).any()  # That makes each index a bad one.
    return flat.index_select(
        along, torch.searchsorted(ends, places, right=True) + is_wrong * slices
    )


def repeat_interleave(
    input: Tensor, repeats: int, dim: int | None = None, *, output_size: int | None = None
) -> Any:
    """Repeat each element. A DTensor does so shard by shard, since it may refuse the steps."""
    steps = torch.ops.aten.repeat_interleave.self_int.decompose
    if not has_dtensors(input):
        return steps(input, repeats, dim, output_size=output_size)
    from npu_async.ops.sharding import rules, shards

    arguments = {"input": input, "repeats": repeats, "dim": dim}
    ways = rules.repeat_interleave(input, dim)
    return shards.run_on_shards("repeat_interleave", repeat_interleave, arguments, ways)


def with_out_dtype(multiply: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return the form of a matmul whose last argument is the result's dtype."""

    def kernel(*args: Any, **options: Any) -> Tensor:
        *tensors, dtype = args
        return multiply(*(tensor.float() for tensor in tensors), **options).to(dtype)

    return kernel


def is_left_aligned(*_: Tensor) -> bool:
    """Say no, so that TransformerEncoder takes its ordinary path and needs no nested tensors."""
    return False
