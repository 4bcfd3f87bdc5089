"""What is predicted of a job's step. Unlike the play that gives it, this needs no torch."""

from dataclasses import dataclass

from npu_async.events.base import RunSettings
from npu_async.faults.fault import Fault
from npu_async.settings.limits import SECOND
from npu_async.timing.accuracy import Accuracy
from npu_async.timing.shares import RankStep, Shares, shares_of


@dataclass(frozen=True)
class Step:
    """A job's step in one play. It has each rank that steps and whose waits are true ones."""

    ranks: tuple[RankStep, ...]
    typical: tuple[RankStep, ...]  # those of them that stand for the whole job

    @property
    def slowest(self) -> RankStep:
        return max(self.ranks, key=lambda rank: rank.duration_ns)

    @property
    def seconds(self) -> float:
        return self.slowest.duration_ns / SECOND

    @property
    def shares(self) -> Shares:
        return shares_of(self.typical)


@dataclass(frozen=True)
class Prediction:
    """A job's predicted step, and what that rests on."""

    settings: RunSettings
    step: Step  # while the slowdowns last, if there are any
    slowdowns: tuple[Fault, ...]
    healthy_step: Step  # without them
    accuracy: Accuracy
    has_polled: bool  # Such a program may take another course on hardware.

    @property
    def seconds_range(self) -> tuple[float, float]:
        return self.accuracy.range_of(self.step.seconds)


@dataclass(frozen=True)
class NoPrediction:
    problem: str
