"""Percentiles of latencies, in memory that does not grow with the log."""

import itertools
import math
from collections import Counter, defaultdict

from npu_async.analysis.latency import STAGE_OF, Round, Rounds
from npu_async.events.base import Event
from npu_async.events.derived import KernelEnded, WorkEnded

MAX_ROUNDS = 100
_DIGITS = 4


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
        self.rounds: dict[Round, defaultdict[str, Clocks]] = {}
        self.rounds_left_out = 0
        self.later_rounds: dict[int, int] = {}  # their numbers, by the `seq` that begins each
        self._rounds = Rounds()

    def observe(self, event: Event) -> None:
        if event.latency_ns is not None:
            state = f", {event.state:.20}" if isinstance(event, KernelEnded | WorkEnded) else ""
            name = event.event + state
            if name not in self.since_cause and len(self.since_cause) > 200:
                name = event.event  # only a damaged log has so many states
            self.since_cause[name].add(event.latency_ns, event.wall_latency_ns)
        if found := self._rounds.place(event):
            if found.start is event:
                self._begin(found)
            if found in self.rounds and (stage := STAGE_OF.get(event.event)):
                self._reach(found, stage, event)

    def _begin(self, new: Round) -> None:
        if new.number > 1:
            self.later_rounds[new.start.seq] = new.number
        if len(self.rounds) < MAX_ROUNDS:
            self.rounds[new] = defaultdict(Clocks)
        else:
            self.rounds_left_out += 1

    def _reach(self, of: Round, stage: str, event: Event) -> None:
        is_timed = min(event.wall_ns, of.start.wall_ns) >= 0
        measured = event.wall_ns - of.start.wall_ns if is_timed else None
        self.rounds[of][stage].add(event.t_ns - of.start.t_ns, measured)
