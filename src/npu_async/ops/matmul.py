"""Matmuls: plain, grouped by expert, and added to a gradient buffer."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_async.ops import cube_costs, workspaces
from npu_async.ops.declare import need, not_emulated, operator
from npu_async.ops.derivative import Derivative, only_shapes
from npu_async.ops.dtypes import FLOATS, need_dtypes, need_floats, wide
from npu_async.ops.kernel import has_values

NO_SPLIT, SPLIT_ROWS, SPLIT_INNER = -1, 0, 2  # the values of group_type
_GROUPED = (
    "(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, "
    "Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, "
    "Tensor[]? per_token_scale=None, {}? group_list=None, Tensor[]? activation_input=None, "
    "Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None, "
    "int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0, {}) "
    "-> Tensor[]"
)
_GROUPED_ADD = (
    "Tensor x, Tensor weight, Tensor group_list, *, bool transpose_x=True, "
    "bool transpose_weight=False, int group_type=2, int? group_list_type=0"
)

GroupList = Tensor | Sequence[int]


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


def group_rows(group_list: GroupList, kind: int | None, rows: int) -> list[slice]:
    """Return each group's slice of the rows.

    `kind` is group_list_type: 0 if the list has each group's end, and 1 if it has each one's size.
    """
    if kind not in (None, 0, 1):
        raise not_emulated(f"group_list_type={kind}")
    if isinstance(group_list, Tensor):
        need_dtypes((torch.int64,), group_list)
        need(group_list.dim() == 1, f"group_list should have 1 dimension, not {group_list.dim()}")
        group_list = group_list.tolist() if has_values(group_list) else [0] * len(group_list)
    edges = [0, *(itertools.accumulate(group_list) if kind else group_list)]
    fits = edges == sorted(edges) and edges[-1] <= rows
    need(fits, f"the groups should end in order within {rows} rows, not at {edges[1:21]}")
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def by_rows(
    x: Tensor, weights: Sequence[Tensor], groups: list[slice], biases: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Multiply each group of `x`'s rows by that group's weight."""
    need(len(groups) == len(weights), f"there are {len(groups)} groups, and {len(weights)} weights")
    triples = itertools.zip_longest(groups, weights, biases)
    return [product(x[rows], weight, bias) for rows, weight, bias in triples]


def by_inner(x: Tensor, weight: Tensor, groups: list[slice]) -> Tensor:
    """Return one product for each group of the inner dimension, as a weight's gradient needs."""
    check_product(x, weight)
    return torch.stack([product(x[:, inner], weight[inner]) for inner in groups])


def joined(parts: Sequence[Tensor], rows: int) -> Tensor:
    """Concatenate the groups' results, with zeros for the rows that are in no group."""
    result = torch.cat(list(parts))
    return torch.cat([result, result.new_zeros(rows - len(result), *result.shape[1:])])


def _unstacked(tensors: Sequence[Tensor], stacked_dim: int) -> list[Tensor]:
    """Return one tensor for each group, whether they came as a list or stacked in one."""
    is_stacked = len(tensors) == 1 and tensors[0].dim() == stacked_dim
    return list(tensors[0] if is_stacked else tensors)


def grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor] | None,
    group_list: GroupList | None,
    split_item: int | None,
    group_type: int | None,
    group_list_type: int | None,
    output_dtype: Any = None,
) -> list[Tensor]:
    """Multiply each group of `x` by its own weight, with groups split as `group_type` says."""
    need(x and weight, "Invalid inputs: neither x nor weight could be empty.")
    need(group_type is not None, "Requires manual passing group_type, current is None.")
    text = f"The group type must be -1, 0 or 2, but now is [{group_type}]"
    need(group_type in (NO_SPLIT, SPLIT_ROWS, SPLIT_INNER), text)
    text = f"Invalid value of split_item [{split_item}], which should only be one of 0/1/2/3."
    need(split_item in (None, 0, 1, 2, 3), text)
    if any(tensor.dtype not in (*FLOATS, torch.float64) for tensor in (*x, *weight)):
        raise not_emulated("quantized inputs")
    weights, biases = _unstacked(weight, 3), _unstacked(bias or [], 2)
    if group_type == SPLIT_INNER:
        need(group_list is not None and len(x) == 1, "group_type 2 needs one x, and a group_list")
        assert group_list is not None
        groups = group_rows(group_list, group_list_type, x[0].shape[-1])
        parts = [by_inner(x[0], weight[0], groups)]
    elif len(x) == 1 and group_list is not None:
        groups = group_rows(group_list, group_list_type, len(x[0]))
        parts = by_rows(x[0], weights, groups, biases)
    else:
        need(len(x) == len(weights), f"there are {len(x)} x, and {len(weights)} weights")
        parts = list(itertools.starmap(product, itertools.zip_longest(x, weights, biases)))
    if split_item in (2, 3) and group_type != SPLIT_INNER:
        parts = [joined(parts, sum(map(len, x)))]
    dtype = x[0].dtype if output_dtype is None else output_dtype
    return [torch.ops.aten.to.dtype(part, dtype) for part in parts]  # it takes a dtype's number


npu_grouped_matmul = operator(
    "npu_grouped_matmul"
    + _GROUPED.format(
        "Tensor",
        "int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None, "
        "int? weight_dtype=None, int? scale_dtype=None, int? per_token_scale_dtype=None",
    ),
    ignores="tuning_config",
    workspace=workspaces.grouped_matmul,
    cost=cube_costs.grouped_matmul,
)(grouped_matmul)


@operator(
    "npu_grouped_matmul.List" + _GROUPED.format("int[]", "ScalarType? output_dtype=None"),
    ignores="group_type group_list_type",
    takes=("x", "weight", "bias", "group_list", "split_item", "output_dtype"),
    workspace=workspaces.grouped_matmul,
    cost=cube_costs.grouped_matmul,
)
def _grouped_matmul_by_list(group_list: Sequence[int] | None, **arguments: Any) -> list[Tensor]:
    """Multiply as the older kernel does, whose groups are always rows and given by their ends."""
    groups = group_list or None
    return grouped_matmul(group_list=groups, group_type=SPLIT_ROWS, group_list_type=0, **arguments)


@operator(
    f"npu_grouped_matmul_add_(Tensor(a!) self, {_GROUPED_ADD}) -> Tensor(a!)",
    cost=cube_costs.grouped_matmul_add,
)
def npu_grouped_matmul_add_(
    self: Tensor, x: Tensor, weight: Tensor, group_list: Tensor, group_list_type: int | None
) -> Tensor:
    return self.copy_(_grouped_matmul_add(self, x, weight, group_list, group_list_type))


def _grouped_matmul_add(
    self: Tensor, x: Tensor, weight: Tensor, group_list: Tensor, group_list_type: int | None
) -> Tensor:
    """Return `self` plus each group's `x.T @ weight`."""
    need_dtypes((torch.float32,), self)
    added = by_inner(x.T, weight, group_rows(group_list, group_list_type, len(x)))
    need(added.numel() == self.numel(), f"self should hold {list(added.shape)} values")
    return self + added.view(self.shape)


operator(
    f"npu_grouped_matmul_add(Tensor self, {_GROUPED_ADD}) -> Tensor",
    cost=cube_costs.grouped_matmul_add,
)(_grouped_matmul_add)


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
    need(input.dim() == 2, f"input should have 2 dimensions, not {input.dim()}")
    return product(input, weight.T, bias).to(input.dtype)


@operator(
    "_npu_matmul_add_fp32(Tensor x, Tensor weight, Tensor(a!) C) -> ()",
    cost=cube_costs.matmul("x", "weight", transposes="x"),
    library="atb",
)
def _npu_matmul_add_fp32(x: Tensor, weight: Tensor, C: Tensor) -> None:
    wanted = x.shape[-1:] + weight.shape[-1:]
    need(C.shape == wanted, f"C should have the shape {list(wanted)}, not {list(C.shape)}")
    add_product(x, weight, C)
