"""Choosing each token's experts."""

import math
from typing import Any

import torch
from torch import Tensor

from npu_async.ops import costs
from npu_async.ops.declare import need, not_emulated, operator
from npu_async.ops.derivative import Derivative, gradients
from npu_async.ops.dtypes import need_dtypes, need_floats, need_shape, wide
from npu_async.ops.kernel import Arguments, Outputs
from npu_async.ops.moe_permute import stable_order

_MOST_EXPERTS, _MOST_CHOICES, _GROUP_ALIGNMENT = 2048, 1024, 32


def _top(scores: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` highest scores. Ties go to the lower index."""
    need(0 <= count <= scores.shape[-1], f"k should be 0 to {scores.shape[-1]}, not {count}")
    return stable_order(scores, descending=True)[..., :count]


def _weights(
    scores: Tensor, experts: Tensor, is_normalized: bool, factor: float, eps: float
) -> Tensor:
    """Return the weight of each expert that a token has chosen."""
    weights = scores.gather(1, experts.long())
    return factor * (weights / (weights.sum(-1, keepdim=True) + eps) if is_normalized else weights)


def _choices_and_scores(_: Arguments, outputs: Outputs) -> Arguments:
    dropped = dict.fromkeys(("x", "bias", "input_ids", "tid2eid"))
    return dropped | {"experts": outputs[1], "scores": outputs[2]}


def _gating_backward(given: Outputs, scores: Tensor, experts: Tensor, **options: Any) -> Outputs:
    """Return the gradient of the logits, from the scores that they gave."""
    (gradient,) = gradients(
        _weights,
        ["scores"],
        [wide(given[0])],
        scores=scores,
        experts=experts,
        is_normalized=options["norm_type"] or options["renorm"],
        factor=options["routed_scaling_factor"],
        eps=options["eps"],
    )
    if options["norm_type"]:
        gradient = gradient * (1 - scores)
    else:
        gradient = gradient - (gradient * scores).sum(-1, keepdim=True)
    return [(gradient * scores).to(given[0].dtype)]


@operator(
    "npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, Tensor? input_ids=None, "
    "Tensor? tid2eid=None, int k_group=1, int group_count=1, int group_select_mode=0, "
    "int renorm=0, int norm_type=0, bool out_flag=False, float routed_scaling_factor=1.0, "
    "float eps=1e-20) -> (Tensor, Tensor, Tensor)",
    Derivative("x", saved=_choices_and_scores, function=_gating_backward),
    ignores="out_flag",
    cost=costs.softmax,
)
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    bias: Tensor | None,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    routed_scaling_factor: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """Choose each token's `k` experts from its best groups.

    Return their weights, their indices and all scores.
    """
    need_floats(x)
    need(x.dim() == 2, f"x should have 2 dimensions, not {x.dim()}")
    fits = 0 < k_group <= group_count and x.shape[1] % group_count == 0
    need(fits, f"cannot choose {k_group} of {group_count} groups of {x.shape[1]} experts")
    if bias is not None:
        need(bias.dtype == x.dtype, "The dtype of x and bias should be same")
        need(bias.shape == x.shape[1:], "The bias first dim should be same as x second dim")
    size = x.shape[1] // group_count
    need(0 < k <= k_group * size, f"k should be 1 to {k_group * size}, not {k}")
    need(group_select_mode in (0, 1), f"group_select_mode {group_select_mode} is not 0 or 1")
    need(size > group_select_mode, "group_select_mode 1 needs two experts in each group")
    padded = group_count * (size + -size % _GROUP_ALIGNMENT)
    need(padded <= _MOST_EXPERTS, f"padded groups hold {padded} experts, over {_MOST_EXPERTS}")
    if norm_type not in (0, 1):
        raise not_emulated(f"norm_type={norm_type}")
    scores = wide(x).sigmoid() if norm_type else wide(x).softmax(-1)
    groups = (scores if bias is None else scores + bias).unflatten(1, (group_count, -1))
    merit = groups.topk(2).values.sum(-1) if group_select_mode else groups.amax(-1)
    left_out = torch.ones_like(merit, dtype=torch.bool).scatter(1, _top(merit, k_group), False)
    experts = _top(groups.masked_fill(left_out[..., None], -math.inf).flatten(1), k)
    weights = _weights(scores, experts, bool(norm_type or renorm), routed_scaling_factor, eps)
    return weights.to(x.dtype), experts.int(), scores


@operator(
    "npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1) "
    "-> (Tensor, Tensor, Tensor)",
    cost=costs.softmax,
)
def npu_moe_gating_top_k_softmax(x: Tensor, finished: Tensor | None, k: int) -> tuple[Tensor, ...]:
    """Choose each token's `k` experts by softmax.

    Return their weights, their indices and each choice's row.
    """
    need_floats(x)
    need(x.dim() in (2, 3), f"The x should be 2D or 3D, not {x.dim()}D")
    need(k <= _MOST_CHOICES, f"k should be at most {_MOST_CHOICES}, not {k}")
    need_dtypes((torch.bool,), finished)
    need_shape("finished", finished, x.shape[:-1])
    scores = wide(x).softmax(-1)
    experts = _top(scores, k)
    weights = scores.gather(-1, experts).to(x.dtype)
    if finished is not None:
        experts = experts.masked_fill(finished[..., None], x.shape[-1])
    rows = torch.arange(experts.numel(), device=x.device)
    rows = rows.view(k, x.shape[:-1].numel()).T.reshape(experts.shape)
    return weights, experts.int(), rows.int()
