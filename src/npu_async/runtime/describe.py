"""Turns torch's objects into what a logged call says of them."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import ReduceOp

from npu_async.device.formats import Format
from npu_async.events.base import Span, TensorMeta
from npu_async.events.inputs import Access, Collective
from npu_async.hccl.support import REDUCE_OPS
from npu_async.ops.overruns import overruns, use_in_words


def tensor_meta(tensor: torch.Tensor, block: int | None, internal: Format | None) -> TensorMeta:
    """Return what the log says of a tensor in that block, with its internal format if any."""
    layout = _layout(tensor) if tensor.layout is torch.strided else "sparse"
    dtype, shape = _name_of(tensor.dtype), tuple(tensor.shape)
    if overruns(tensor):
        nbytes = tensor.untyped_storage().nbytes()
        return TensorMeta(block, dtype, shape, layout, storage_bytes=nbytes)
    if internal is None:
        return TensorMeta(block, dtype, shape, layout)
    return TensorMeta(block, dtype, shape, layout, internal.name, int(tensor.storage_offset()))


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _layout(tensor: torch.Tensor) -> str:
    """Return how a tensor's elements lie: contiguous, channels last, permuted or with gaps."""
    if tensor.is_contiguous():
        return "contiguous"
    formats = (torch.channels_last, torch.channels_last_3d)
    if any(tensor.is_contiguous(memory_format=memory_format) for memory_format in formats):
        return "channels_last"
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return "permuted" if tensor.permute(by_stride).is_contiguous() else "gapped"


def reduction_of(op: Any) -> tuple[str, Any]:
    """Return a reduction's name and its factor, which is 1 unless it is a PREMUL_SUM."""
    name = op if isinstance(op, str) else getattr(getattr(op, "op", op), "name", "").lower()
    if name not in REDUCE_OPS or (name == "premul_sum" and not isinstance(op, ReduceOp)):
        raise ValueError(
            f"op must be 'sum', 'avg', 'product', 'max', 'min' or a torch.distributed.ReduceOp, "
            f"not {op!r}"
        )
    factor = op.__getstate__()[1] if name == "premul_sum" else 1.0
    if isinstance(factor, torch.Tensor) and overruns(factor):
        raise RuntimeError(use_in_words("PREMUL_SUM", factor))
    return name, factor


def span_of(tensor: torch.Tensor, block: int) -> Span:
    """Return the bytes of its block that a tensor covers, with its strides if it has gaps."""
    itemsize, sizes = tensor.itemsize, tensor.shape
    start = int(tensor.storage_offset()) * itemsize
    if tensor.is_contiguous():
        return Span(block, start, start + tensor.nbytes, ())
    strides = (itemsize * stride for stride in tensor.stride())
    dimensions = [*zip(sizes, strides, strict=True), (itemsize, 1)]
    length = 1 + sum((size - 1) * step for size, step in dimensions) if all(sizes) else 0
    has_gaps = length > math.prod(sizes) * itemsize
    steps = tuple(itertools.chain.from_iterable(dimensions)) if has_gaps else ()
    return Span(block, start, start + length, steps)


def overwrites_inputs(call: Collective, me: int) -> bool:
    """Return whether a collective works in place on the member at position `me`."""
    if call.name == "broadcast":
        return call.root != me
    if call.name == "reduce":
        return call.root == me
    return call.name.startswith("all_reduce")


def _spans_on_device(
    tensors: Sequence[torch.Tensor], metas: Sequence[TensorMeta]
) -> tuple[Span, ...]:
    pairs = zip(tensors, metas, strict=True)
    return tuple(span_of(tensor, meta.block) for tensor, meta in pairs if meta.block)


def access_of(
    call: Collective, me: int, sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor]
) -> Access:
    """Return the memory that a collective reads and writes on the member at position `me`."""
    reads, writes = _spans_on_device(sent, call.inputs), _spans_on_device(received, call.outputs)
    if overwrites_inputs(call, me):
        reads, writes = (), reads
    return Access(call.name, reads, writes, call.op, device=call.device, source=call.source)
