"""Sets of whole numbers that are kept as ranges, so that a flat buffer's marks take no room."""

from collections.abc import Callable

import numpy
from numpy.typing import NDArray

Mask = NDArray[numpy.bool_]


class Ranges:
    """An immutable set of whole numbers.

    `edges` ascend, and are by turns a range's first number and one past its last.
    """

    __slots__ = ("edges",)

    def __init__(self, edges: NDArray[numpy.int64]) -> None:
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
        edges = self.edges - start
        firsts, ends = edges[::2] // itemsize, -(-edges[1::2] // itemsize)
        has_gap = firsts[1:] > ends[:-1]
        firsts = numpy.concatenate((firsts[:1], firsts[1:][has_gap]))
        ends = numpy.concatenate((ends[:-1][has_gap], ends[-1:]))
        return Ranges(numpy.column_stack((firsts, ends)).ravel())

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
        return self._combined(other, numpy.logical_or)

    def __and__(self, other: "Ranges") -> "Ranges":
        return self._combined(other, numpy.logical_and) if self and other else NOTHING

    def __sub__(self, other: "Ranges") -> "Ranges":
        return self._combined(other, numpy.greater) if self and other else self

    def _combined(self, other: "Ranges", keeps: Callable[[Mask, Mask], Mask]) -> "Ranges":
        """Return the numbers for which `keeps(is in this set, is in the other)` holds."""
        edges = numpy.union1d(self.edges, other.edges)
        is_inside = keeps(self._contains(edges), other._contains(edges))
        return Ranges(edges[numpy.diff(is_inside, prepend=False)])

    def _contains(self, numbers: NDArray[numpy.int64]) -> Mask:
        is_inside: Mask = numpy.searchsorted(self.edges, numbers, side="right") % 2 == 1
        return is_inside


NOTHING = Ranges.between(0, 0)
