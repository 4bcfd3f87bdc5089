"""Finds the indices that the device would meet only as it runs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from npu_async.ops.calls import OpCall
from npu_async.ops.row import WIDE_INTS, Bound, Indices
from npu_async.ops.rulings import is_a_mask
from npu_async.ops.table import row_of


def has_bad_index(call: OpCall) -> bool:
    """Return whether a call on host tensors has an index that fails the device."""
    indices = row_of(call.op.name()).indices
    if indices is None:
        return False
    arguments = call.by_name()
    bad = [
        index
        for index, size in _with_sizes(indices, arguments)
        if _is_out_of_bounds(index, size, indices, arguments)
    ]
    return bool(bad) and _runs_with_zeros_for(bad, call)


def _is_out_of_bounds(
    index: Tensor, size: int, indices: Indices, arguments: Mapping[str, Any]
) -> bool:
    if index.dtype not in WIDE_INTS:
        return False
    least = -1 if indices.bound is Bound.LABELS else -size if indices.may_be_negative else 0
    is_outside = (index < least) | (index >= size)
    if indices.bound is Bound.CLASSES:
        is_outside &= index != arguments["ignore_index"]
    return bool(is_outside.any())


def _runs_with_zeros_for(bad: list[Tensor], call: OpCall) -> bool:
    """Return whether nothing else is wrong with the call, which would fail it on the host."""

    def stand_in_for(tensor: Tensor) -> Tensor:
        is_bad = any(tensor is index for index in bad)
        return torch.zeros_like(tensor) if is_bad else tensor.detach().clone()

    arguments = tree_map_only(Tensor, stand_in_for, call.by_name())
    try:
        call.op(**arguments)
    except (IndexError, RuntimeError):
        return False
    return True


def _with_sizes(indices: Indices, arguments: Mapping[str, Any]) -> Iterator[tuple[Tensor, int]]:
    """Yield each tensor of indices, with the size that they have to stay below."""
    given, shape = arguments[indices.argument], arguments[indices.into].shape or (1,)
    if isinstance(given, Tensor):
        if (size := _size_for(indices.bound, shape, arguments)) is not None:
            yield given, size
        return
    dimension = 0
    for index in given:
        if index is not None and is_a_mask(index.dtype):
            dimension += index.dim()
            continue
        if index is not None and dimension < len(shape):
            yield index, shape[dimension]
        dimension += 1


def _size_for(bound: Bound, shape: Sequence[int], arguments: Mapping[str, Any]) -> int | None:
    """Return what one tensor of indices has to stay below, or None if the dimension is bad."""
    if bound in (Bound.ELEMENTS, Bound.OUTPUT_SIZE):
        return math.prod(shape if bound is Bound.ELEMENTS else arguments["output_size"])
    dimensions = {Bound.CLASSES: min(1, len(shape) - 1), Bound.LABELS: -1}
    dimension = dimensions.get(bound, arguments.get("dim", 0))
    return shape[dimension] if -len(shape) <= dimension < len(shape) else None
