"""Sets of whole numbers that are kept as ranges, so that a flat buffer's marks take no room."""

from collections.abc import Callable

import numpy
from numpy.typing import NDArray

Mask = NDArray[numpy.bool_]
Numbers = NDArray[numpy.int64]

# Work that would take more ranges than about this many gives a cover that is too wide.
MAX_RANGES = 1 << 18


class Ranges:
    """An immutable set of whole numbers.

    `edges` ascend, and are by turns a range's first number and one past its last.
    """

    __slots__ = ("edges",)

    def __init__(self, edges: Numbers) -> None:
        self.edges = edges

    @classmethod
    def between(cls, start: int, end: int) -> "Ranges":
        """Return the numbers from `start` up to, but without, `end`."""
        return cls.of([start, end] if start < end else [])

    @classmethod
    def of(cls, edges: list[int]) -> "Ranges":
        """Return the set that has these edges."""
        return cls(numpy.array(edges, numpy.int64))

    @classmethod
    def where(cls, mask: Mask) -> "Ranges":
        """Return the positions at which a flat mask is true."""
        return cls(numpy.flatnonzero(numpy.diff(mask, prepend=False, append=False)))

    @classmethod
    def covering(cls, firsts: Numbers, ends: Numbers) -> "Ranges":
        """Return the union of ranges that are not empty. They may overlap, and be in any order."""
        order = numpy.argsort(firsts, kind="stable")
        firsts, ends = firsts[order], numpy.maximum.accumulate(ends[order])
        has_gap = firsts[1:] > ends[:-1]
        firsts = numpy.concatenate((firsts[:1], firsts[1:][has_gap]))
        ends = numpy.concatenate((ends[:-1][has_gap], ends[-1:]))
        return cls(numpy.column_stack((firsts, ends)).ravel())

    @property
    def firsts(self) -> Numbers:
        return self.edges[::2]

    @property
    def ends(self) -> Numbers:
        return self.edges[1::2]

    @property
    def count(self) -> int:
        """How many numbers it has."""
        return int((self.ends - self.firsts).sum())

    def numbers(self) -> Numbers:
        """Return each of its numbers."""
        lengths = self.ends - self.firsts
        before = numpy.cumsum(lengths) - lengths
        shifts: Numbers = numpy.repeat(self.firsts - before, lengths)
        return shifts + numpy.arange(len(shifts), dtype=numpy.int64)

    def shifted(self, by: int) -> "Ranges":
        return Ranges(self.edges + by)

    def mask(self, length: int) -> Mask:
        """Return a flat mask that is true at these positions."""
        lengths = numpy.diff(self.edges, prepend=0, append=length)
        return numpy.repeat(numpy.arange(len(lengths)) % 2 == 1, lengths)

    def is_all_of(self, length: int) -> bool:
        """Return whether it has just the numbers from 0 up to `length`."""
        return len(self.edges) == 2 and self.edges.tolist() == [0, length]

    def as_bytes(self, start: int, itemsize: int) -> "Ranges":
        """Return the bytes of these elements, in an array that begins at the byte `start`."""
        return Ranges(self.edges * itemsize + start)

    def as_elements(self, start: int, itemsize: int) -> "Ranges":
        """Return the elements that have any of these bytes, in such an array."""
        if len(self.edges) == 2:
            first, end = self.edges.tolist()
            return Ranges.between((first - start) // itemsize, -((start - end) // itemsize))
        edges = self.edges - start
        return Ranges.covering(edges[::2] // itemsize, -(-edges[1::2] // itemsize))

    def touching(self, other: "Ranges") -> "Ranges":
        """Return those of its ranges, whole, that have a number in common with the other's."""
        common = (self & other).edges[::2]
        chosen = numpy.unique(numpy.searchsorted(self.edges[::2], common, side="right") - 1)
        return Ranges(self.edges.reshape(-1, 2)[chosen].ravel())

    def __bool__(self) -> bool:
        return len(self.edges) > 0

    def __or__(self, other: "Ranges") -> "Ranges":
        if not (self and other):
            return self or other
        return self if self._spans(other) else self._combined(other, numpy.logical_or)

    def __and__(self, other: "Ranges") -> "Ranges":
        if not (self and other):
            return NOTHING
        if len(other.edges) == 2:  # This is the commonest case, and needs no sorting.
            return self._clipped(*other.edges.tolist())
        return self._combined(other, numpy.logical_and)

    def __sub__(self, other: "Ranges") -> "Ranges":
        if not (self and other):
            return self
        return NOTHING if other._spans(self) else self._combined(other, numpy.greater)

    def _spans(self, other: "Ranges") -> bool:
        """Return whether it is one range that holds all of another set that is not empty."""
        edges = self.edges
        return len(edges) == 2 and edges[0] <= other.edges[0] and other.edges[-1] <= edges[1]

    def _clipped(self, start: int, end: int) -> "Ranges":
        """Return its numbers from `start` up to `end`."""
        first = self.ends.searchsorted(start, side="right")
        edges = self.edges[2 * first : 2 * self.firsts.searchsorted(end)].copy()
        if len(edges):
            edges[0], edges[-1] = max(edges[0], start), min(edges[-1], end)
        return Ranges(edges)

    def _combined(self, other: "Ranges", keeps: Callable[[Mask, Mask], Mask]) -> "Ranges":
        """Return the numbers for which `keeps(is in this set, is in the other)` holds."""
        edges = numpy.union1d(self.edges, other.edges)
        is_inside = keeps(self._contains(edges), other._contains(edges))
        return Ranges(edges[numpy.diff(is_inside, prepend=False)])

    def _contains(self, numbers: Numbers) -> Mask:
        is_inside: Mask = numpy.searchsorted(self.edges, numbers, side="right") % 2 == 1
        return is_inside


NOTHING = Ranges.between(0, 0)
