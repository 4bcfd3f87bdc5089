"""What a sweep keeps of one run. It can be stored, and sent between machines."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from npu_async.analysis.explain import Explainer, Explanation
from npu_async.analysis.explain.recovery import Mistake
from npu_async.analysis.explain.result import first_words
from npu_async.analysis.explain.state import comparison_of
from npu_async.analysis.explore.points import RankPoints, points_of
from npu_async.checks.flaws import flaws_in
from npu_async.errors import InputError, printable
from npu_async.events.base import Event
from npu_async.events.derived import FailedEarly, FaultMissed, ProcessRaised
from npu_async.events.inputs import ProgramEnd, RunAbort, RunClose
from npu_async.events.reader import LogReader
from npu_async.faults.fault import Fault
from npu_async.faults.result import Result

Schedule = tuple[Fault, ...]


class Ran(msgspec.Struct, kw_only=True):
    """The outcome of one run. The fields that have defaults come from its log."""

    status: int
    is_timed_out: bool
    output: str  # its last lines, which are only ever shown
    result: Result
    seconds: float
    logged_error: str | None = None  # the first uncaught exception of any process
    is_void: bool = False  # a memory fault found nothing to damage
    is_stuck: bool = False
    explanation: Explanation | None = None  # None if it left no log
    mistakes: tuple[Mistake, ...] = ()  # in its recovery
    points: list[RankPoints] = []

    @property
    def error(self) -> str:
        """What ended the run, in a line: an exception, or else its exit status."""
        raised = self.result.error or self.logged_error
        return first_words(raised) if raised else f"status {self.status}"

    def read(self, log: Path, expected: str | None) -> None:
        """Fill in what the log says, and compare the result with the `expected` one."""
        events = list(LogReader(log))
        self.is_void = any(isinstance(event, FaultMissed) for event in events)
        self.is_stuck = any(isinstance(event, RunAbort) and event.is_stuck for event in events)
        self.logged_error = _first_exception(events)
        self.status = own_status(self.status, events)
        self.points = points_of(events)
        if expected is not None and not self.status:
            events.append(comparison_of(self.result, expected, after=events[-1]))
        explainer = Explainer()
        for event in events:
            explainer.feed(event)
        self.explanation, self.mistakes = explainer.finish(), explainer.mistakes()


def check_fault_free(ran: Ran) -> None:
    """Refuse a program that has failed with no fault, and show its output."""
    if ran.status:
        text = printable(ran.output)
        raise InputError(f"with no fault the program exits with {ran.status}:\n{text}")


def _first_exception(events: Iterable[Event]) -> str | None:
    for event in events:
        if isinstance(event, ProgramEnd | FailedEarly | ProcessRaised) and event.error:
            return event.error
    return None


def own_status(status: int, events: Iterable[Event]) -> int:
    """Return a program's exit status, or 0 if only its cluster's checks of the state raised.

    Those are judged from the log, and are no failure of the program's own.
    """
    closes = (event for event in events if isinstance(event, RunClose) and not event.status)
    has_flaws = any(close.checks and flaws_in(close.checks) for close in closes)
    return 0 if status == 1 and has_flaws else status
