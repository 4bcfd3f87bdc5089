"""The GELU and GLU family."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_async.ops import workspaces
from npu_async.ops.declare import need, operator
from npu_async.ops.derivative import Derivative, gradients
from npu_async.ops.dtypes import (
    need_dims,
    need_dtypes,
    need_floats,
    need_shape,
    unwritten_from,
    wide,
)

_OF_SELF = Derivative("self")
_SIGMOID_GELU_SLOPE = 1.702
_WIDEST_GELU_MUL, _MOST_ROWS_OF_GELU_MUL = 1024, 200_000


def _halves(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    """Split a tensor in two along `dim`, in float32."""
    need_floats(x)
    need_dims("the input", x, 1)
    need(x.size(dim) % 2 == 0, f"dimension {dim} should have an even size, not {x.size(dim)}")
    return wide(x).chunk(2, dim)


def _check_gradient_of_half(grad_output: Tensor, x: Tensor, dim: int) -> None:
    need_dtypes((x.dtype,), grad_output)
    shape = list(x.shape)
    shape[dim] //= 2
    need_shape("grad_output", grad_output, shape)


def _swiglu(self: Tensor, dim: int) -> Tensor:
    """Return the SiLU of the first half, times the second half."""
    gate, value = _halves(self, dim)
    return (F.silu(gate) * value).to(self.dtype)


def _geglu(self: Tensor, dim: int, approximate: int, activate_left: bool) -> tuple[Tensor, Tensor]:
    """Return the GELU of one half times the other half, and that GELU by itself."""
    need(approximate in (0, 1), f"approximate should be 0 (none) or 1 (tanh), not {approximate}")
    left, right = _halves(self, dim)
    gate, value = (left, right) if activate_left else (right, left)
    activated = F.gelu(gate, approximate="tanh" if approximate else "none")
    return (activated * value).to(self.dtype), activated.to(self.dtype)


def _gelu(self: Tensor, approximate: str) -> Tensor:
    need_floats(self)
    need_dims("the input", self, 0)
    text = f"approximate should be none or tanh, not {approximate!r}"
    need(approximate in ("none", "tanh"), text)
    return F.gelu(wide(self), approximate=approximate).to(self.dtype)


def fast_gelu(self: Tensor) -> Tensor:
    """Return the GELU as a sigmoid approximates it."""
    need_floats(self)
    need_dims("the input", self, 0)
    return (wide(self) * torch.sigmoid(_SIGMOID_GELU_SLOPE * wide(self))).to(self.dtype)


npu_swiglu = operator("npu_swiglu(Tensor self, int dim=-1) -> Tensor", _OF_SELF)(_swiglu)
operator(
    "npu_geglu(Tensor self, int dim=-1, int approximate=1, bool activate_left=False) "
    "-> (Tensor, Tensor)",
    Derivative("self", keeps=(1,)),
)(_geglu)
operator(
    "npu_gelu(Tensor self, *, str approximate='none') -> Tensor",
    _OF_SELF,
    workspace=workspaces.packing,
)(_gelu)
operator("npu_fast_gelu(Tensor self) -> Tensor", _OF_SELF, workspace=workspaces.packing)(fast_gelu)
operator("fast_gelu(Tensor self) -> Tensor", _OF_SELF, workspace=workspaces.packing)(fast_gelu)


@operator("npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor")
def npu_swiglu_backward(grad_output: Tensor, self: Tensor, dim: int) -> list[Tensor]:
    _check_gradient_of_half(grad_output, self, dim)
    return gradients(_swiglu, ["self"], [grad_output], self=self, dim=dim)


@operator(
    "npu_geglu_grad(Tensor grad_output, Tensor self, Tensor gelu, int dim=-1, int approximate=1, "
    "bool activate_left=False) -> Tensor",
    ignores="gelu",
)
def npu_geglu_grad(grad_output: Tensor, self: Tensor, dim: int, **options: object) -> list[Tensor]:
    _check_gradient_of_half(grad_output, self, dim)
    return gradients(_geglu, ["self"], [grad_output], self=self, dim=dim, **options)


@operator(
    "npu_gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor",
    workspace=workspaces.packing,
)
def npu_gelu_backward(grad_output: Tensor, self: Tensor, approximate: str) -> list[Tensor]:
    return gradients(_gelu, ["self"], [grad_output], self=self, approximate=approximate)


@operator(
    "npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor", workspace=workspaces.packing
)
def npu_fast_gelu_backward(grad: Tensor, self: Tensor) -> list[Tensor]:
    return gradients(fast_gelu, ["self"], [grad], self=self)


@operator(
    "npu_silu(Tensor self) -> Tensor", Derivative("self", keeps=(0,)), workspace=workspaces.packing
)
def npu_silu(self: Tensor) -> Tensor:
    need_floats(self)
    return F.silu(self)


@operator("npu_gelu_mul(Tensor input, *, str approximate='none') -> Tensor")
def npu_gelu_mul(input: Tensor, approximate: str) -> Tensor:
    """Return the GELU of the last dimension's first half, times its second half."""
    need_dims("input", input, 2)
    rows, width = math.prod(input.shape[:-1]), input.shape[-1]
    text = f"it takes up to {_MOST_ROWS_OF_GELU_MUL} rows of {_WIDEST_GELU_MUL}"
    need(rows <= _MOST_ROWS_OF_GELU_MUL and width <= _WIDEST_GELU_MUL, text)
    gate, value = _halves(input, -1)
    return (_gelu(gate, approximate) * value).to(input.dtype)


@operator(
    "npu_clipped_swiglu(Tensor x, *, Tensor? group_index=None, int dim=-1, float alpha=1.702, "
    "float limit=7.0, float bias=1.0, bool interleaved=True) -> Tensor"
)
def npu_clipped_swiglu(
    x: Tensor,
    group_index: Tensor | None,
    dim: int,
    alpha: float,
    limit: float,
    bias: float,
    interleaved: bool,
) -> Tensor:
    """Return a SwiGLU of a gate and a value clamped to `limit`, with `bias` added to the value.

    `group_index` has each group's number of tokens. Later tokens are left out.
    """
    gate, value = _halves(x, dim)
    if interleaved:
        gate, value = wide(x).unflatten(dim, (-1, 2)).unbind(dim % x.dim() + 1)
    gate, value = gate.clamp(max=limit), value.clamp(-limit, limit)
    result = (gate * torch.sigmoid(alpha * gate) * (value + bias)).to(x.dtype)
    if group_index is None:
        return result
    need_dtypes((torch.int64,), group_index)
    need_dims("group_index", group_index, 1, 1)
    by_token = result.reshape(math.prod(result.shape[:dim]), math.prod(result.shape[dim:]))
    return unwritten_from(group_index.sum(), by_token).view(result.shape)
