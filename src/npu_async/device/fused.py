"""torch_npu's fused operators, composed of plain torch ops, under upstream's signatures."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy
import torch
from torch import Tensor

from npu_async.device.attention import Options, attend
from npu_async.errors import NotEmulatedError, need_of_operator

_NO_LIMIT = 2**31 - 1


def _check_dtypes(operator: str, *tensors: Tensor) -> None:
    for dtype in (tensor.dtype for tensor in tensors):
        text = f"it takes float16, bfloat16 or float32, not {dtype}"
        need_of_operator(dtype in (torch.float16, torch.bfloat16, torch.float32), operator, text)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    fits = gamma.dim() > 0 and x.shape[-gamma.dim() :] == gamma.shape
    text = f"gamma's shape {list(gamma.shape)} is not the end of the input's, {list(x.shape)}"
    need_of_operator(fits, "npu_rms_norm", text)
    dims = tuple(range(-gamma.dim(), 0))
    rstd = (_wide(x).square().mean(dims, keepdim=True) + epsilon).rsqrt()
    return (_wide(x) * rstd * gamma).to(x.dtype), rstd.detach()


def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    name = "npu_rotary_mul"
    text = f"rotary_mode should be half or interleave, not {mode!r}"
    need_of_operator(mode in ("half", "interleave"), name, text)
    need_of_operator(x.dim() and x.shape[-1] % 2 == 0, name, "the last size should be even")
    if mode == "half":
        first, second = x.chunk(2, -1)
        return _turned(x, torch.cat([-second, first], -1), cos, sin)
    return _turned(x, torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2), cos, sin)


def _turned(x: Tensor, rotated: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    result = _wide(x) * cos + _wide(rotated) * sin
    text = f"r1 and r2 do not broadcast to the input's shape, {list(x.shape)}"
    need_of_operator(result.shape == x.shape, "npu_rotary_mul", text)
    return result.to(x.dtype)


def swiglu(x: Tensor, dim: int) -> Tensor:
    text = f"dimension {dim} should have an even size, not {x.size(dim)}"
    need_of_operator(x.size(dim) % 2 == 0, "npu_swiglu", text)
    gate, value = _wide(x).chunk(2, dim)
    return (torch.nn.functional.silu(gate) * value).to(x.dtype)


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> NoReturn:
        raise RuntimeError("npu_rotary_mul has no derivative when it is given `rotate`")


def _as_given(tensor: Tensor) -> torch.autocast:
    """One kernel on hardware, so autocast cannot reach its steps."""
    return torch.autocast("cpu" if tensor.is_meta else tensor.device.type, enabled=False)


def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    _check_dtypes("npu_rms_norm", self, gamma)
    with _as_given(self):
        return rms_norm(self, gamma, epsilon)


def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    _check_dtypes("npu_rotary_mul", self, r1, r2)
    with _as_given(self):
        if rotate is None:
            return rotary_mul(self, r1, r2, rotary_mode)
        function: Any = _NoDerivative
        result: Tensor = function.apply(_turned(self, _wide(self) @ _wide(rotate), r1, r2))
        return result


def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    _check_dtypes("npu_swiglu", self)
    with _as_given(self):
        return swiglu(self, dim)


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _NO_LIMIT,
    next_tockens: int = _NO_LIMIT,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    name = "npu_fusion_attention"
    _check_dtypes(name, query)
    need_of_operator(query.dtype == key.dtype == value.dtype, name, "the inputs' dtypes differ")
    need_of_operator(padding_mask is None, name, "padding_mask is not supported")
    devices = {
        each.device for each in (query, key, value, pse, atten_mask, sink) if each is not None
    }
    need_of_operator(len(devices) == 1, name, "Expected all tensors to be on the same device")
    if dropout_mask is not None:
        raise NotEmulatedError(f"{name} with a dropout_mask")
    window = (pre_tockens, next_tockens)
    options = Options(head_num, pse, atten_mask, sink, scale, keep_prob, sparse_mode, window)
    with _as_given(query):
        ends = (actual_seq_qlen, actual_seq_kvlen)
        output, largest, total = attend(query, key, value, input_layout.upper(), options, ends)
    weights = _weights(largest, key, input_layout.upper(), *ends)
    return output, largest, total, query.new_empty(0), seed, offset, weights


def _weights(
    statistic: Tensor,
    key: Tensor,
    layout: str,
    query_ends: Sequence[int] | None,
    key_ends: Sequence[int] | None,
) -> int:
    """How many attention weights there are, and so how long a dropout mask is."""
    if layout != "TND":
        return math.prod(statistic.shape[:3]) * key.shape[layout.index("S")]
    rows, columns = (numpy.diff([0, *(ends or ())]) for ends in (query_ends, key_ends))
    return statistic.shape[1] * int(rows @ columns)
