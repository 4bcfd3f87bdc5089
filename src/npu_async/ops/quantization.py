"""Quantization to int8 and int4, and the matmul of tensors that have been quantized."""

from typing import NamedTuple

import torch
from torch import Tensor

from npu_async.ops import costs, cube_costs, integers
from npu_async.ops.declare import need, not_emulated, operator
from npu_async.ops.dtypes import HALF, need_dims, need_dtypes, need_shape, wide
from npu_async.ops.workspaces import is_transposed

_MOST_DIMENSIONS, _LONGEST_ROW = 6, 65535
_MOST_GROUPS = 1024
_INT4 = (torch.quint4x2, 16)  # the dtype, and torch's number for it
# What `npu_quantize` gives for each plain or quantized dtype, and for torch's number of either.
_QUANTIZED: dict[object, torch.dtype] = {
    **dict.fromkeys((torch.int8, torch.qint8, 1, 12), torch.int8),
    **dict.fromkeys((torch.uint8, torch.quint8, 0, 13), torch.uint8),
    **dict.fromkeys((torch.int32, torch.qint32, 3, 14), torch.int32),
}


class _Form(NamedTuple):
    """The dtypes that a quantized matmul takes beside its factors."""

    scale: tuple[torch.dtype, ...]
    bias: tuple[torch.dtype, ...] = (torch.int32,)


_TO_BFLOAT16 = _Form((torch.float32, torch.bfloat16), (torch.int32, torch.bfloat16, torch.float32))
# By the result's dtype, and by whether each token has a scale.
_FORMS: dict[tuple[object, bool], _Form] = {
    (torch.int8, False): _Form((torch.float32, *integers.PACKED_SCALES)),
    (torch.int32, False): _Form((torch.float32, torch.bfloat16)),
    (torch.float16, False): _Form((torch.float32, *integers.PACKED_SCALES)),
    # The manual has a bias in bfloat16 here, which torch_npu's own check refuses.
    (torch.float16, True): _Form((torch.float32,), (torch.int32, torch.float16, torch.float32)),
    (torch.bfloat16, False): _TO_BFLOAT16,
    (torch.bfloat16, True): _TO_BFLOAT16,
}


@operator(
    "npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, "
    'int? dst_type=None, str quant_mode="pertoken", float dst_type_max=0.0) -> (Tensor, Tensor)',
    cost=costs.norm,
)
def npu_dynamic_quant(
    input: Tensor, smooth_scales: Tensor | None, group_index: Tensor | None, dst_type: int | None
) -> tuple[Tensor, Tensor]:
    """Return the input in integers, and the scales by which each row just fills their range."""
    need(input.dim() > 1, "Input shape dim should be greater than 1")
    need_dtypes(HALF, input)
    need_dtypes((input.dtype,), smooth_scales)
    dtype = integers.dtype_of(dst_type, torch.int8)
    need(dtype in (torch.int8, torch.quint4x2), f"dst_type should be int8 or quint4x2, not {dtype}")
    rows = wide(input)
    if smooth_scales is not None:
        rows = rows * _smoothing_of(input, smooth_scales, group_index)
    if dtype == torch.int8:
        values, scale = integers.by_largest(rows, integers.INT8_MAX)
        return integers.as_int8(values), scale
    values, scale = integers.by_largest(rows, integers.INT4_MAX)
    return integers.as_int4(values), scale


def _smoothing_of(input: Tensor, scales: Tensor, group_ends: Tensor | None) -> Tensor:
    """Return the factors for the input: one row for all tokens, or one for each expert's."""
    width = input.shape[-1]
    need_shape(
        "smooth_scales", scales, (width,) if group_ends is None else (*group_ends.shape, width)
    )
    if group_ends is None:
        return scales
    need_dtypes((torch.int32,), group_ends)
    need_dims("group_index", group_ends, 1, 1)
    need(len(group_ends) <= _MOST_GROUPS, f"it takes at most {_MOST_GROUPS} groups")
    tokens = torch.arange(input.shape[:-1].numel(), device=input.device)
    groups = (tokens[:, None] >= group_ends[:-1]).sum(1)
    return scales.index_select(0, groups).view(input.shape)


@operator(
    "npu_quantize(Tensor self, Tensor scales, Tensor? zero_points, int dtype, int axis=1, "
    "bool div_mode=True) -> Tensor"
)
def npu_quantize(
    self: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: int, axis: int, div_mode: bool
) -> Tensor:
    """Return the input in integers, after a division or a multiplication by the scales."""
    result = torch.int32 if dtype in _INT4 and not div_mode else _QUANTIZED.get(dtype)
    need(result is not None, "Param (dtype) must be Int8, UInt8, Int32")
    assert result is not None
    need_dtypes((torch.float32, *HALF), self, scales)
    if not div_mode:  # This is another kernel, which has only the last two axes.
        need(result != torch.uint8, "without div_mode dtype should be qint8 or quint4x2")
        need(axis >= -2, f"without div_mode axis should be -2 or more, not {axis}")
        need_dtypes((self.dtype,), scales, zero_points)
        axis = min(axis, -1)
    need(-self.dim() <= axis < self.dim(), f"the input has no axis {axis}")
    factors = _along_axis(scales, "scales", self, axis)
    values = self.float() / factors if div_mode else self.float() * factors
    if zero_points is not None:
        values = values + _along_axis(zero_points, "zero_points", self, axis)
    if result == torch.int32 and not div_mode:
        return integers.as_int4(values.nan_to_num(0))
    limits, whole = torch.iinfo(result), values.nan_to_num(0).clamp(-(2**32), 2**32).round().long()
    return whole.clamp(limits.min, limits.max).to(result)


def _along_axis(values: Tensor, name: str, input: Tensor, axis: int) -> Tensor:
    """Return one value, or one for each index of the input's axis, in a shape that broadcasts."""
    shape = [1] * input.dim()
    shape[axis] = values.numel()
    fits = values.numel() in (1, input.shape[axis]) and (
        values.dim() == 1 or [*values.shape] == shape
    )
    text = f"{name} of the shape {list(values.shape)} do not fit axis {axis} of {list(input.shape)}"
    need(fits, text)
    return values.float().reshape(shape)


@operator("npu_trans_quant_param(Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor")
def npu_trans_quant_param(scale: Tensor, offset: Tensor | None, round_mode: int | None) -> Tensor:
    """Pack each scale, cut or rounded to 19 bits, and its offset into an int64."""
    need(round_mode in (None, 0, 1), f"round_mode must be 0 or 1. but now is {round_mode}")
    need_dtypes((torch.float32,), scale, offset)
    need_dims("scale", scale, 1, 2)
    if offset is not None:
        need_dims("offset", offset, 1, 2)
        text = f"an offset of {list(offset.shape)} does not fit a scale of {list(scale.shape)}"
        need(scale.shape == (1,) or offset.numel() in (1, scale.shape[-1]), text)
        offset = offset.flatten()
    return integers.packed_scale(scale, offset, rounds=bool(round_mode))


@operator(
    "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, "
    "Tensor? pertoken_scale=None, Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None, "
    "int? x2_dtype=None, int? pertoken_scale_dtype=None, int? scale_dtype=None, "
    "int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor",
    cost=cube_costs.matmul("x1", "x2"),
)
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    pertoken_scale: Tensor | None,
    bias: Tensor | None,
    output_dtype: int | None,
) -> Tensor:
    """Return the scaled product. A bias of integers is added before the scales, any other after."""
    dtype = integers.dtype_of(output_dtype, torch.int8)
    _check_dtypes(x1, x2, scale, offset, pertoken_scale, bias, dtype)
    if x1.dtype == torch.int32:
        x1, x2 = integers.unpacked(x1), integers.unpacked(x2, is_transposed(x2))
    _check_factors(x1, x2)
    result = integers.exact_product(x1, x2)
    _check_addends(result, scale, offset, pertoken_scale, bias)
    if dtype == torch.int32:
        return (result if bias is None else result + bias).to(dtype)
    of_tokens = None if pertoken_scale is None else pertoken_scale[:, None]
    result = integers.scaled(result, scale, of_tokens, bias)
    if offset is not None and scale.is_floating_point():  # A packed scale has its own.
        result = result + offset
    return integers.rounded(result, dtype, scale)


def _check_dtypes(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    pertoken_scale: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> None:
    if x2.dtype == torch.int32 and (x1.dtype != x2.dtype or scale.shape[:-1].numel() > 1):
        raise not_emulated("int4 beside int8, or with a scale for each group of terms")
    need_dtypes((torch.int8, torch.int32), x1)
    need_dtypes((x1.dtype,), x2)
    need(x1.dtype == torch.int8 or dtype in HALF, f"int4 cannot give {dtype}")
    need_dtypes((torch.float32,), offset, pertoken_scale)
    form = _FORMS.get((dtype, pertoken_scale is not None))
    need(form, f"it cannot give {dtype}{'' if pertoken_scale is None else ' with pertoken_scale'}")
    assert form is not None
    need_dtypes(form.scale, scale)
    need_dtypes(form.bias, bias)
    need(offset is None or dtype == torch.int8, f"offset is for a result in int8, not {dtype}")


def _check_factors(x1: Tensor, x2: Tensor) -> None:
    for name, factor in (("x1", x1), ("x2", x2)):
        text = f"{name} dim num should be 2 ~ 6, not {factor.dim()}"
        need(2 <= factor.dim() <= _MOST_DIMENSIONS, text)
        # The limit is for the dimension that lies innermost in memory.
        row = factor.shape[-2] if factor.stride(-2) == 1 < factor.stride(-1) else factor.shape[-1]
        need(row <= _LONGEST_ROW, f"{name} has rows of {row}, and the limit is {_LONGEST_ROW}")
    shapes = f"{list(x1.shape)} and {list(x2.shape)}"
    need(x1.shape[-1] == x2.shape[-2], f"the k-axes of the shapes {shapes} should be the same")
    batches = zip(reversed(x1.shape[:-2]), reversed(x2.shape[:-2]), strict=False)
    text = f"the x1 shape and x2 shape not supported for broadcast: {shapes}"
    need(all(first == second or 1 in (first, second) for first, second in batches), text)


def _check_addends(
    product: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    pertoken_scale: Tensor | None,
    bias: Tensor | None,
) -> None:
    """Refuse a scale, an offset or a bias whose shape does not suit the product's."""
    *batch, rows, columns = product.shape
    of_a_bias = [[columns], [*batch, 1, columns]] if len(batch) == 1 else [[columns]]
    is_a_packed_row = not scale.is_floating_point() and scale.shape == (1, columns)
    need_shape("scale", scale[0] if is_a_packed_row else scale, [1], [columns])
    need_shape("offset", offset, [1], [columns])
    need_shape("pertoken_scale", pertoken_scale, [rows])
    need_shape("bias", bias, *of_a_bias)
