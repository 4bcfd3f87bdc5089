"""Collects cyclic garbage on a schedule that depends only on what the program does.

Frees are logged, and they steer the allocator. Left to Python's collector, the moment at which a
tensor in a reference cycle is freed would depend on its thresholds and on all that ran before.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_CALLS_PER_COLLECTION = 2_000
_BYTES_PER_CALL = 1 << 17  # so 250 MiB of allocations bring a collection on, too
_YOUNG_PER_FULL = 64


class GarbagePacer:
    """Counts a cluster's calls and allocations, and collects garbage after so many."""

    def __init__(self, ranks: int) -> None:
        self._period = max(_CALLS_PER_COLLECTION, 16 * ranks)
        self._count = 0
        self._collections = 0

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        """Turn Python's own collector off while this lasts."""
        was_enabled = gc.isenabled()
        gc.disable()
        gc.collect(1)  # whatever exists already starts out in the oldest generation
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()

    def count(self, nbytes: int = 0) -> None:
        """Count one call, which allocates `nbytes`, and collect if it is time to."""
        self._count += 1 + nbytes // _BYTES_PER_CALL
        if self._count >= self._period:
            self._count = 0
            self._collections += 1
            gc.collect(1 if self._collections % _YOUNG_PER_FULL else 2)
