"""Rotary position embedding."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from npu_async.ops.declare import kernel, need, operator
from npu_async.ops.derivative import Derivative, gradients
from npu_async.ops.dtypes import need_dtypes, need_floats, wide
from npu_async.ops.kernel import Arguments, Outputs, ShapeOnly

_DERIVATIVE = Derivative("x r1 r2")


def _rotary_mul(x: Tensor, r1: Tensor, r2: Tensor, mode: str, rotate: Tensor | None) -> Tensor:
    """Compute the embedding, rotating by halves, by pairs, or by the matrix `rotate`."""
    need_floats(x, r1, r2)
    text = f"The rotary_mode of npu_rotary_mul should be half or interleave, but got {mode}"
    need(mode in ("half", "interleave"), text)
    need(x.dim() and x.shape[-1] % 2 == 0, "the last size should be even")
    if rotate is not None:
        rotated = wide(x) @ wide(rotate)
    elif mode == "half":
        first, second = wide(x).chunk(2, -1)
        rotated = torch.cat([-second, first], -1)
    else:
        rotated = wide(torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2))
    result = wide(x) * r1 + rotated * r2
    text = f"r1 and r2 do not broadcast to the input's shape, {list(x.shape)}"
    need(result.shape == x.shape, text)
    return result.to(x.dtype)


def _input_only_for_factors(arguments: Arguments, _: Outputs) -> Arguments:
    """Keep the input's values only if the factors get gradients, which alone depend on them."""
    if arguments["r1"].requires_grad or arguments["r2"].requires_grad:
        return {}
    return {"x": ShapeOnly.of(arguments["x"])}


_launch = kernel("npu_rotary_mul", _rotary_mul, _DERIVATIVE)
# The extension of this name computes the same, but keeps less.
rotary_position_embedding = kernel(
    "npu_rotary_position_embedding",
    _rotary_mul,
    Derivative("x r1 r2", saved=_input_only_for_factors),
)


def _refuse_backward(_: Any) -> NoReturn:
    raise RuntimeError("npu_rotary_mul has no derivative when it is given `rotate`")


@operator(
    "npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half', "
    "Tensor? rotate=None) -> Tensor",
    _DERIVATIVE,
    on_host=True,
)
def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, rotate: Tensor | None
) -> Tensor:
    """Return `self * r1 + rotated(self) * r2`."""
    result: Tensor = _launch(x=self, r1=r1, r2=r2, mode=rotary_mode, rotate=rotate)[0]
    if rotate is not None and result.grad_fn is not None:
        result.grad_fn.register_prehook(_refuse_backward)
    return result


@operator(
    "npu_rotary_mul_backward(Tensor grad, Tensor self, Tensor r1, Tensor r2, "
    "str rotary_mode='half') -> (Tensor, Tensor, Tensor)"
)
def npu_rotary_mul_backward(
    grad: Tensor, self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str
) -> list[Tensor]:
    arguments = {"x": self, "r1": r1, "r2": r2, "mode": rotary_mode, "rotate": None}
    return gradients(_rotary_mul, ["x", "r1", "r2"], [grad], **arguments)


@operator(
    "_npu_rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!) key, int head_size, "
    "Tensor cos_sin_cache, bool is_neox_style) -> ()",
    library="atb",
    keeps_first="cos_sin_cache",
)
def _npu_rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox_style: bool,
) -> None:
    """Rotate each head in place. A row of the cache holds a position's cosines, then its sines."""
    need_dtypes((query.dtype,), key, cos_sin_cache)
    text = f"cos_sin_cache should be [P, {head_size}], not {list(cos_sin_cache.shape)}"
    need(cos_sin_cache.shape[1:] == (head_size,), text)
    halves = cos_sin_cache.index_select(0, positions.flatten())[:, None].chunk(2, -1)
    if is_neox_style:
        mode, (cos, sin) = "half", (half.repeat(1, 1, 2) for half in halves)
    else:
        mode, (cos, sin) = "interleave", (half.repeat_interleave(2, -1) for half in halves)
    for tensor in (query, key):
        text = f"{list(tensor.shape)} does not hold heads of {head_size} for each position"
        need(tensor.numel() % max(positions.numel() * head_size, 1) == 0, text)
    for tensor in (query, key) if positions.numel() else ():
        heads = tensor.reshape(positions.numel(), -1, head_size)
        tensor.copy_(_rotary_mul(heads, cos, sin, mode, None).view(tensor.shape))
