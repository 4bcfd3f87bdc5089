"""Softmax and cross entropy."""

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_async.ops import costs
from npu_async.ops.declare import need, operator
from npu_async.ops.derivative import Derivative, gradients
from npu_async.ops.dtypes import need_dtypes, need_floats, need_shape, wide
from npu_async.ops.kernel import Outputs

_MASKED_SCORE = -10000.0
_SOFTMAX_SIZES = range(32, 4097, 32)
_LOSS_OPTIONS = (
    "str reduction='mean', int ignore_index=-100, float label_smoothing=0.0, "
    "float lse_square_scale_for_zloss=0.0"
)


def _left_out(x: Tensor, mask: Tensor, fixed_triu_mask: bool) -> Tensor:
    return x.new_ones(x.shape[2:], dtype=torch.bool).triu(1) if fixed_triu_mask else mask


def _masked_softmax_backward(
    given: Outputs, x: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool
) -> Outputs:
    """Return the gradient of the scores. The softmax's result was saved as `x`."""
    weighted = wide(given[0]) * x
    gradient = (weighted - wide(x) * weighted.sum(-1, keepdim=True)) * scale
    return [gradient.masked_fill(_left_out(x, mask, fixed_triu_mask), 0).to(x.dtype)]


@operator(
    "npu_scaled_masked_softmax(Tensor x, Tensor mask, Scalar scale=1, bool fixed_triu_mask=False) "
    "-> Tensor",
    Derivative("x", saved=lambda _, outputs: {"x": outputs[0]}, function=_masked_softmax_backward),
    cost=costs.softmax,
)
def npu_scaled_masked_softmax(
    x: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool
) -> Tensor:
    """Return the softmax of `x * scale`, with a large negative score where `mask` is set."""
    need_floats(x)
    need(x.dim() == 4, f"x should have 4 dimensions, not {x.dim()}")
    text = f"the last two sizes should be multiples of 32 up to 4096, not {list(x.shape[2:])}"
    need(all(size in _SOFTMAX_SIZES for size in x.shape[2:]), text)
    mask = _left_out(x, mask, fixed_triu_mask)
    need_dtypes((torch.bool,), mask)
    sizes = zip(reversed(mask.shape), reversed(x.shape), strict=False)
    text = f"a mask of {list(mask.shape)} does not broadcast to {list(x.shape)}"
    need(mask.dim() <= x.dim() and all(size in (1, full) for size, full in sizes), text)
    return (wide(x) * scale).masked_fill(mask, _MASKED_SCORE).softmax(-1).to(x.dtype)


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> tuple[Tensor, ...]:
    """Return the loss, the log probabilities, and two empty tensors in place of the z-loss."""
    need_floats(input)
    need_dtypes((torch.int64,), target)
    shapes = f"{list(input.shape)} and {list(target.shape)}"
    fits = input.dim() == 2 and target.shape == input.shape[:1]
    need(fits, f"input and target should have the shapes [N, C] and [N], not {shapes}")
    text = f"reduction should be mean, sum or none, not {reduction!r}"
    need(reduction in ("mean", "sum", "none"), text)
    need_dtypes((torch.float32,), weight)
    need_shape("weight", weight, input.shape[1:])
    need(0 <= label_smoothing <= 1, f"label_smoothing should be 0 to 1, not {label_smoothing}")
    log_prob = wide(input).log_softmax(-1)
    loss = F.cross_entropy(
        log_prob,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    no_zloss = input.new_empty(0), input.new_empty(0)
    return loss.reshape(-1).to(input.dtype), log_prob.to(input.dtype), *no_zloss


# Log probabilities are their own log softmax, so they can stand for the input.
operator(
    f"npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None, {_LOSS_OPTIONS}, "
    "bool return_zloss=False) -> (Tensor, Tensor, Tensor, Tensor)",
    Derivative("input", (0, 2), saved=lambda _, outputs: {"input": outputs[1]}, keeps=(3,)),
    cost=costs.softmax,
)(_cross_entropy)


@operator(
    "npu_cross_entropy_loss_backward(Tensor grad_loss, Tensor log_prob, Tensor target, "
    "Tensor? weight=None, Tensor? grad_zloss=None, Tensor? lse_for_zloss=None, "
    f"{_LOSS_OPTIONS}) -> Tensor",
    ignores="grad_zloss lse_for_zloss lse_square_scale_for_zloss",
    cost=costs.softmax,
)
def npu_cross_entropy_loss_backward(
    grad_loss: Tensor, log_prob: Tensor, **arguments: object
) -> list[Tensor]:
    given = [grad_loss.reshape(-1)]
    return gradients(_cross_entropy, ["input"], given, input=log_prob, **arguments)
