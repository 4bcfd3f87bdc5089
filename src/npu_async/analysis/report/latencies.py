"""Percentiles of latencies, in memory that does not grow with the log."""

import itertools
import math
from collections import Counter, defaultdict

from npu_async.analysis.latency import Round, Rounds
from npu_async.events.base import Event
from npu_async.events.derived import KernelEnded, WorkEnded

MAX_ROUNDS = 100
_DIGITS = 4
_MILLISECOND_PLACES = -6  # as `round` counts them, for nanoseconds


class Histogram:
    """Counts values rounded to four significant digits, and keeps both extremes exact."""

    def __init__(self, keeps_milliseconds: bool = False) -> None:
        self._keeps_milliseconds = keeps_milliseconds
        self.count = 0
        self.least = self.greatest = 0
        self._buckets: Counter[int] = Counter()

    def add(self, value: int) -> None:
        if value < self.least or not self.count:
            self.least = value
        if value > self.greatest or not self.count:
            self.greatest = value
        self.count += 1
        places = _DIGITS - len(str(abs(value)))
        if self._keeps_milliseconds:
            places = max(places, _MILLISECOND_PLACES)
        self._buckets[round(value, places)] += 1

    def percentile(self, percent: int) -> int:
        """Return a percentile, by the nearest-rank method."""
        wanted = math.ceil(self.count * percent / 100)
        values = sorted(self._buckets)
        totals = itertools.accumulate(self._buckets[value] for value in values)
        found = next(value for value, total in zip(values, totals, strict=True) if total >= wanted)
        return min(max(found, self.least), self.greatest)


class Clocks:
    """Holds one latency's histograms, in emulated and in measured time."""

    def __init__(self, keeps_milliseconds: bool = False) -> None:
        self.emulated = Histogram(keeps_milliseconds)
        self.measured = Histogram(keeps_milliseconds)

    def add(self, emulated_ns: int, measured_ns: int | None) -> None:
        self.emulated.add(emulated_ns)
        if measured_ns is not None:
            self.measured.add(measured_ns)


class Stage(Clocks):
    """The ranks that reached one stage of a round, and when.

    It keeps milliseconds, since a recovery may have to wait for a peer's 1,836 s timeout.
    """

    def __init__(self) -> None:
        super().__init__(keeps_milliseconds=True)
        self.ranks: set[int] = set()

    def reach(self, event: Event, since: Event) -> None:
        """Count an event that reaches this stage, timed from another."""
        is_timed = min(event.wall_ns, since.wall_ns) >= 0
        self.add(event.t_ns - since.t_ns, event.wall_ns - since.wall_ns if is_timed else None)
        if event.rank is not None:
            self.ranks.add(event.rank)


class Latencies:
    """Times a round's detection from its start, and its later stages from the first detection."""

    def __init__(self) -> None:
        self.since_cause: defaultdict[str, Clocks] = defaultdict(Clocks)
        self.rounds: dict[Round, defaultdict[str, Stage]] = {}
        self.rounds_left_out = 0
        self.later_rounds: dict[int, int] = {}  # their numbers, by the `seq` that begins each
        self._rounds = Rounds()

    def observe(self, event: Event) -> None:
        """Count the next event's latency from its cause, and within its round if it has one."""
        if event.latency_ns is not None:
            state = f", {event.state:.20}" if isinstance(event, KernelEnded | WorkEnded) else ""
            name = event.event + state
            if name not in self.since_cause and len(self.since_cause) > 200:
                name = event.event  # only a damaged log has so many states
            self.since_cause[name].add(event.latency_ns, event.wall_latency_ns)
        if found := self._rounds.place(event):
            if found.start is event:
                self._begin(found)
            if found in self.rounds and found.detected and (stage := found.stage_of(event)):
                since = found.start if stage == "detection" else found.detected
                self.rounds[found][stage].reach(event, since)

    def _begin(self, new: Round) -> None:
        """Make a table for a new round, if there is room for one."""
        if new.number > 1:
            self.later_rounds[new.start.seq] = new.number
        if len(self.rounds) < MAX_ROUNDS:
            self.rounds[new] = defaultdict(Stage)
        else:
            self.rounds_left_out += 1
