"""Shows which bytes of host memory have been written with no op, as through NumPy or by gloo."""

import numpy
from numpy.typing import NDArray

from npu_async.checks.damage.ranges import Ranges

Memory = NDArray[numpy.uint8]

_LARGEST_COPY = 1 << 22
_BLOCK = 256  # bytes, of which only a sum is kept in a larger storage


class Snapshot:
    """Holds a copy of a small storage's bytes, or a sum for each block of a large one's."""

    def __init__(self, memory: Memory) -> None:
        self.nbytes = len(memory)
        self._block = 1 if self.nbytes <= _LARGEST_COPY else _BLOCK
        self._seen = self._summary(memory, 0, self.nbytes // self._block)

    def renew(self, memory: Memory, start: int, end: int) -> None:
        """Take the bytes from `start` to `end` as they are now."""
        first, last = start // self._block, min(-(-end // self._block), len(self._seen))
        self._seen[first:last] = self._summary(memory, first, last)

    def changes(self, memory: Memory, start: int, end: int) -> Ranges:
        """Return the whole blocks from `start` to `end` that have changed, as bytes."""
        first = -(-start // self._block)
        last = max(first, end // self._block)
        changed = Ranges.where(self._seen[first:last] != self._summary(memory, first, last))
        return changed.as_bytes(first * self._block, self._block)

    def _summary(self, memory: Memory, first: int, last: int) -> NDArray[numpy.generic]:
        """Return a number for each block from `first` up to `last`."""
        part = memory[first * self._block : last * self._block]
        if self._block == 1:
            return part.copy()
        sums: NDArray[numpy.uint64] = part.view(numpy.uint64).reshape(-1, _BLOCK // 8).sum(axis=1)
        return sums
