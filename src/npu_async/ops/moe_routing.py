"""Choosing each token's experts, and laying the tokens out for them."""

import math
from typing import Any

import torch
from torch import Tensor

from npu_async.ops import costs
from npu_async.ops.declare import need, not_emulated, operator
from npu_async.ops.derivative import Derivative, gradients
from npu_async.ops.dtypes import need_dtypes, need_floats, wide
from npu_async.ops.kernel import Arguments, Outputs
from npu_async.ops.moe_permute import rows_at, stable_order


def _top(scores: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` highest scores. Ties go to the lower index."""
    need(0 < count <= scores.shape[-1], f"k should be 1 to {scores.shape[-1]}, not {count}")
    return stable_order(scores, descending=True)[..., :count]


def _weights(
    scores: Tensor, experts: Tensor, is_normalized: bool, factor: float, eps: float
) -> Tensor:
    """Return the weight of each expert that a token has chosen."""
    weights = scores.gather(1, experts.long())
    return factor * (weights / (weights.sum(-1, keepdim=True) + eps) if is_normalized else weights)


def _choices_and_scores(_: Arguments, outputs: Outputs) -> Arguments:
    return {"x": None, "bias": None, "experts": outputs[1], "scores": outputs[2]}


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
    need_floats(x, bias)
    need(x.dim() == 2, f"x should have 2 dimensions, not {x.dim()}")
    fits = 0 < k_group <= group_count and x.shape[1] % group_count == 0
    need(fits, f"cannot choose {k_group} of {group_count} groups of {x.shape[1]} experts")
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
    scores = wide(x).softmax(-1)
    experts = _top(scores, k)
    weights = scores.gather(-1, experts).to(x.dtype)
    if finished is not None:
        experts = experts.masked_fill(finished[..., None], x.shape[-1])
    rows = torch.arange(experts.numel(), device=x.device).view(k, -1).T.reshape(experts.shape)
    return weights, experts.int(), rows.int()


def _check_routing(x: Tensor, expert_idx: Tensor) -> None:
    need_dtypes((torch.int32,), expert_idx)
    fits = x.dim() == expert_idx.dim() == 2 and len(x) == len(expert_idx)
    shapes = f"{list(x.shape)} and {list(expert_idx.shape)}"
    need(fits, f"x and expert_idx should have the shapes [N, H] and [N, K], not {shapes}")


@operator(
    "npu_moe_init_routing(Tensor x, Tensor row_idx, Tensor expert_idx, int active_num) "
    "-> (Tensor, Tensor, Tensor)",
    cost=costs.permute,
)
def npu_moe_init_routing(
    x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int
) -> tuple[Tensor, ...]:
    """Return the rows sorted by expert, where each choice went, and each row's expert."""
    _check_routing(x, expert_idx)
    need(row_idx.shape == expert_idx.shape, "row_idx and expert_idx differ in shape")
    order = stable_order(expert_idx.flatten())
    sources = row_idx.flatten()[order]
    active = sources[: min(active_num, len(x)) * expert_idx.shape[1]]
    return x[active % len(x)], stable_order(sources).int(), expert_idx.flatten()[order]


@operator(
    "npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None, "
    "Tensor? offset=None, int active_num=-1, int expert_capacity=-1, int expert_num=-1, "
    "int drop_pad_mode=0, int expert_tokens_num_type=0, bool expert_tokens_num_flag=False, "
    "int quant_mode=-1, int[2] active_expert_range=[], int row_idx_type=0, int? x_dtype=None) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    ignores="expert_tokens_num_flag",
    cost=costs.permute,
)
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    active_num: int,
    expert_capacity: int,
    expert_num: int,
    drop_pad_mode: int,
    expert_tokens_num_type: int,
    active_expert_range: list[int],
    row_idx_type: int,
) -> tuple[Tensor, ...]:
    """Return the rows by expert, where each choice went, the counts, and an unused scale."""
    _check_routing(x, expert_idx)
    if expert_tokens_num_type not in (0, 1):
        raise not_emulated(f"expert_tokens_num_type={expert_tokens_num_type}")
    first, end = active_expert_range or (0, expert_num)
    need(0 <= first < end, f"the experts should be a range, not {first} to {end}")
    choices, experts = expert_idx.shape[1], expert_idx.flatten().long() - first
    kept = (experts >= 0) & (experts < end - first)
    experts = experts.masked_fill(~kept, end - first)
    counts = experts.new_zeros(end - first + 1).index_add(0, experts, torch.ones_like(experts))
    order = stable_order(experts)
    places, rows = stable_order(order), len(order)
    if drop_pad_mode:
        need(expert_capacity > 0, f"expert_capacity should be above 0, not {expert_capacity}")
        within = places - (counts.cumsum(0) - counts)[experts]
        kept &= within < expert_capacity
        places, rows = experts * expert_capacity + within, (end - first) * expert_capacity
    places = places.masked_fill(~kept, -1)
    sources = order.new_full((rows + 1,), -1).index_put((places,), order.sort().values)[:-1]
    expanded = rows_at(x, sources // choices)
    if drop_pad_mode:
        expanded = expanded.unflatten(0, (end - first, -1))
    elif active_num > 0:
        expanded = expanded[:active_num]
    totals = counts[:-1] if expert_tokens_num_type else counts[:-1].cumsum(0)
    scale = x.new_zeros(expanded.shape[:-1].numel(), dtype=torch.float32)
    return expanded, (sources if row_idx_type else places).int(), totals, scale


@operator(
    "npu_moe_compute_expert_tokens(Tensor sorted_expert_for_source_row, int num_expert) -> Tensor"
)
def npu_moe_compute_expert_tokens(sorted_expert_for_source_row: Tensor, num_expert: int) -> Tensor:
    """Return where each expert's rows end."""
    rows = sorted_expert_for_source_row
    need_dtypes((torch.int32,), rows)
    need(rows.dim() == 1, f"the experts should have 1 dimension, not {rows.dim()}")
    experts = torch.arange(num_expert, dtype=rows.dtype, device=rows.device)
    return torch.searchsorted(rows.contiguous(), experts, right=True, out_int32=True)


@operator(
    "npu_moe_finalize_routing(Tensor expanded_permuted_rows, Tensor? skip1, Tensor? skip2, "
    "Tensor? bias, Tensor? scales, Tensor expanded_src_to_dst_row, "
    "Tensor? export_for_source_row, int? drop_pad_mode=0, int? k=1) -> Tensor",
    cost=costs.permute,
)
def npu_moe_finalize_routing(
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None,
    drop_pad_mode: int | None,
    k: int | None,
) -> Tensor:
    """Merge each token's rows by their scales, and add the skip connections.

    Modes 0 and 1 list all first choices first. Modes 2 and 3 go token by token.
    """
    need_floats(expanded_permuted_rows, skip1, skip2, bias, scales)
    need(drop_pad_mode in (None, 0, 1, 2, 3), f"drop_pad_mode should be 0 to 3: {drop_pad_mode}")
    choices = (k or 1) if scales is None else scales.shape[1]
    places = expanded_src_to_dst_row
    places = places.view(-1, choices) if drop_pad_mode in (2, 3) else places.view(choices, -1).T
    rows = wide(rows_at(expanded_permuted_rows.flatten(0, -2), places))
    if bias is not None:
        need(export_for_source_row is not None, "bias needs export_for_source_row")
        rows = rows + bias[export_for_source_row] * (places >= 0)[..., None]
    merged = (rows if scales is None else rows * scales[..., None]).sum(1)
    skips = (wide(skip) for skip in (skip1, skip2) if skip is not None)
    return sum(skips, merged).to(expanded_permuted_rows.dtype)
