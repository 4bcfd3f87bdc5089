"""Matmuls: plain, and added to a gradient buffer."""

import torch
from torch import Tensor

from npu_async.ops import cube_costs, workspaces
from npu_async.ops.declare import need, operator
from npu_async.ops.derivative import Derivative, only_shapes
from npu_async.ops.dtypes import need_dims, need_dtypes, need_floats, wide


def check_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    """Refuse matrices whose dtypes or shapes do not let them be multiplied."""
    need_floats(x, weight, bias)
    need(x.dtype == weight.dtype, f"the matrices are of {x.dtype} and {weight.dtype}")
    text = f"the k-axes of the shapes {list(x.shape)} and {list(weight.shape)} should be the same"
    need(weight.dim() == 2 and x.shape[-1:] == weight.shape[:1], text)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight + bias`, in float32."""
    check_product(x, weight, bias)
    result = wide(x) @ wide(weight)
    return result if bias is None else result + bias


def add_product(x: Tensor, weight: Tensor, total: Tensor) -> Tensor:
    """Add `x.T @ weight` to a float32 total, in place."""
    need_dtypes((torch.float32,), total)
    return total.add_(product(x.T, weight))


def _workspace_of_linear(call: workspaces.WorkspaceCall) -> int:
    input, weight = call.tensors("input", "weight")
    return workspaces.packing_factors(call) + workspaces.product_of(input, weight.T)


@operator(
    "npu_linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor",
    Derivative("input weight bias", saved=only_shapes("bias")),
    workspace=_workspace_of_linear,
    cost=cube_costs.matmul("input", "weight", transposes="weight"),
)
def npu_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `input @ weight.T + bias`. Like `mm`, it takes floats of different dtypes."""
    need_floats(input, weight)
    need_dims("input", input, 2, 2)
    need_dims("weight", weight, 2, 2)
    return product(wide(input), wide(weight).T, bias).to(input.dtype)


@operator(
    "_npu_matmul_add_fp32(Tensor x, Tensor weight, Tensor(a!) C) -> ()",
    cost=cube_costs.matmul("x", "weight", transposes="x"),
    library="atb",
)
def _npu_matmul_add_fp32(x: Tensor, weight: Tensor, C: Tensor) -> None:
    wanted = x.shape[-1:] + weight.shape[-1:]
    need(C.shape == wanted, f"C should have the shape {list(wanted)}, not {list(C.shape)}")
    add_product(x, weight, C)
