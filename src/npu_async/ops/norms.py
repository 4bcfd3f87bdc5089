"""RMS and layer norms."""

import torch
from torch import Tensor

from npu_async.ops import costs
from npu_async.ops.declare import need, operator
from npu_async.ops.derivative import Derivative, only_shapes
from npu_async.ops.dtypes import (
    need_dims,
    need_dtypes,
    need_floats,
    need_shape,
    unwritten_like,
    wide,
)


def _normalized_dims(x: Tensor, gamma: Tensor) -> tuple[int, ...]:
    """Return the last dimensions of `x`, which `gamma` covers and the norm is taken over."""
    need_floats(x, gamma)
    need_dims("the input", x, 1)
    fits = gamma.dim() > 0 and x.shape[-gamma.dim() :] == gamma.shape
    need(fits, f"gamma's shape {list(gamma.shape)} is not the end of the input's, {list(x.shape)}")
    return tuple(range(-gamma.dim(), 0))


def _check_weight(x: Tensor, gamma: Tensor) -> None:
    """Refuse a weight that has neither the input's dtype nor float32."""
    need_floats(x, gamma)
    text = f"an input of {x.dtype} does not go with a gamma of {gamma.dtype}"
    need(gamma.dtype in (x.dtype, torch.float32), text)


def _rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    need(epsilon >= 0, f"epsilon should not be below 0, but is {epsilon}")
    rstd = (wide(x).square().mean(_normalized_dims(x, gamma), keepdim=True) + epsilon).rsqrt()
    return (wide(x) * rstd * gamma).to(x.dtype), rstd.detach()


def _checked_sum(x1: Tensor, x2: Tensor) -> Tensor:
    need_floats(x1, x2)
    need(x1.shape == x2.shape, f"x1 has the shape {list(x1.shape)}, and x2 {list(x2.shape)}")
    return wide(x1) + x2


def add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float
) -> tuple[Tensor, ...]:
    need_dtypes((x1.dtype,), x2, gamma, beta)
    total = _checked_sum(x1, x2)
    y, rstd = _rms_norm(total, gamma, epsilon)
    return (y if beta is None else y + beta).to(x1.dtype), rstd, total.to(x1.dtype)


@operator(
    "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    Derivative("self gamma", keeps=(1,)),
    cost=costs.norm,
)
def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the normalized input, and the reciprocal of its root mean square."""
    _check_weight(self, gamma)
    return _rms_norm(self, gamma, epsilon)


@operator(
    "npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)",
    cost=costs.norm_backward,
)
def npu_rms_norm_backward(
    dy: Tensor, self: Tensor, gamma: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor]:
    _check_weight(self, gamma)
    need_dtypes((self.dtype,), dy)
    need_dtypes((torch.float32,), rstd)
    need_shape("dy", dy, self.shape)
    dims = _normalized_dims(self, gamma)
    rstd = rstd.reshape(*self.shape[: -len(dims)], *[1] * len(dims))
    normalized, scaled = wide(self) * rstd, wide(dy) * gamma
    dx = (scaled - normalized * (scaled * normalized).mean(dims, keepdim=True)) * rstd
    return dx.to(self.dtype), (dy * normalized).sum_to_size(gamma.shape)


@operator(
    "npu_gemma_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    cost=costs.norm,
)
def npu_gemma_rms_norm(self: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return what `npu_rms_norm` does, with a scale of `1 + gamma`."""
    need_dtypes((self.dtype,), gamma)
    return _rms_norm(self, 1 + wide(gamma), epsilon)


@operator(
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) "
    "-> (Tensor, Tensor, Tensor)",
    cost=costs.norm,
)
def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    """Return the RMS norm of `x1 + x2`, its reciprocal root mean square, and the sum itself."""
    return add_rms_norm(x1, x2, gamma, None, epsilon)


@operator(
    "npu_add_layer_norm(Tensor x1, Tensor x2, Tensor gamma, Tensor beta, float epsilon=1e-05, "
    "bool additional_output=False) -> (Tensor, Tensor, Tensor, Tensor)",
    Derivative("x1 x2 gamma beta", outputs=(0, 3), saved=only_shapes("beta"), keeps=(1, 2)),
    cost=costs.norm,
)
def npu_add_layer_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, additional_output: bool
) -> tuple[Tensor, ...]:
    """Return the layer norm of `x1 + x2`, its mean, its reciprocal deviation, and the sum.

    The sum is written only with `additional_output`.
    """
    total = _checked_sum(x1, x2)
    is_mixed = x1.dtype != x2.dtype
    text = f"x1 of {x1.dtype} does not go with x2 of {x2.dtype}"
    need(not is_mixed or torch.float32 in (x1.dtype, x2.dtype), text)
    result = total if is_mixed else x1
    _check_weight(result, gamma)
    need_dtypes((gamma.dtype,), beta)
    need_shape("beta", beta, gamma.shape)
    dims = _normalized_dims(total, gamma)
    mean = total.mean(dims, keepdim=True)
    rstd = ((total - mean).square().mean(dims, keepdim=True) + epsilon).rsqrt()
    y = ((total - mean) * rstd * gamma + beta).to(result.dtype)
    mean, rstd = (statistic.flatten(dims[0]) for statistic in (mean, rstd))
    return y, mean, rstd, total.to(y.dtype) if additional_output else unwritten_like(y)
