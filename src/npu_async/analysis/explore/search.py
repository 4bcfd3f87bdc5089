"""Sweeps faults over a program, groups its failures by cause, and shrinks each."""

import dataclasses
import itertools
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from npu_async.analysis.explain import Explanation
from npu_async.analysis.explain.recovery import Mistake
from npu_async.analysis.explain.result import is_corrupted
from npu_async.analysis.explore.points import RankPoints, draw_first, draw_second, points_for
from npu_async.analysis.explore.ran import Ran, Schedule
from npu_async.errors import InputError
from npu_async.faults.fault import Fault
from npu_async.faults.landing import DEFAULT

NEW_FOLDER = "{tmp}"
FREE_PORT = "{port}"
DOWNLOADS_DIFFER = (
    "what the program reads from the device differs even with no fault, so it is not compared; "
    "seed the program"
)
RERUNS = 2  # of a script's smallest schedule, to see whether it repeats
_DRAWS = 200  # that all repeat an earlier one, before the schedules count as used up
_SECOND_EVERY = 3
_MAX_SHRINK_RUNS = 6  # for each fault's point
_NUMBERS = re.compile(r"\d+")

# Runs each schedule, and gives the outcomes in any order.
Runner = Callable[[Sequence[Schedule]], Iterable[tuple[Schedule, Ran]]]


class Cause(NamedTuple):
    """What the runs that fail for the same reason have in common."""

    how: str = ""
    fingerprint: str = ""  # of the program's exception
    mistakes: frozenset[Mistake] = frozenset()


@dataclass
class Failure:
    """One way in which the program fails, with a schedule that shows it."""

    how: Literal["crash", "hang", "wrong-result"]
    error: str
    explanation: Explanation
    faults: Schedule
    mistakes: tuple[Mistake, ...] = ()
    runs: int = 1
    repeats: bool = True

    @property
    def cause(self) -> Cause:
        """What it is grouped by. Mistakes say more than the error that they happen to end in."""
        if self.mistakes:
            return Cause(mistakes=frozenset(self.mistakes))
        # Ranks, steps and addresses differ between runs that fail in the same way.
        return Cause(self.how, _NUMBERS.sub("", self.error))


@dataclass
class Search:
    """Holds the state of one sweep.

    What it tries and finds depends on its seed, and not on the order in which runs end.
    """

    run: Runner
    kinds: Sequence[str]
    seed: int
    expected_result: str | None = None
    do_downloads_repeat: bool = True
    runs: int = 0
    void_runs: int = 0
    with_two_faults: int = 0
    tried: dict[Schedule, str] = field(default_factory=dict)  # "survived", "void" or how it failed
    failures: dict[Cause, Failure] = field(default_factory=dict)
    covered: Counter[tuple[str, str]] = field(default_factory=Counter)  # by kind and phase
    failed: Counter[tuple[str, str]] = field(default_factory=Counter)
    _points: list[RankPoints] = field(default_factory=list)
    _survived: list[tuple[Fault, list[RankPoints]]] = field(default_factory=list)
    _seen: set[Schedule] = field(default_factory=set)

    def learn(self, healthy: Ran, again: Ran) -> None:
        """Take the expected result and the fault points from two fault-free runs."""
        first, second = healthy.result, again.result
        if first.without_downloads().expected != second.without_downloads().expected:
            raise InputError(
                "two fault-free runs end with different results, so none can be called wrong; "
                f"seed the program, and if it resumes from a folder, pass {NEW_FOLDER} for that. "
                "If PYTHONHASHSEED=0 makes them agree, the result depends on the order of a set"
            )
        self.do_downloads_repeat = first.has_the_downloads_of(second)
        repeatable = first if self.do_downloads_repeat else first.without_downloads()
        self.expected_result = repeatable.expected
        self._points = again.points
        if not any(points.ranges() for points in self._points):
            raise InputError(
                "the program ran no op or collective on an NPU, so no fault can strike"
            )

    def sweep(self, budget: int) -> Iterator[bool]:
        """Try schedules until the budget is spent, and yield after each run whether it failed.

        It goes in batches, since second faults need the outcomes of the first ones.
        """
        rng, kinds = random.Random(self.seed), itertools.cycle(self.kinds)

        def draw_single() -> tuple[Fault | None, ...]:
            return (draw_first(self._points, next(kinds), rng),)

        def draw_double() -> tuple[Fault | None, ...]:
            first, points = rng.choice(self._survived) if self._survived else (None, [])
            return first, draw_second(points, self.kinds, rng)

        for draw, spare in (
            (draw_single, budget // _SECOND_EVERY),
            (draw_double, 0),
            (draw_single, 0),
        ):
            schedules = list(itertools.islice(self._untried(draw), budget - spare - self.runs))
            outcomes = {}
            for faults, ran in self.run(schedules):
                outcomes[faults] = ran
                yield self._judge(faults, ran) is not None
            for faults in schedules:
                self._count(faults, outcomes[faults])

    def retry_survived(self, rerun: Runner) -> list[Failure]:
        """Run one survived fault of each kind again in another way, and return what fails so."""
        by_kind = {fault.kind: (fault,) for fault, _ in self._survived}
        outcomes = dict(rerun(list(by_kind.values())))
        failures: dict[Cause, Failure] = {}
        for faults in by_kind.values():
            if failure := self._judge(faults, outcomes[faults]):
                self.tried[faults] = failure.how
                self.failed[faults[0].kind, self._phase_of(faults)] += 1
                failures.setdefault(failure.cause, failure)
        return [failure for cause, failure in failures.items() if cause not in self.failures]

    def shrink(self, failure: Failure, rerun: Runner) -> Failure:
        """Reduce a failure to the fewest faults, and then the earliest point, of the same cause."""
        best = failure

        def still_fails(faults: Schedule) -> bool:
            """Run a schedule, and keep it as the best so far if it fails for the same cause."""
            nonlocal best
            [(_, ran)] = self.run([faults])
            found = self._judge(faults, ran)
            if found is None or found.cause != failure.cause:
                return False
            best = dataclasses.replace(found, runs=failure.runs)
            return True

        second = failure.faults[1:]  # the first alone is survived
        # A second point counts on from the first, so then neither can move.
        if not second or still_fails(second) or second[0].call is not None:
            first, *rest = best.faults
            if first.landing not in (None, DEFAULT):
                still_fails((dataclasses.replace(first, landing=DEFAULT), *rest))
            for moved in self._earlier(best.faults[0]):
                if still_fails((moved, *rest)):
                    break
        if any(points.is_a_script for points in self._points):
            # The cause may differ, since of several ranks that fail, any may raise first.
            outcomes = (outcome for _ in range(RERUNS) for outcome in rerun([best.faults]))
            reruns = (self._judge(faults, ran) for faults, ran in outcomes)
            best.repeats = all(found and found.how == best.how for found in reruns)
        return best

    def _earlier(self, fault: Fault) -> Iterator[Fault]:
        """Yield copies of the fault that strike at earlier points, the earliest first."""
        for trigger, values in points_for(fault, self._points).ranges().items():
            earlier = range(values.start, min(getattr(fault, trigger) or 0, values.stop))
            for value in _early_ones(earlier):
                yield dataclasses.replace(fault, **{trigger: value})  # type: ignore[arg-type]

    def _untried(self, draw: Callable[[], tuple[Fault | None, ...]]) -> Iterator[Schedule]:
        """Yield schedules that have not been tried, until the draws give no more."""
        draws = 1
        while draws < _DRAWS:
            draws += 1
            faults = draw()
            schedule = tuple(fault for fault in faults if fault is not None)
            if len(schedule) == len(faults) and schedule not in self._seen:
                self._seen.add(schedule)
                draws = 1
                yield schedule

    def _count(self, faults: Schedule, ran: Ran) -> None:
        """Add a run to the coverage, and to the failures or to the faults that were survived."""
        self.runs += 1
        last = faults[-1]
        if len(faults) > 1:
            self.with_two_faults += 1
        cell = last.kind, self._phase_of(faults)
        if ran.is_void:
            self.void_runs += 1
            self.covered.setdefault(cell, 0)
        else:
            self.covered[cell] += 1
        self.tried[faults] = "void" if ran.is_void else "survived"
        if failure := self._judge(faults, ran):
            self.tried[faults] = failure.how
            self.failed[cell] += 1
            if failure.cause in self.failures:
                self.failures[failure.cause].runs += 1
            else:
                self.failures[failure.cause] = failure
        elif len(faults) == 1 and not ran.is_void:
            self._survived.append((last, ran.points))

    def _phase_of(self, faults: Schedule) -> str:
        """Return the phase in which a schedule's last fault strikes."""
        if len(faults) > 1:
            return "recovery"
        return points_for(faults[0], self._points).phase_of(faults[0])

    def _judge(self, faults: Schedule, ran: Ran) -> Failure | None:
        """Return how a run failed, or None if it passed or was void."""
        explanation = ran.explanation or Explanation("error", (), False, (), (), ())
        is_right = not is_corrupted(explanation)
        if (not ran.status and is_right) or ran.is_void:
            return None
        has_waited = any(finding.timer for finding in explanation.findings)
        if ran.is_timed_out or (ran.status and (has_waited or ran.is_stuck)):
            return Failure("hang", "", explanation, faults, ran.mistakes)
        if ran.status:
            return Failure("crash", ran.error, explanation, faults, ran.mistakes)
        # All wrong results count as one, since which tensor is wrong differs from fault to fault.
        return Failure("wrong-result", "", explanation, faults)


def _early_ones(values: range) -> list[int]:
    """Pick the points to try: all of a few, or else ever further apart.

    Bisection would not do, since failing at one point says nothing of the next.
    """
    if len(values) <= _MAX_SHRINK_RUNS:
        return list(values)
    powers = (len(values) ** (n / _MAX_SHRINK_RUNS) for n in range(_MAX_SHRINK_RUNS))
    return sorted({values[int(power) - 1] for power in powers})
