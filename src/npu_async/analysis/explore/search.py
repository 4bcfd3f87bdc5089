"""Sweeps faults over a program, groups its failures by cause, and shrinks each."""

import dataclasses
import itertools
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from npu_async.analysis.explain import Explanation, explain
from npu_async.analysis.explore.points import RankPoints, draw_first, draw_second, points_of
from npu_async.errors import InputError
from npu_async.events.inputs import RunAbort
from npu_async.events.reader import LogReader
from npu_async.faults.fault import NOTHING_TO_DAMAGE, Fault

NEW_FOLDER = "{tmp}"
_DRAWS = 200  # that all repeat an earlier one, before the schedules count as used up
_SECOND_EVERY = 3
_MAX_SHRINK_RUNS = 6  # for each fault's point
_NUMBERS = re.compile(r"\d+")
Schedule = tuple[Fault, ...]


class Ran(NamedTuple):
    """The log is valid until the next run."""

    status: int
    is_timed_out: bool
    error: str  # the last exception that it printed
    result: str | None
    log: Path

    @property
    def is_void(self) -> bool:
        return self.was_aborted(NOTHING_TO_DAMAGE)

    def was_aborted(self, words: str) -> bool:
        events = LogReader(self.log) if self.status else ()
        return any(isinstance(event, RunAbort) and words in event.reason for event in events)


@dataclass
class Failure:
    how: Literal["crash", "hang", "wrong-result"]
    error: str
    explanation: Explanation
    faults: Schedule
    runs: int = 1

    @property
    def cause(self) -> tuple[str, ...]:
        """Mistakes in recovery say more than the error that they happen to end in."""
        mistakes = sorted({text.partition(", ")[2] for text in self.explanation.advice})
        return tuple(mistakes) or (self.how, _NUMBERS.sub("", self.error))


@dataclass
class Search:
    run: Callable[[Schedule], Ran]
    kinds: Sequence[str]
    seed: int
    expected_result: str | None = None
    runs: int = 0
    void_runs: int = 0
    with_two_faults: int = 0
    failures: dict[tuple[str, ...], Failure] = field(default_factory=dict)
    _points: dict[int, RankPoints] = field(default_factory=dict)
    _survived: list[tuple[Fault, dict[int, RankPoints]]] = field(default_factory=list)

    def learn(self, healthy: Ran, again: Ran) -> None:
        """From two fault-free runs."""
        if healthy.result != again.result:
            raise InputError(
                "two fault-free runs end with different results, so none can be called wrong; "
                f"seed the program, and if it resumes from a folder, pass {NEW_FOLDER} for that"
            )
        self.expected_result = healthy.result
        self._points = points_of(LogReader(again.log))
        if not any(points.ranges() for points in self._points.values()):
            raise InputError(
                "the program ran no op or collective on an NPU, so no fault can strike"
            )

    def sweep(self, budget: int) -> Iterator[None]:
        """Yields after each run."""
        for faults in itertools.islice(self._schedules(), budget):
            ran = self.run(faults)
            self.runs += 1
            self.void_runs += ran.is_void
            self.with_two_faults += len(faults) > 1
            if failure := self._judge(faults, ran):
                known = self.failures.setdefault(failure.cause, failure)
                known.runs += known is not failure
            elif len(faults) == 1 and not ran.is_void:
                self._survived.append((faults[0], points_of(LogReader(ran.log))))
            yield

    def shrink(self, failure: Failure) -> Failure:
        """To the fewest faults, and then the earliest point, that fail for the same cause."""
        best = failure

        def holds(faults: Schedule) -> bool:
            nonlocal best
            found = self._judge(faults, self.run(faults))
            if found is None or found.cause != failure.cause:
                return False
            best = dataclasses.replace(found, runs=failure.runs)
            return True

        second = failure.faults[1:]  # the first alone is survived
        if second and not holds(second) and second[0].call is None:
            return best  # the second's point counts on from the first's, so neither can move
        first, *rest = best.faults
        for trigger, values in self._points[first.rank].ranges().items():
            earlier = range(values.start, min(getattr(first, trigger) or 0, values.stop))
            for value in _early_ones(earlier):
                if holds((dataclasses.replace(first, **{trigger: value}), *rest)):  # type: ignore[arg-type]
                    break
        return best

    def _schedules(self) -> Iterator[Schedule]:
        rng = random.Random(self.seed)
        seen: set[Schedule] = set()
        kinds, repeats = itertools.cycle(self.kinds), 0
        while repeats < _DRAWS:
            faults: tuple[Fault | None, ...]
            wants_two = len(seen) % _SECOND_EVERY == _SECOND_EVERY - 1 or repeats > _DRAWS // 2
            if self._survived and wants_two and repeats % 2 == 0:
                first, points = rng.choice(self._survived)
                faults = first, draw_second(points, self.kinds, rng)
            else:
                faults = (draw_first(self._points, next(kinds), rng),)
            schedule = tuple(fault for fault in faults if fault is not None)
            repeats += 1
            if len(schedule) == len(faults) and schedule not in seen:
                seen.add(schedule)
                repeats = 0
                yield schedule

    def _judge(self, faults: Schedule, ran: Ran) -> Failure | None:
        if (not ran.status and ran.result == self.expected_result) or ran.is_void:
            return None
        explanation = explain(ran.log)
        has_waited = any(finding.timer for finding in explanation.findings)
        if ran.is_timed_out or ran.was_aborted("StuckError") or (ran.status and has_waited):
            return Failure("hang", "", explanation, faults)
        if ran.status:
            return Failure("crash", ran.error, explanation, faults)
        return Failure("wrong-result", "", explanation, faults)


def _early_ones(values: range) -> list[int]:
    """All of a few, or else ever further apart. Failing at one point says nothing of the next."""
    if len(values) <= _MAX_SHRINK_RUNS:
        return list(values)
    powers = (len(values) ** (n / _MAX_SHRINK_RUNS) for n in range(_MAX_SHRINK_RUNS))
    return sorted({values[int(power) - 1] for power in powers})
