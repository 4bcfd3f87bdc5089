"""Laying tokens out for the experts that they have chosen, and merging what those give."""

import torch
from torch import Tensor

from npu_async.ops import costs, integers
from npu_async.ops.declare import need, not_emulated, operator
from npu_async.ops.dtypes import (
    FLOATS,
    need_dims,
    need_dtypes,
    need_floats,
    need_shape,
    unwritten_from,
    unwritten_like,
    wide,
)
from npu_async.ops.moe_permute import rows_at, stable_order

_MOST_EXPERTS = 2048
_UNQUANTIZED, _STATIC, _DYNAMIC = -1, 0, 1  # the values of quant_mode
_ENDS, _COUNTS, _PAIRS = 0, 1, 2  # the values of expert_tokens_num_type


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
    need_floats(x)
    need_dtypes((torch.int32,), row_idx)
    need(active_num >= 0, "The active_num must be a non-negative number")
    need(row_idx.shape == expert_idx.shape, "row_idx and expert_idx differ in shape")
    order = stable_order(expert_idx.flatten())
    sources = row_idx.flatten()[order]
    active = sources[: min(active_num, len(x)) * expert_idx.shape[1]]
    return x[active % len(x)], stable_order(sources).int(), expert_idx.flatten()[order]


def _counted(counts: Tensor, kind: int, first: int, expert_num: int) -> Tensor:
    """Return each expert's end or count, or else the busy ones' indices and counts, then zeros."""
    if kind != _PAIRS:
        return counts if kind == _COUNTS else counts.cumsum(0)
    busy_first = stable_order((counts == 0).int())
    pairs = torch.stack([busy_first + first, counts[busy_first]], 1)
    pairs = torch.cat([pairs * (pairs[:, 1:] > 0), pairs.new_zeros(expert_num - len(pairs), 2)])
    return unwritten_from((counts > 0).sum() + 1, pairs)


def _check_quantization(
    x: Tensor, scale: Tensor | None, offset: Tensor | None, mode: int, experts: int
) -> None:
    if mode not in (_UNQUANTIZED, _STATIC, _DYNAMIC):
        raise not_emulated(f"quant_mode={mode}")
    need_dtypes((*FLOATS, torch.int8) if mode == _UNQUANTIZED else FLOATS, x)
    need_dtypes((torch.float32,), scale, offset)
    if mode == _STATIC:
        need(scale is not None and offset is not None, "quant_mode 0 needs scale and offset")
        need_shape("scale", scale, [1])
        need_shape("offset", offset, [1])
    elif mode == _DYNAMIC:
        need_shape("scale", scale, [1, x.shape[1]], [experts, x.shape[1]])
    else:
        need_shape("scale", scale, x.shape[:1])


def _quantized(
    x: Tensor,
    experts: Tensor,
    sources: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    mode: int,
) -> tuple[Tensor, Tensor]:
    """Return a row for each of the choices in `sources`, and its scale if it has one."""
    tokens = sources // max(experts.shape[1], 1)
    rows = rows_at(x, tokens)
    if mode == _DYNAMIC:
        if scale is not None:
            rows = rows * scale[rows_at(experts.flatten(), sources).clamp(0, len(scale) - 1)]
        values, scales = integers.by_largest(wide(rows), integers.INT8_MAX)
        return integers.as_int8(values), scales
    if mode == _UNQUANTIZED and scale is not None:
        return rows, rows_at(scale, tokens)
    if mode == _STATIC:
        assert scale is not None
        assert offset is not None
        rows = integers.as_int8(rows * scale + offset) * (tokens >= 0)[:, None]
    return rows, unwritten_like(tokens).float()


@operator(
    "npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None, "
    "Tensor? offset=None, int active_num=-1, int expert_capacity=-1, int expert_num=-1, "
    "int drop_pad_mode=0, int expert_tokens_num_type=0, bool expert_tokens_num_flag=False, "
    "int quant_mode=-1, int[2] active_expert_range=[], int row_idx_type=0, int? x_dtype=None) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    cost=costs.permute,
)
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    active_num: int,
    expert_capacity: int,
    expert_num: int,
    drop_pad_mode: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    quant_mode: int,
    active_expert_range: list[int],
    row_idx_type: int,
) -> tuple[Tensor, ...]:
    """Return the rows by expert, where each choice went, the counts, and the rows' scales.

    Without padding, nothing is written in place of the choices of experts outside the range.
    """
    _check_routing(x, expert_idx)
    kind = expert_tokens_num_type
    need(kind in (_ENDS, _COUNTS, _PAIRS), f"expert_tokens_num_type should be 0 to 2, not {kind}")
    need({drop_pad_mode, row_idx_type} <= {0, 1}, "drop_pad_mode and row_idx_type are 0 or 1")
    need(active_num >= -1, f"active_num should be at least -1, not {active_num}")
    first, end = active_expert_range or (0, expert_num)
    need(0 <= first < end, f"the experts should be a range, not {first} to {end}")
    need(kind != _PAIRS or end <= expert_num, f"expert_num should be at least {end}")
    _check_quantization(x, scale, offset, quant_mode, end - first)
    experts = expert_idx.flatten().long() - first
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
    by_token = experts.view(expert_idx.shape)
    expanded, scales = _quantized(x, by_token, sources, scale, offset, quant_mode)
    if drop_pad_mode:
        expanded, kind = expanded.unflatten(0, (end - first, -1)), _COUNTS
    else:
        expanded, scales, sources = (
            unwritten_from(kept.sum(), result) for result in (expanded, scales, sources)
        )
        if active_num > 0:
            expanded, scales = expanded[:active_num], scales[:active_num]
    totals = _counted(counts[:-1], kind, first, expert_num)
    if not expert_tokens_num_flag:
        totals = unwritten_like(totals)
    return expanded, (sources if row_idx_type else places).int(), totals, scales


@operator(
    "npu_moe_compute_expert_tokens(Tensor sorted_expert_for_source_row, int num_expert) -> Tensor"
)
def npu_moe_compute_expert_tokens(sorted_expert_for_source_row: Tensor, num_expert: int) -> Tensor:
    """Return where each expert's rows end."""
    rows = sorted_expert_for_source_row
    need_dtypes((torch.int32,), rows)
    need(rows.dim() == 1, f"the experts should have 1 dimension, not {rows.dim()}")
    need(0 < num_expert <= _MOST_EXPERTS, f"num_expert should be 1 to {_MOST_EXPERTS}")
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
    need_floats(expanded_permuted_rows, scales)
    need_dtypes((expanded_permuted_rows.dtype,), skip1, skip2, bias)
    need_dtypes((torch.int32,), expanded_src_to_dst_row, export_for_source_row)
    need(drop_pad_mode in (None, 0, 1, 2, 3), f"drop_pad_mode should be 0 to 3: {drop_pad_mode}")
    dims = 3 if drop_pad_mode in (1, 3) else 2
    need_dims("expanded_permuted_rows", expanded_permuted_rows, dims, dims)
    need(skip1 is not None or skip2 is None, "skip2 needs skip1")
    places = expanded_src_to_dst_row
    need_dims("expanded_src_to_dst_row", places, 1, 1)
    choices = (k or 1) if scales is None else scales.shape[-1]
    tokens, width = len(places) // max(choices, 1), expanded_permuted_rows.shape[-1]
    need(tokens * choices == len(places), f"{len(places)} rows are not {choices} for each token")
    need_shape("scales", scales, (tokens, choices))
    need_shape("export_for_source_row", export_for_source_row, (tokens, choices))
    need_shape("skip1", skip1, (tokens, width))
    need_shape("skip2", skip2, (tokens, width))
    places = places.view(-1, choices) if drop_pad_mode in (2, 3) else places.view(choices, -1).T
    rows = wide(rows_at(expanded_permuted_rows.flatten(0, -2), places))
    if bias is not None:
        need(export_for_source_row is not None, "bias needs export_for_source_row")
        need_shape("bias", bias, (len(bias), width))
        rows = rows + bias[export_for_source_row] * (places >= 0)[..., None]
    merged = (rows if scales is None else rows * scales[..., None]).sum(1)
    skips = (wide(skip) for skip in (skip1, skip2) if skip is not None)
    return sum(skips, merged).to(expanded_permuted_rows.dtype)
