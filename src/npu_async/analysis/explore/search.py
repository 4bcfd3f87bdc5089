"""Sweeps faults over a program, groups its failures by cause, and shrinks each."""

import dataclasses
import itertools
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from npu_async.analysis.explain import Explanation
from npu_async.analysis.explain.result import is_corrupted
from npu_async.analysis.explore.points import RankPoints, draw_first, draw_second
from npu_async.analysis.explore.ran import Ran, Schedule
from npu_async.errors import InputError
from npu_async.faults.fault import Fault
from npu_async.faults.landing import DEFAULT

NEW_FOLDER = "{tmp}"
FREE_PORT = "{port}"
RERUNS = 2  # of a script's smallest schedule, to see whether it repeats
_DRAWS = 200  # that all repeat an earlier one, before the schedules count as used up
_SECOND_EVERY = 3
_MAX_SHRINK_RUNS = 6  # for each fault's point
_NUMBERS = re.compile(r"\d+")

# Runs each schedule, and gives the outcomes in any order.
Runner = Callable[[Sequence[Schedule]], Iterable[tuple[Schedule, Ran]]]


@dataclass
class Failure:
    how: Literal["crash", "hang", "wrong-result"]
    error: str
    explanation: Explanation
    faults: Schedule
    runs: int = 1
    repeats: bool = True

    @property
    def cause(self) -> tuple[str, ...]:
        """Mistakes in recovery say more than the error that they happen to end in."""
        if self.how == "wrong-result":
            return (self.how, "")  # its advice names a tensor, which differs from fault to fault
        mistakes = sorted({text.partition(", ")[2] for text in self.explanation.advice})
        return tuple(mistakes) or (self.how, _NUMBERS.sub("", self.error))


@dataclass
class Search:
    """What it tries and finds depends on its seed, and not on the order in which runs end."""

    run: Runner
    kinds: Sequence[str]
    seed: int
    expected_result: str | None = None
    runs: int = 0
    void_runs: int = 0
    with_two_faults: int = 0
    failures: dict[tuple[str, ...], Failure] = field(default_factory=dict)
    covered: Counter[tuple[str, str]] = field(default_factory=Counter)  # by kind and phase
    failed: Counter[tuple[str, str]] = field(default_factory=Counter)
    _points: dict[int, RankPoints] = field(default_factory=dict)
    _survived: list[tuple[Fault, dict[int, RankPoints]]] = field(default_factory=list)
    _seen: set[Schedule] = field(default_factory=set)

    def learn(self, healthy: Ran, again: Ran) -> None:
        """From two fault-free runs."""
        if healthy.result.expected != again.result.expected:
            raise InputError(
                "two fault-free runs end with different results, so none can be called wrong; "
                f"seed the program, and if it resumes from a folder, pass {NEW_FOLDER} for that"
            )
        self.expected_result = healthy.result.expected
        self._points = again.points
        if not any(points.ranges() for points in self._points.values()):
            raise InputError(
                "the program ran no op or collective on an NPU, so no fault can strike"
            )

    def sweep(self, budget: int) -> Iterator[bool]:
        """Yields after each run whether it failed. Second faults need the first ones' outcomes."""
        rng, kinds = random.Random(self.seed), itertools.cycle(self.kinds)

        def single() -> tuple[Fault | None, ...]:
            return (draw_first(self._points, next(kinds), rng),)

        def double() -> tuple[Fault | None, ...]:
            first, points = rng.choice(self._survived) if self._survived else (None, {})
            return first, draw_second(points, self.kinds, rng)

        for draw, spare in ((single, budget // _SECOND_EVERY), (double, 0), (single, 0)):
            schedules = list(itertools.islice(self._new(draw), budget - spare - self.runs))
            outcomes = {}
            for faults, ran in self.run(schedules):
                outcomes[faults] = ran
                yield self._judge(faults, ran) is not None
            for faults in schedules:
                self._count(faults, outcomes[faults])

    def shrink(self, failure: Failure, rerun: Runner) -> Failure:
        """To the fewest faults, and then the earliest point, that fail for the same cause."""
        best = failure

        def holds(faults: Schedule) -> bool:
            nonlocal best
            [(_, ran)] = self.run([faults])
            found = self._judge(faults, ran)
            if found is None or found.cause != failure.cause:
                return False
            best = dataclasses.replace(found, runs=failure.runs)
            return True

        second = failure.faults[1:]  # the first alone is survived
        # A second point counts on from the first, so then neither can move.
        if not second or holds(second) or second[0].call is not None:
            first, *rest = best.faults
            if first.landing not in (None, DEFAULT):
                holds((dataclasses.replace(first, landing=DEFAULT), *rest))
            any(holds((moved, *rest)) for moved in self._earlier(best.faults[0]))
        if any(points.is_a_script for points in self._points.values()):
            # Not by its cause: of several ranks that fail, any may print its error first.
            reruns = (self._judge(*each) for _ in range(RERUNS) for each in rerun([best.faults]))
            best.repeats = all(found and found.how == best.how for found in reruns)
        return best

    def _earlier(self, fault: Fault) -> Iterator[Fault]:
        for trigger, values in self._points[fault.rank].ranges().items():
            earlier = range(values.start, min(getattr(fault, trigger) or 0, values.stop))
            for value in _early_ones(earlier):
                yield dataclasses.replace(fault, **{trigger: value})  # type: ignore[arg-type]

    def _new(self, draw: Callable[[], tuple[Fault | None, ...]]) -> Iterator[Schedule]:
        repeats = 0
        while (repeats := repeats + 1) < _DRAWS:
            faults = draw()
            schedule = tuple(fault for fault in faults if fault is not None)
            if len(schedule) == len(faults) and schedule not in self._seen:
                self._seen.add(schedule)
                repeats = 0
                yield schedule

    def _count(self, faults: Schedule, ran: Ran) -> None:
        self.runs += 1
        self.void_runs += ran.is_void
        self.with_two_faults += len(faults) > 1
        last = faults[-1]
        cell = last.kind, "recovery" if faults[1:] else self._points[last.rank].phase_of(last)
        self.covered[cell] += not ran.is_void
        if failure := self._judge(faults, ran):
            self.failed[cell] += 1
            known = self.failures.setdefault(failure.cause, failure)
            known.runs += known is not failure
        elif len(faults) == 1 and not ran.is_void:
            self._survived.append((last, ran.points))

    def _judge(self, faults: Schedule, ran: Ran) -> Failure | None:
        explanation = ran.explanation or Explanation("error", (), False, (), (), ())
        is_right = not is_corrupted(explanation)
        if (not ran.status and is_right) or ran.is_void:
            return None
        has_waited = any(finding.timer for finding in explanation.findings)
        if ran.is_timed_out or (ran.status and (has_waited or "StuckError" in ran.abort)):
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
