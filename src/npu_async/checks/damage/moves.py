"""Where the ops that join, split and pad tensors put each element, at any size."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from npu_async.checks.damage.layouts import Layout
from npu_async.checks.damage.ranges import NOTHING, Ranges

Arguments = Mapping[str, Any]
MarksOf = Callable[[Tensor], Ranges]


def placed(
    op: str, arguments: Arguments, results: Sequence[Tensor], marks_of: MarksOf
) -> list[Ranges] | None:
    """Return the damaged elements of each result, or None if this call needs another way."""
    if not all(map(Tensor.numel, results)) and op != "split_with_sizes_copy":
        return None
    place = PLACINGS.get(op)
    return place(arguments, results, marks_of) if place else None


def _columns(rows: int, widths: Sequence[int]) -> Iterator[tuple[Layout, int]]:
    """Yield the layout and the first place of each band of columns in a matrix."""
    start, pitch = 0, sum(widths)
    for width in widths:
        yield Layout.merging((rows, width), (pitch, 1)), start
        start += width


def _side_by_side(
    tensors: Sequence[Tensor], rows: int, widths: Sequence[int], marks_of: MarksOf
) -> list[Ranges]:
    """Return the marks of a matrix in which each tensor fills a band of columns, row by row."""
    joined = NOTHING
    for tensor, (band, start) in zip(tensors, _columns(rows, widths), strict=True):
        joined |= band.places_of(marks_of(tensor)).shifted(start)
    return [joined]


def _cat_or_stack(
    arguments: Arguments, results: Sequence[Tensor], marks_of: MarksOf
) -> list[Ranges]:
    tensors, rows = arguments["tensors"], math.prod(results[0].shape[: arguments["dim"]])
    return _side_by_side(tensors, rows, [tensor.numel() // rows for tensor in tensors], marks_of)


def _chunk_cat(
    arguments: Arguments, results: Sequence[Tensor], marks_of: MarksOf
) -> list[Ranges] | None:
    """Each tensor is padded at its end to equal chunks, and a row has one chunk of each."""
    if arguments["dim"] != 0:
        return None
    tensors, rows = arguments["tensors"], arguments["num_chunks"]
    widths = [-(-len(tensor) // rows) * math.prod(tensor.shape[1:]) for tensor in tensors]
    return _side_by_side(tensors, rows, widths, marks_of)


def _split(
    arguments: Arguments, results: Sequence[Tensor], marks_of: MarksOf
) -> list[Ranges] | None:
    whole = arguments["self"]
    if not whole.numel():
        return None
    rows = math.prod(whole.shape[: arguments["dim"]])
    bands = _columns(rows, [result.numel() // rows for result in results])
    return [
        band.elements_at(marks_of(whole).shifted(-start)) if band.numel else NOTHING
        for band, start in bands
    ]


def _pad(arguments: Arguments, results: Sequence[Tensor], marks_of: MarksOf) -> list[Ranges] | None:
    tensor, pads, shape = arguments["self"], arguments["pad"], results[0].shape
    if min(pads, default=0) < 0:
        return None
    strides = [math.prod(shape[index + 1 :]) for index in range(len(shape))]
    start = sum(before * stride for before, stride in zip(pads[::2], strides[::-1], strict=False))
    return [Layout.merging(tensor.shape, strides).places_of(marks_of(tensor)).shifted(start)]


PLACINGS: dict[str, Callable[[Arguments, Sequence[Tensor], MarksOf], list[Ranges] | None]] = {
    "cat": _cat_or_stack,
    "stack": _cat_or_stack,
    "_chunk_cat": _chunk_cat,
    "split_with_sizes_copy": _split,
    "constant_pad_nd": _pad,
}
