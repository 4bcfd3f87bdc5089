"""Renumbers between a view's elements and the places where they lie, by arithmetic on ranges.

The cost depends on the number of rows or of damaged elements, and never on a tensor's size. Where
both are too many, the answer is a cover that is too wide.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy
from torch import Tensor

from npu_async.checks.damage.ranges import MAX_RANGES, NOTHING, Numbers, Ranges


class Layout(NamedTuple):
    """A view's sizes and strides, with the dimensions merged that follow each other in memory.

    Elements are numbered as `reshape(-1)` has them, and places count from the first element's.
    """

    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def merging(cls, sizes: Sequence[int], strides: Sequence[int]) -> "Layout":
        """Return the layout of a view that has at least one element."""
        merged = [(1, 1)]  # So the last dimension is always a row of neighbours, if only of one.
        for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
            inner_size, inner_stride = merged[-1]
            if stride == inner_size * inner_stride:
                merged[-1] = (size * inner_size, inner_stride)
            elif size > 1:
                merged.append((size, stride))
        return cls(*zip(*reversed(merged), strict=True))

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls.merging(tensor.shape, tensor.stride())

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def extent(self) -> int:
        """How many places there are from its first element to its last."""
        dimensions = zip(self.sizes, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in dimensions)

    def elements_at(self, places: Ranges) -> Ranges:
        """Return the elements that lie in any of these places, or more."""
        places &= Ranges.between(0, self.extent)
        if not places or len(self.sizes) == 1:
            return places
        if places.is_all_of(self.extent):
            return Ranges.between(0, self.numel)
        if places.count <= min(MAX_RANGES, self._rows) and self._is_one_to_one():
            elements, _ = self._look_up(places.numbers())
            return Ranges.covering(elements, elements + 1)
        if self._rows <= MAX_RANGES:
            return self._elements_by_rows(places)
        return Ranges.between(0, self.numel)

    def places_of(self, elements: Ranges) -> Ranges:
        """Return the places of these elements, or more."""
        if not elements or len(self.sizes) == 1:
            return elements
        if elements.is_all_of(self.numel) and self._is_dense():
            return Ranges.between(0, self.extent)
        width = self.sizes[-1]
        first_rows, end_rows = elements.firsts // width, -(-elements.ends // width)
        if (end_rows - first_rows).sum() > 2 * MAX_RANGES:
            return Ranges.between(0, self.extent)
        chosen, rows = _pairs(first_rows, end_rows)
        shifts = self._starts_of(rows) - rows * width
        firsts = numpy.maximum(elements.firsts[chosen], rows * width)
        ends = numpy.minimum(elements.ends[chosen], (rows + 1) * width)
        return Ranges.covering(firsts + shifts, ends + shifts)

    def filled_among(self, places: Ranges) -> Ranges:
        """Return those of the places that an element lies in, or fewer."""
        places &= Ranges.between(0, self.extent)
        if not places or self._is_dense():
            return places
        if places.count <= min(MAX_RANGES, self._rows) and self._is_one_to_one():
            _, filled = self._look_up(places.numbers())
            return Ranges.covering(filled, filled + 1)
        if self._rows <= MAX_RANGES:
            return places & self.places_of(Ranges.between(0, self.numel))
        return NOTHING

    @property
    def _rows(self) -> int:
        return math.prod(self.sizes[:-1])

    def _by_stride(self) -> list[int]:
        """Return the dimensions that have several elements, from the least stride up."""
        dimensions = (index for index, size in enumerate(self.sizes) if size > 1)
        return sorted(dimensions, key=self.strides.__getitem__)

    def _is_one_to_one(self) -> bool:
        """Return whether the strides nest, so that a place tells which element lies in it."""
        extent = 1
        for index in self._by_stride():
            if self.strides[index] < extent:
                return False
            extent += (self.sizes[index] - 1) * self.strides[index]
        return True

    def _is_dense(self) -> bool:
        return self.numel == self.extent and self._is_one_to_one()

    def _starts_of(self, rows: Numbers) -> Numbers:
        """Return the place at which each of these rows begins."""
        starts = numpy.zeros_like(rows)
        for size, stride in zip(self.sizes[-2::-1], self.strides[-2::-1], strict=True):
            rows, indices = numpy.divmod(rows, size)
            starts += indices * stride
        return starts

    def _look_up(self, places: Numbers) -> tuple[Numbers, Numbers]:
        """Return the elements in these places, and the places that have one."""
        rest, elements = places, numpy.zeros_like(places)
        is_filled = numpy.ones(len(places), bool)
        for index in reversed(self._by_stride()):
            indices, rest = numpy.divmod(rest, self.strides[index])
            is_filled &= indices < self.sizes[index]
            elements += indices * math.prod(self.sizes[index + 1 :])
        is_filled &= rest == 0
        return elements[is_filled], places[is_filled]

    def _elements_by_rows(self, places: Ranges) -> Ranges:
        """Cut each row's part out of the places."""
        width, starts = self.sizes[-1], self._starts_of(numpy.arange(self._rows))
        first_met = numpy.searchsorted(places.ends, starts, side="right")
        end_met = numpy.searchsorted(places.firsts, starts + width)
        if (end_met - first_met).sum() > 2 * MAX_RANGES:
            return Ranges.between(0, self.numel)
        rows, met = _pairs(first_met, end_met)
        shifts = rows * width - starts[rows]
        firsts = numpy.maximum(places.firsts[met], starts[rows])
        ends = numpy.minimum(places.ends[met], starts[rows] + width)
        return Ranges.covering(firsts + shifts, ends + shifts)


def _pairs(firsts: Numbers, ends: Numbers) -> tuple[Numbers, Numbers]:
    """Return every pair of a range's position and a number in that range, as two arrays."""
    lengths = ends - firsts
    positions = numpy.repeat(numpy.arange(len(lengths)), lengths)
    before = numpy.cumsum(lengths) - lengths
    return positions, numpy.arange(len(positions)) + (firsts - before)[positions]
