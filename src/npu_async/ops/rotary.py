"""Rotary position embedding."""

import torch
from torch import Tensor

from npu_async.ops.declare import kernel, need, note, operator
from npu_async.ops.derivative import Derivative, gradients
from npu_async.ops.dtypes import need_dims, need_dtypes, need_floats, need_shape, wide
from npu_async.ops.kernel import Arguments, Outputs, ShapeOnly

_WIDEST_HEAD = 896
_ALIGNMENT = 32  # bytes, of half a head
_MOST_HEADS_FOR_A_POSITION, _NARROW_HEAD = 8, 80


def _check(self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, **others: object) -> None:
    """Refuse factors that are laid out in a way for which hardware has no kernel."""
    need_floats(self, r1, r2)
    text = f"The rotary_mode of npu_rotary_mul should be half or interleave, but got {rotary_mode}"
    need(rotary_mode in ("half", "interleave"), text)
    if not self.numel():
        return
    need_dims("the input", self, 3, 4)
    need_dims("r1", r1, self.dim(), self.dim())
    need_shape("r2", r2, r1.shape)
    *sizes, width = self.shape
    fits = all(size in (1, full) for size, full in zip(r1.shape, sizes, strict=False))
    text = f"r1 and r2 do not broadcast to the input's shape, {list(self.shape)}"
    need(fits and r1.shape[-1] == width, text)
    if others.get("rotate") is not None:  # That is another kernel, whose limits are unknown.
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (self, r1, r2)):
            note("needs a gradient, and as on hardware its backward ignores `rotate`")
        return
    need(width <= _WIDEST_HEAD, f"the last size should be at most {_WIDEST_HEAD}, not {width}")
    text = f"{rotary_mode} has no layout for factors of {list(r1.shape)} on {list(self.shape)}"
    if rotary_mode == "interleave":
        need(sum(1 for size in r1.shape[:-1] if size != 1) <= 1, text)
    elif self.dim() == 4 and r1.shape[0] != sizes[0] and r1.shape[2] != 1:
        need(r1.shape[1] == 1, text)
        if sizes[1] != 1:
            _check_heads_first(self)


def _check_heads_first(x: Tensor) -> None:
    """Refuse what CANN finds too slow in the layout BNSD, when all heads share the factors."""
    batch, heads, positions, width = x.shape
    if width // 2 * x.itemsize % _ALIGNMENT == 0:
        text = (
            "when input is BNSD layout and  B * N is large or D is not aligned, "
            "please do not use RotaryPositionEmbedding fusion operator"
        )
        need(batch * heads <= _MOST_HEADS_FOR_A_POSITION * positions, text)
    elif width < _NARROW_HEAD:
        note(
            f"was given BNSD heads whose halves are no multiple of {_ALIGNMENT} bytes, "
            "which hardware refuses unless the sequence is very long"
        )


def _rotary_mul(x: Tensor, r1: Tensor, r2: Tensor, mode: str, rotate: Tensor | None) -> Tensor:
    """Compute the embedding, rotating by halves, by pairs, or by the matrix `rotate`."""
    need_floats(x, r1, r2, rotate)
    need(x.dim() and x.shape[-1] % 2 == 0, "the last size should be even")
    need_shape("rotate", rotate, x.shape[-1:] * 2)
    if rotate is not None:
        rotated = wide(x) @ wide(rotate)
    elif mode == "half":
        first, second = wide(x).chunk(2, -1)
        rotated = torch.cat([-second, first], -1)
    else:
        rotated = wide(torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2))
    result = wide(x) * r1.to(x.dtype) + rotated * r2.to(x.dtype)
    text = f"r1 and r2 do not broadcast to the input's shape, {list(x.shape)}"
    need(result.shape == x.shape, text)
    return result.to(x.dtype)


def _input_only_for_factors(arguments: Arguments, _: Outputs) -> Arguments:
    """Keep the input's values only if the factors get gradients, which alone depend on them."""
    if arguments["r1"].requires_grad or arguments["r2"].requires_grad:
        return {}
    return {"x": ShapeOnly.of(arguments["x"])}


def _without_the_matrix(arguments: Arguments, _: Outputs) -> Arguments:
    """Hardware's backward is not given `rotate`, and so goes by the mode alone."""
    return {"rotate": None}


# The extension of this name computes the same, but keeps less.
rotary_position_embedding = kernel(
    "npu_rotary_position_embedding",
    _rotary_mul,
    Derivative("x r1 r2", saved=_input_only_for_factors),
)


@operator(
    "npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half', "
    "Tensor? rotate=None) -> Tensor",
    Derivative("self r1 r2", saved=_without_the_matrix),
    check=_check,
)
def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, rotate: Tensor | None
) -> Tensor:
    """Return `self * r1 + rotated(self) * r2`."""
    return _rotary_mul(self, r1, r2, rotary_mode, rotate)


@operator(
    "npu_rotary_mul_backward(Tensor grad, Tensor self, Tensor r1, Tensor r2, "
    "str rotary_mode='half') -> (Tensor, Tensor, Tensor)",
    check=_check,
)
def npu_rotary_mul_backward(
    grad: Tensor, self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str
) -> list[Tensor]:
    """Return the gradients of the input and of both factors, all in the input's dtype."""
    tensors = {"x": self, "r1": r1.to(self.dtype), "r2": r2.to(self.dtype)}
    given = [grad.to(self.dtype)]
    return gradients(_rotary_mul, [*tensors], given, **tensors, mode=rotary_mode, rotate=None)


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
