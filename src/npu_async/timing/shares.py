"""Divides one rank's step into compute, exposed communication and idle time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from npu_async.timing.timeline import Activity, Interval, Label, Timeline, union


class Shares(NamedTuple):
    """The parts of a step, which add up to 1."""

    compute: float
    communication: float
    idle: float


@dataclass(frozen=True)
class RankStep:
    """One rank's step in a play. Each instant counts for the first of these that applies."""

    rank: int
    timeline: Timeline
    on_host: Interval  # when its host issued the step's calls
    on_device: Interval
    compute_ns: int  # A kernel runs.
    communication_ns: int  # A work's data travels.
    waiting_ns: int  # A work waits for its peers to come.
    hidden_ns: int  # A work's data travels beside a kernel. This is a part of `compute_ns`.
    transfers: frozenset[Label]

    @property
    def duration_ns(self) -> int:
        return self.on_device[1] - self.on_device[0]

    @property
    def starved_ns(self) -> int:
        """The rest, in which the device has nothing to do until its host issues more."""
        return self.duration_ns - self.compute_ns - self.communication_ns - self.waiting_ns


def measure(rank: int, timeline: Timeline, on_host: Interval, on_device: Interval) -> RankStep:
    """Return what a rank's device did between two times."""
    intervals: defaultdict[Activity, list[Interval]] = defaultdict(list)
    transfers = set()
    for start, end, label in timeline.within(*on_device):
        intervals[label.activity].append((start, end))
        if label.activity == "transfer":
            transfers.add(label)
    computing, transferring = union(intervals["compute"]), union(intervals["transfer"])
    busy = union(computing + transferring)
    occupied = union(busy + intervals["waiting"])
    exposed_ns = _length(busy) - _length(computing)
    return RankStep(
        rank,
        timeline,
        on_host,
        on_device,
        compute_ns=_length(computing),
        communication_ns=exposed_ns,
        waiting_ns=_length(occupied) - _length(busy),
        hidden_ns=_length(transferring) - exposed_ns,
        transfers=frozenset(transfers),
    )


def shares_of(ranks: Sequence[RankStep]) -> Shares:
    """Return the shares of these ranks' steps, taken together."""
    total = sum(rank.duration_ns for rank in ranks)
    compute = sum(rank.compute_ns for rank in ranks)
    communication = sum(rank.communication_ns for rank in ranks)
    return Shares(compute / total, communication / total, (total - compute - communication) / total)


def _length(intervals: list[Interval]) -> int:
    return sum(end - start for start, end in intervals)
