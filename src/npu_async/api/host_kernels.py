"""Runs a launch's op on the CPU, with the results that the device would give."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from npu_async.compat import lacks_the_dtype
from npu_async.ops.calls import OpCall
from npu_async.ops.dtypes import HALF
from npu_async.ops.rulings import runs_on_the_cpu


def run_kernel(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], packs_above: int
) -> Any:
    """Return the op's results. New ones with more dimensions than `packs_above` are contiguous."""
    try:
        results = op(*args, **kwargs)
    except RuntimeError as error:
        call = OpCall(op, args, kwargs)
        halves = [tensor.dtype for _, tensor in call.tensors() if tensor.dtype in HALF]
        if not halves or not lacks_the_dtype(error) or runs_on_the_cpu(op):
            raise
        results = _run_widened(call, halves[-1])
    if op.is_view or op._schema.is_mutable:
        return results
    if isinstance(results, Tensor):
        return _packed(results, packs_above)
    return tree_map_only(Tensor, lambda result: _packed(result, packs_above), results)


def _packed(result: Tensor, packs_above: int) -> Tensor:
    is_plain = result.layout is torch.strided and not result.is_nested
    return result.contiguous() if is_plain and result.dim() > packs_above else result


def _run_widened(call: OpCall, half: torch.dtype) -> Any:
    """Run in float32 an op whose CPU kernel has no half-precision form."""
    formals = call.op._schema.arguments
    wide = {
        id(tensor): tensor.float() if tensor.dtype in HALF else tensor
        for _, tensor in call.tensors()
    }
    args, kwargs = tree_map_only(Tensor, lambda tensor: wide[id(tensor)], (call.args, call.kwargs))
    results = call.op(*args, **kwargs)
    written = {}
    for position, tensor in call.tensors():
        if formals[position].is_write:
            widened = wide[id(tensor)]
            written[id(widened)] = tensor.resize_(widened.shape).copy_(widened)

    def narrowed(result: Tensor) -> Tensor:
        if id(result) in written:
            return written[id(result)]
        return result.to(half) if result.dtype is torch.float32 else result

    return tree_map_only(Tensor, narrowed, results)
