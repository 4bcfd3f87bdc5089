"""Which ranks' kernels the `slow` faults hold up."""

import math
from typing import NamedTuple


class _Slowness(NamedTuple):
    factor: float
    until: float  # in the job's nanoseconds, and infinite if it has no end


class SlowRanks:
    """Stretches the durations of kernels. A device stays slow if its process is replaced."""

    def __init__(self) -> None:
        self.by_rank: dict[int, list[_Slowness]] = {}

    def add(self, rank: int, factor: float, until: int | None) -> None:
        slowness = _Slowness(factor, math.inf if until is None else until)
        self.by_rank.setdefault(rank, []).append(slowness)

    def stretched(self, rank: int, now: int, duration: int) -> int:
        """Return how long a kernel takes that begins now. At each time the largest factor holds."""
        reached: float = now
        left: float = duration
        for factor, until in sorted(self.by_rank[rank], reverse=True):
            done = min(left, max(0, until - reached) / factor)
            reached, left = reached + done * factor, left - done
        return round(reached - now + left)
