"""Finds the indices that the device would meet only as it runs."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from npu_async.ops.calls import OpCall
from npu_async.ops.row import Indices
from npu_async.ops.rulings import is_a_mask
from npu_async.ops.table import row_of


def has_bad_index(call: OpCall) -> bool:
    """Return whether a call on host tensors has an index that fails the device."""
    indices = row_of(call.op.name()).indices
    if indices is None:
        return False
    arguments = call.by_name()
    ignored = arguments["ignore_index"] if indices.are_classes else None
    bad = [
        index
        for index, size in _with_sizes(indices, arguments)
        if _is_out_of_bounds(index, -size if indices.may_be_negative else 0, size, ignored)
    ]
    return bool(bad) and _runs_with_zeros_for(bad, call)


def _is_out_of_bounds(index: Tensor, start: int, end: int, ignored: int | None) -> bool:
    if index.dtype not in (torch.int32, torch.int64):
        return False
    is_outside = (index < start) | (index >= end)
    if ignored is not None:
        is_outside &= index != ignored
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
    """Yield each tensor of indices, with the size of the dimension that it points into."""
    given, shape = arguments[indices.argument], arguments[indices.into].shape or (1,)
    if isinstance(given, Tensor):
        dimension = min(1, len(shape) - 1) if indices.are_classes else arguments.get("dim", 0)
        if -len(shape) <= dimension < len(shape):
            yield given, shape[dimension]
        return
    dimension = 0
    for index in given:
        if index is not None and is_a_mask(index.dtype):
            dimension += index.dim()
            continue
        if index is not None and dimension < len(shape):
            yield index, shape[dimension]
        dimension += 1
