"""The best interval between checkpoints, for failures that come at random and at a steady rate.

The job works for an interval and then saves. A failure loses all since the last whole save, and
can also strike a save or a restart. docs/checkpoint-interval.md derives the formulas.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

_LARGEST_EXPONENT = 700  # Beyond it a float overflows.
_BISECTIONS = 100


class Interval(NamedTuple):
    steps: int
    seconds: float  # of work, without the save
    useful_share: float  # of the wall time, spent on steps that are kept


@dataclass(frozen=True)
class FailureModel:
    """All times are seconds."""

    step: float
    save: float
    between_failures: float  # the mean, over the whole job
    detect: float  # the mean
    restart: float  # with the load
    repair: float = 0.0  # in place, with the step that is lost
    repaired_share: float = 0.0  # of the failures, below 1

    def best_interval(self) -> Interval:
        """Return the whole number of steps, at least one, that leaves the most useful time."""
        exact = self._best_seconds() / self.step
        steps = max(
            (max(1, math.floor(exact)), max(1, math.ceil(exact))),
            key=self.useful_share,
        )
        return Interval(steps, steps * self.step, self.useful_share(steps))

    def useful_share(self, steps: int) -> float:
        """Return the expected share of useful time with a save after every so many steps."""
        work, mean = steps * self.step, self._between_restarts
        if (self.restart + work + self.save) / mean > _LARGEST_EXPONENT:
            return 0.0
        exposed = mean * math.exp(self.restart / mean) * math.expm1((work + self.save) / mean)
        pause = self.detect + self.repaired_share * self.repair  # for each failure
        return work / (exposed * (1 + pause / self.between_failures))

    @property
    def _between_restarts(self) -> float:
        return self.between_failures / (1 - self.repaired_share)

    def _best_seconds(self) -> float:
        """Solve x + log(1 - x) + save / M = 0, where x is the interval over M, the mean time."""
        mean = self._between_restarts
        low, high = 0.0, math.nextafter(1.0, 0.0)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            if middle + math.log1p(-middle) + self.save / mean > 0:
                low = middle
            else:
                high = middle
        return low * mean
