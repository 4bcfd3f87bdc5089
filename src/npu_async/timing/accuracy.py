"""How far predicted steps were from those of the published runs in docs/hardware.md."""

from typing import NamedTuple


class Accuracy(NamedTuple):
    """The model's error on one kind of job, as a share of the step that hardware took."""

    kind: str  # of model, in words
    runs: int  # The host's times were fitted to these same runs.
    median: float
    worst: float

    def range_of(self, predicted: float) -> tuple[float, float]:
        """Return the times on hardware for which this prediction is within the worst error."""
        return predicted / (1 + self.worst), predicted / (1 - self.worst)


DENSE = Accuracy("dense models", runs=10, median=0.10, worst=0.217)
MOE = Accuracy("mixtures of experts", runs=4, median=0.11, worst=0.272)
