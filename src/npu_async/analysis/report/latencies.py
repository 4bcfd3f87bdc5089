"""Percentiles of latencies, in memory that does not grow with the log."""

import itertools
import math
from collections import Counter, defaultdict

from npu_async.analysis.latency import STAGES
from npu_async.events.base import Event
from npu_async.events.derived import FaultInjected, KernelEnded, WorkEnded

MAX_FAULTS = 20
_DIGITS = 4
_GENERATION = 200_000  # several times what one step of a recovery logs on the largest cluster
_STAGE_OF = {name: stage for stage, names in STAGES.items() for name in names}


class Histogram:
    """Rounds to four significant digits, but for the least and the greatest value."""

    def __init__(self) -> None:
        self.count = 0
        self.least = self.greatest = 0
        self._buckets: Counter[int] = Counter()

    def add(self, value: int) -> None:
        if value < self.least or not self.count:
            self.least = value
        if value > self.greatest or not self.count:
            self.greatest = value
        self.count += 1
        self._buckets[round(value, _DIGITS - len(str(abs(value))))] += 1

    def percentile(self, percent: int) -> int:
        """By nearest rank."""
        wanted = math.ceil(self.count * percent / 100)
        values = sorted(self._buckets)
        totals = itertools.accumulate(self._buckets[value] for value in values)
        found = next(value for value, total in zip(values, totals, strict=True) if total >= wanted)
        return min(max(found, self.least), self.greatest)


class Clocks:
    def __init__(self) -> None:
        self.emulated = Histogram()
        self.measured = Histogram()

    def add(self, emulated_ns: int, measured_ns: int | None) -> None:
        self.emulated.add(emulated_ns)
        if measured_ns is not None:
            self.measured.add(measured_ns)


class Latencies:
    def __init__(self) -> None:
        self.since_cause: defaultdict[str, Clocks] = defaultdict(Clocks)
        self.faults: list[tuple[FaultInjected, defaultdict[str, Clocks]]] = []
        self.faults_left_out = 0
        # By `seq`, the index of the fault that led to it. The older half is forgotten in one go.
        self._roots: dict[int | None, int] = {}
        self._older_roots: dict[int | None, int] = {}

    def observe(self, event: Event) -> None:
        if event.latency_ns is not None:
            state = f", {event.state:.20}" if isinstance(event, KernelEnded | WorkEnded) else ""
            name = event.event + state
            if name not in self.since_cause and len(self.since_cause) > 200:
                name = event.event  # only a damaged log has so many states
            self.since_cause[name].add(event.latency_ns, event.wall_latency_ns)
        if isinstance(event, FaultInjected):
            self._begin(event)
        elif (root := self._roots.get(event.cause, self._older_roots.get(event.cause))) is not None:
            self._follow(event, root)

    def _begin(self, fault: FaultInjected) -> None:
        if len(self.faults) == MAX_FAULTS:
            self.faults_left_out += 1
            return
        self._roots[fault.seq] = len(self.faults)
        self.faults.append((fault, defaultdict(Clocks)))

    def _follow(self, event: Event, root: int) -> None:
        if len(self._roots) >= _GENERATION:
            self._older_roots, self._roots = self._roots, {}
        self._roots[event.seq] = root
        if stage := _STAGE_OF.get(event.event):
            fault, stages = self.faults[root]
            is_timed = min(event.wall_ns, fault.wall_ns) >= 0
            measured = event.wall_ns - fault.wall_ns if is_timed else None
            stages[stage].add(event.t_ns - fault.t_ns, measured)
