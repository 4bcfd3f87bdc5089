"""The operators of grouped matmuls, and the calls that torch_npu and CANN refuse."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_async.ops import cube_costs, integers, workspaces
from npu_async.ops.declare import kernel, need, note, operator
from npu_async.ops.dtypes import HALF, need_dims, need_dtypes
from npu_async.ops.grouped_products import (
    ACTIVATIONS,
    ENDS,
    JOINED,
    NO_SPLIT,
    PAIRS,
    SPLIT_INNER,
    SPLIT_ROWS,
    by_inner,
    grouped_matmul,
)

_MOST_TENSORS, _MOST_GROUPS, _LONGEST_ROW = 128, 1024, 65535
_GROUPED = (
    "(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, "
    "Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, "
    "Tensor[]? per_token_scale=None, {}? group_list=None, Tensor[]? activation_input=None, "
    "Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None, "
    "int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0, {}) "
    "-> Tensor[]"
)
_OF_BOTH = (
    "x weight bias scale antiquant_scale antiquant_offset group_list split_item output_dtype"
).split()
_GROUPED_ADD = (
    "Tensor x, Tensor weight, Tensor group_list, *, bool transpose_x=True, "
    "bool transpose_weight=False, int group_type=2, int? group_list_type=0"
)


def _check_tensors(
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor] | None,
    split_item: int | None,
    output_dtype: Any,
    **_: object,
) -> None:
    """Refuse what neither overload takes."""
    need(x and weight, "Invalid inputs: neither x nor weight could be empty.")
    text = f"Invalid value of split_item [{split_item}], which should only be one of 0/1/2/3."
    need(split_item in (None, 0, 1, 2, 3), text)
    need(max(len(x), len(weight)) <= _MOST_TENSORS, f"a list holds at most {_MOST_TENSORS} tensors")
    for part in x:
        need_dims("x", part, 2, 2 if split_item in JOINED else 6)
    for part in weight:
        need_dims("weight", part, 2, 3 if len(weight) == 1 else 2)
    for factor in (*x, *weight):
        row = factor.shape[-2 if workspaces.is_transposed(factor) else -1]
        need(row <= _LONGEST_ROW, f"a factor has rows of {row}, and the limit is {_LONGEST_ROW}")
    if (dtype := x[0].dtype).is_floating_point:
        need_dtypes((dtype,), *x)
        need_dtypes((torch.float32 if dtype == torch.bfloat16 else dtype,), *bias or ())
        wanted = integers.dtype_of(output_dtype, dtype)
        need(wanted == dtype, f"an x of {dtype} cannot give {wanted}")


def _check_not_transposed(x: list[Tensor]) -> None:
    is_transposed = any(map(workspaces.is_transposed, x))
    need(not is_transposed, "x can not be transposed, unless group_type is 2")


def _check(
    group_list: Tensor | None,
    group_type: int | None,
    group_list_type: int | None,
    act_type: int | None,
    **same: Any,
) -> None:
    """Refuse a call whose groups are on the device."""
    need(group_type is not None, "Requires manual passing group_type, current is None.")
    text = f"The group type must be -1, 0 or 2, but now is [{group_type}]"
    need(group_type in (NO_SPLIT, SPLIT_ROWS, SPLIT_INNER), text)
    _check_tensors(**same)
    x, is_joined = same["x"], same["split_item"] in JOINED
    need(not act_type or act_type in ACTIVATIONS, f"act_type {act_type} is not supported")
    if group_list is not None:
        need(len(group_list) <= _MOST_GROUPS, f"it takes at most {_MOST_GROUPS} groups")
    if group_list_type == PAIRS:
        text = "group_list_type 2 is for group_type 0, with integers"
        need(group_type == SPLIT_ROWS and not x[0].is_floating_point(), text)
    if group_type == SPLIT_INNER:
        need(not same["bias"], "When groupType is 2, bias must be empty.")
        need(x[0].mT.is_contiguous(), "When groupType is 2, x should be transposed.")
        return
    _check_not_transposed(x)
    if group_type == NO_SPLIT:
        need(not is_joined, "When splitItem is 2/3, groupType can not be -1.")
    else:
        need(is_joined, "group_type 0 gives one result, so split_item should be 2 or 3")


def _check_by_list(group_list: Sequence[int] | None, **same: Any) -> None:
    """Refuse a call of the older kernel, for which torch_npu takes each weight for a matrix."""
    _check_tensors(**same)
    _check_not_transposed(same["x"])
    first = same["weight"][0]
    fits = first.dim() == 2 or (same["split_item"] in JOINED and first.shape[1] == first.shape[2])
    need(fits, "with a list as group_list, each group needs a weight of its own")


@operator(
    "npu_grouped_matmul"
    + _GROUPED.format(
        "Tensor",
        "int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None, "
        "int? weight_dtype=None, int? scale_dtype=None, int? per_token_scale_dtype=None",
    ),
    ignores="tuning_config",
    takes=[*_OF_BOTH, "per_token_scale", "group_type", "group_list_type", "act_type"],
    workspace=workspaces.grouped_matmul,
    cost=cube_costs.grouped_matmul,
    check=_check,
)
def npu_grouped_matmul(**arguments: Any) -> list[Tensor]:
    """Multiply each group of `x` by its own weight, with groups split as `group_type` says."""
    return grouped_matmul(**arguments)


@operator(
    "npu_grouped_matmul.List" + _GROUPED.format("int[]", "ScalarType? output_dtype=None"),
    ignores="per_token_scale group_type group_list_type act_type",
    takes=_OF_BOTH,
    workspace=workspaces.grouped_matmul,
    cost=cube_costs.grouped_matmul,
    check=_check_by_list,
)
def _by_list(group_list: Sequence[int] | None, **arguments: Any) -> list[Tensor]:
    """Multiply as the older kernel does, whose groups are always rows and given by their ends."""
    return grouped_matmul(
        group_list=group_list or None, group_type=SPLIT_ROWS, group_list_type=ENDS, **arguments
    )


def _add(self: Tensor, x: Tensor, weight: Tensor, group_list: Tensor) -> Tensor:
    need_dtypes((torch.float32,), self)
    need_dims("x", x, 2, 2)
    added = by_inner(x.T, weight, group_list, ENDS)
    need(added.numel() == self.numel(), f"self should hold {list(added.shape)} values")
    return self.add_(added.view(self.shape))


def _check_add(x: Tensor, weight: Tensor, group_list_type: int | None, **_: object) -> None:
    need_dtypes(HALF, x, weight)
    if group_list_type:
        note("ignores group_list_type on an A2 or A3, and takes group_list for the groups' ends")


npu_grouped_matmul_add_ = operator(
    f"npu_grouped_matmul_add_(Tensor(a!) self, {_GROUPED_ADD}) -> Tensor(a!)",
    ignores="group_list_type",
    cost=cube_costs.grouped_matmul_add,
    check=_check_add,
)(_add)
add_in_place = kernel(
    "npu_groupmatmul_add_fp32", _add, writes=["self"], cost=cube_costs.grouped_matmul_add
)


@operator(f"npu_grouped_matmul_add(Tensor self, {_GROUPED_ADD}) -> Tensor", on_host=True)
def npu_grouped_matmul_add(self: Tensor, **arguments: Any) -> Tensor:
    """Add each group's `x.T @ weight` to `self`, which changes in spite of the schema.

    Return a copy of the sum.
    """
    total: Tensor = npu_grouped_matmul_add_(self.detach(), **arguments)
    return total.clone()
