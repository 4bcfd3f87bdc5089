"""RMS and layer norms."""

from torch import Tensor

from npu_async.ops import costs
from npu_async.ops.declare import need, operator
from npu_async.ops.derivative import Derivative, only_shapes
from npu_async.ops.dtypes import need_floats, wide


def _normalized_dims(x: Tensor, gamma: Tensor) -> tuple[int, ...]:
    """Return the last dimensions of `x`, which `gamma` covers and the norm is taken over."""
    need_floats(x, gamma)
    fits = gamma.dim() > 0 and x.shape[-gamma.dim() :] == gamma.shape
    need(fits, f"gamma's shape {list(gamma.shape)} is not the end of the input's, {list(x.shape)}")
    return tuple(range(-gamma.dim(), 0))


def _rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    rstd = (wide(x).square().mean(_normalized_dims(x, gamma), keepdim=True) + epsilon).rsqrt()
    return (wide(x) * rstd * gamma).to(x.dtype), rstd.detach()


def _checked_sum(x1: Tensor, x2: Tensor) -> Tensor:
    need_floats(x1, x2)
    need(x1.shape == x2.shape, f"x1 has the shape {list(x1.shape)}, and x2 {list(x2.shape)}")
    return wide(x1) + x2


def add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float
) -> tuple[Tensor, ...]:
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
    return _rms_norm(self, gamma, epsilon)


@operator(
    "npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)",
    cost=costs.norm_backward,
)
def npu_rms_norm_backward(
    dy: Tensor, self: Tensor, gamma: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor]:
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
    ignores="additional_output",
    cost=costs.norm,
)
def npu_add_layer_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor, epsilon: float
) -> tuple[Tensor, ...]:
    """Return the layer norm of `x1 + x2`, its mean, its reciprocal deviation, and the sum."""
    total = _checked_sum(x1, x2)
    dims = _normalized_dims(total, gamma)
    mean = total.mean(dims, keepdim=True)
    rstd = ((total - mean).square().mean(dims, keepdim=True) + epsilon).rsqrt()
    return ((total - mean) * rstd * gamma + beta).to(x1.dtype), mean, rstd, total.to(x1.dtype)
