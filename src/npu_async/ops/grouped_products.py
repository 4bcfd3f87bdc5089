"""What a grouped matmul computes: its groups, and each one's product in floats or integers."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_async.ops import integers
from npu_async.ops.activations import fast_gelu
from npu_async.ops.declare import need, not_emulated
from npu_async.ops.dtypes import HALF, need_dims, need_dtypes, need_shape, with_unwritten_rows
from npu_async.ops.kernel import has_values
from npu_async.ops.matmul import check_product, product
from npu_async.ops.workspaces import is_transposed

NO_SPLIT, SPLIT_ROWS, SPLIT_INNER = -1, 0, 2  # the values of group_type
ENDS, SIZES, PAIRS = 0, 1, 2  # the values of group_list_type
JOINED = (2, 3)  # the values of split_item that give one result
ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    1: F.relu,
    2: lambda x: F.gelu(x, approximate="tanh"),
    4: lambda x: fast_gelu(x.float()),
    5: F.silu,
}
_SCALES_OF_A_RESULT = {
    torch.int8: integers.PACKED_SCALES,
    torch.float16: (torch.float32,),
    torch.bfloat16: (torch.bfloat16,),
}

GroupList = Tensor | Sequence[int]


@dataclass(frozen=True)
class _Expert:
    """One group's weight and what goes with it, under upstream's names."""

    weight: Tensor
    bias: Tensor | None
    scale: Tensor | None
    antiquant_scale: Tensor | None
    antiquant_offset: Tensor | None

    def apply(self, x: Tensor, of_tokens: Tensor | None, dtype: torch.dtype, act: int) -> Tensor:
        """Return the group's result, in the way that the dtypes of its factors call for."""
        weight = integers.unpacked(self.weight, is_transposed(self.weight))
        need_shape("bias", self.bias, weight.shape[-1:])
        if x.is_floating_point():
            need(self.scale is None and of_tokens is None, "scales are for an x of integers")
            need(not act, "only an x of integers takes an activation")
            return product(x, self._in_floats(weight, x.dtype), self.bias).to(dtype)
        need(self.antiquant_scale is None, "antiquant_scale is for an x of floats")
        if (x.dtype, self.weight.dtype) == (torch.int8, torch.int32):
            raise not_emulated("an x of int8 and a weight of int4")
        need_dtypes((torch.int8, torch.int32), x)
        need_dtypes((x.dtype,), self.weight)
        need_dtypes((torch.int32, torch.bfloat16), self.bias)
        values = integers.unpacked(x)
        need_shape("a weight", weight, (values.shape[-1], weight.shape[-1]))
        if dtype == torch.int32:
            exact = integers.exact_product(values, weight)
            return (exact if self.bias is None else exact + self.bias).to(dtype)
        need(self.scale is not None, "integers need a scale")
        assert self.scale is not None
        if x.dtype == torch.int32:
            result = self._of_int4(values, weight, self.scale, of_tokens, dtype)
        else:
            need(dtype in _SCALES_OF_A_RESULT, f"integers cannot give {dtype}")
            need(of_tokens is None or dtype in HALF, f"per_token_scale cannot give {dtype}")
            need_dtypes(_SCALES_OF_A_RESULT[dtype], self.scale)
            need_shape("scale", self.scale, weight.shape[-1:])
            exact = integers.exact_product(values, weight)
            result = integers.scaled(exact, self.scale, of_tokens, self.bias)
        return integers.rounded(ACTIVATIONS[act](result) if act else result, dtype, self.scale)

    def _in_floats(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        scale, offset = self.antiquant_scale, self.antiquant_offset
        if weight.is_floating_point():
            need(scale is None and offset is None, "antiquant_scale is for a weight of integers")
            return weight
        need(dtype in HALF, f"a weight of integers does not go with an x of {dtype}")
        need_dtypes((torch.int8,), weight)
        is_int4 = self.weight.dtype == torch.int32
        text = "a weight of integers needs antiquant_scale and antiquant_offset"
        need(scale is not None and (is_int4 or offset is not None), text)
        assert scale is not None
        need_dtypes((dtype,), scale, offset)
        groups = scale.shape[:-1] if is_int4 else ()
        need_shape("antiquant_scale", scale, (*groups, weight.shape[-1]))
        need_shape("antiquant_offset", offset, scale.shape)
        return integers.dequantized(weight, scale, offset).to(dtype)

    def _of_int4(
        self, x: Tensor, weight: Tensor, scale: Tensor, of_tokens: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        need(dtype in HALF and self.bias is None, "int4 gives half precision, and takes no bias")
        need_dtypes(integers.PACKED_SCALES, scale)
        need_shape("scale", scale, (*scale.shape[:-1], weight.shape[-1]))
        result = x.float() @ integers.dequantized(weight, scale, None)
        return result if of_tokens is None else result * of_tokens


def _experts(weight: list[Tensor], **others: list[Tensor] | None) -> list[_Expert]:
    """Return each group's tensors, whether they came in lists or stacked like the weights."""
    is_stacked = len(weight) == 1 and weight[0].dim() == 3
    weights = list(weight[0] if is_stacked else weight)
    columns: list[Any] = [weights]
    for name in (field.name for field in fields(_Expert)[1:]):
        tensors = others.get(name) or []
        each = list(tensors[0] if is_stacked and len(tensors) == 1 else tensors)
        text = f"there are {len(weights)} weights, and {len(each)} of {name}"
        need(not tensors or len(each) == len(weights), text)
        columns.append(each)
    return list(itertools.starmap(_Expert, itertools.zip_longest(*columns)))


def _numbers(group_list: GroupList, kind: int) -> list[Any]:
    if not isinstance(group_list, Tensor):
        return list(group_list)
    need_dtypes((torch.int64,), group_list)
    dims = 2 if kind == PAIRS else 1
    need_dims("group_list", group_list, dims, dims)
    if kind == PAIRS:
        need_shape("group_list", group_list, (len(group_list), 2))
    if has_values(group_list):
        return group_list.tolist()
    return [[0, 0] if kind == PAIRS else 0] * len(group_list)


def group_rows(group_list: GroupList, kind: int | None, rows: int) -> list[tuple[int, slice]]:
    """Return each group's index and its slice of the rows.

    The list has each group's end, each one's size, or pairs of an index and a size.
    """
    kind = kind or ENDS
    need(kind in (ENDS, SIZES, PAIRS), f"group_list_type should be 0 to 2, not {kind}")
    numbers = _numbers(group_list, kind)
    need(numbers, "group_list should not be empty")
    indices: Sequence[int] = range(len(numbers))
    if kind == PAIRS:
        indices, numbers = [index for index, _ in numbers], [size for _, size in numbers]
        need(all(0 <= index < len(numbers) for index in indices), "a group's index is out of range")
    edges = [0, *(numbers if kind == ENDS else itertools.accumulate(numbers))]
    fits = edges == sorted(edges) and edges[-1] <= rows
    need(fits, f"the groups should end in order within {rows} rows, not at {edges[1:21]}")
    return list(zip(indices, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))


def by_inner(x: Tensor, weight: Tensor, group_list: GroupList, kind: int | None) -> Tensor:
    """Return one product for each group of the inner dimension, as a weight's gradient needs."""
    check_product(x, weight)
    groups = group_rows(group_list, kind, x.shape[-1])
    return torch.stack([product(x[:, inner], weight[inner]) for _, inner in groups])


def grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    group_list: GroupList | None,
    split_item: int | None,
    group_type: int | None,
    group_list_type: int | None,
    output_dtype: Any = None,
    per_token_scale: list[Tensor] | None = None,
    act_type: int | None = 0,
    **of_experts: list[Tensor] | None,
) -> list[Tensor]:
    """Multiply each group of `x` by its own weight, with groups split as `group_type` says."""
    dtype = integers.dtype_of(output_dtype, x[0].dtype)
    if group_type == SPLIT_INNER:
        need(group_list is not None and len(x) == 1, "group_type 2 needs one x, and a group_list")
        assert group_list is not None
        if split_item not in JOINED:
            raise not_emulated("a result for each group of the inner dimension")
        return [by_inner(x[0], weight[0], group_list, group_list_type).to(dtype)]
    experts, of_tokens = _experts(weight, **of_experts), None
    if per_token_scale:
        need(len(x) == len(weight) == 1, "per_token_scale needs one x and one weight")
        need_dtypes((torch.float32,), per_token_scale[0])
        need_shape("per_token_scale", per_token_scale[0], x[0].shape[:1])
        of_tokens = per_token_scale[0][:, None]
    if len(x) == 1 and group_list is not None:
        groups = group_rows(group_list, group_list_type, len(x[0]))
        text = f"there are {len(groups)} groups, and {len(experts)} weights"
        need(len(groups) == len(experts), text)
        inputs = [
            (experts[index], x[0][rows], None if of_tokens is None else of_tokens[rows])
            for index, rows in groups
        ]
    else:
        need(len(x) == len(experts), f"there are {len(x)} x, and {len(experts)} weights")
        inputs = [(expert, part, of_tokens) for expert, part in zip(experts, x, strict=True)]
    parts = [expert.apply(part, scales, dtype, act_type or 0) for expert, part, scales in inputs]
    if split_item not in JOINED:
        return parts
    widths = [part.shape[-1] for part in parts]
    need(all(width == widths[0] for width in widths), "the weights differ in their columns")
    return [with_unwritten_rows(torch.cat(parts), sum(map(len, x)))]
