"""How quantized operators hold their numbers: in int8, in packed int4, and in packed scales."""

import torch
from torch import Tensor

from npu_async.ops.declare import need

INT8_MAX, INT4_MAX = 127, 7
PACKED_SCALES = (torch.int64, torch.uint64)
_INT4_IN_A_WORD = 8
# A packed scale has a float's top 19 bits in its low word, then an offset of 9 bits and a flag.
_DROPPED_BITS, _OFFSET_BITS, _OFFSET_SHIFT, _FLAG_SHIFT = 13, 9, 37, 46
_OFFSET_LIMIT = 1 << (_OFFSET_BITS - 1)
# The schemas take a dtype as an integer, and the dispatcher then passes torch's number for it.
_DTYPES_BY_NUMBER = {
    1: torch.int8,
    3: torch.int32,
    5: torch.float16,
    6: torch.float32,
    15: torch.bfloat16,
    16: torch.quint4x2,
}


def dtype_of(given: torch.dtype | int | None, default: torch.dtype) -> torch.dtype:
    """Return the dtype that is asked for as a result, by itself or by its number."""
    if isinstance(given, int):
        need(given in _DTYPES_BY_NUMBER, f"it cannot give the dtype with the number {given}")
        return _DTYPES_BY_NUMBER[given]
    return given or default


def as_int8(values: Tensor) -> Tensor:
    return values.round().clamp(-INT8_MAX - 1, INT8_MAX).to(torch.int8)


def by_largest(rows: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """Return the rows scaled such that each one's largest magnitude is that, and the scales."""
    scale = rows.abs().amax(-1, keepdim=True) / largest
    return (rows / scale).nan_to_num(0), scale.squeeze(-1)


def as_int4(values: Tensor) -> Tensor:
    """Round to int4, and pack each eight of the last dimension into an int32, lowest bits first."""
    text = f"Input shape last dim must be divided by 8 for int4, but is {values.shape[-1]}"
    need(values.shape[-1] % _INT4_IN_A_WORD == 0, text)
    nibbles = values.round().clamp(-INT4_MAX - 1, INT4_MAX).long() & 15
    by_word = torch.unflatten(nibbles, -1, (-1, _INT4_IN_A_WORD))
    return (by_word << _shifts(values)).sum(-1).int()


def unpacked(factor: Tensor, is_transposed: bool = False) -> Tensor:
    """Return a factor in int8. One in int32 holds int4, along its rows as they lie in memory."""
    if factor.dtype != torch.int32:
        return factor
    if is_transposed:
        return unpacked(factor.mT).mT
    nibbles = (factor[..., None] >> _shifts(factor)) & 15
    return ((nibbles ^ 8) - 8).flatten(-2).to(torch.int8)


def _shifts(like: Tensor) -> Tensor:
    return 4 * torch.arange(_INT4_IN_A_WORD, device=like.device)


def exact_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply matrices of int8 in float64, in which the sums are exact."""
    return left.double() @ right.double()


def packed_scale(scale: Tensor, offset: Tensor | None, rounds: bool) -> Tensor:
    """Return a float32 scale and its offset in one int64, as the cube cores read them."""
    bits = scale.contiguous().view(torch.int32).long() & 0xFFFFFFFF
    if rounds:  # to the nearest, and a tie to the even one
        bits = bits + (1 << _DROPPED_BITS - 1) - 1 + ((bits >> _DROPPED_BITS) & 1)
    packed = (bits >> _DROPPED_BITS << _DROPPED_BITS) | (1 << _FLAG_SHIFT)
    if offset is None:
        return packed
    whole = offset.round().clamp(-_OFFSET_LIMIT, _OFFSET_LIMIT - 1).long()
    return packed | (whole % (2 * _OFFSET_LIMIT) << _OFFSET_SHIFT)


def scale_of(scale: Tensor) -> Tensor:
    """Return a scale as floats, whether it is packed or not."""
    if scale.dtype not in PACKED_SCALES:
        return scale
    return scale.view(torch.int64).int().view(torch.float32)


def offset_of(packed: Tensor) -> Tensor:
    """Return the offset in a packed scale."""
    bits = (packed.view(torch.int64) >> _OFFSET_SHIFT) & (2 * _OFFSET_LIMIT - 1)
    return (bits ^ _OFFSET_LIMIT) - _OFFSET_LIMIT


def scaled(product: Tensor, scale: Tensor, of_tokens: Tensor | None, bias: Tensor | None) -> Tensor:
    """Scale an exact product. A bias of integers is added before the scales, and any other after.

    `of_tokens` has a scale for each row, in a column.
    """
    if bias is not None and not bias.is_floating_point():
        product = product + bias
    product = product * scale_of(scale)
    if of_tokens is not None:
        product = product * of_tokens
    return product + bias if bias is not None and bias.is_floating_point() else product


def rounded(result: Tensor, dtype: torch.dtype, scale: Tensor) -> Tensor:
    """Return a scaled product in its dtype. Only for int8 does a packed scale's offset count."""
    if dtype != torch.int8:
        return result.to(dtype)
    return as_int8(result + offset_of(scale) if scale.dtype in PACKED_SCALES else result)


def dequantized(weight: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
    """Return a weight of integers in float32.

    The scale and the offset have one row, or one for each of equal groups of the weight's rows.
    """
    groups = scale.shape[:-1].numel()
    need(len(weight) % groups == 0, f"{groups} rows of scales do not divide {len(weight)} rows")
    values = torch.unflatten(weight.float(), 0, (groups, -1))
    if offset is not None:
        values = values + offset.reshape(groups, 1, -1)
    return (values * scale_of(scale).reshape(groups, 1, -1)).flatten(0, 1)
