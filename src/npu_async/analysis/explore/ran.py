"""What a sweep keeps of one run. It can be stored, and sent between machines."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from npu_async.analysis.explain import Explanation, explain
from npu_async.analysis.explain.state import comparison_of
from npu_async.analysis.explore.points import RankPoints, points_of
from npu_async.checks.flaws import flaws_in
from npu_async.events.base import Event
from npu_async.events.inputs import RunAbort, RunClose
from npu_async.events.reader import LogReader
from npu_async.faults.fault import NOTHING_TO_DAMAGE, Fault
from npu_async.faults.result import Result

Schedule = tuple[Fault, ...]


class Ran(msgspec.Struct):
    status: int
    is_timed_out: bool
    error: str  # the last exception that it printed
    output: str  # its last lines
    result: Result
    seconds: float
    abort: str = ""
    explanation: Explanation | None = None  # None if it left no log
    points: dict[int, RankPoints] = {}

    @property
    def is_void(self) -> bool:
        return NOTHING_TO_DAMAGE in self.abort

    def read(self, log: Path, expected: str | None) -> None:
        """Also compares the result with the `expected` one."""
        events = list(LogReader(log))
        self.abort = " ".join(each.reason for each in events if isinstance(each, RunAbort))
        self.status = own_status(self.status, events)
        self.points = points_of(events)
        if expected is not None and not self.status:
            events.append(comparison_of(self.result, expected, after=events[-1]))
        self.explanation = explain(events)


def own_status(status: int, events: Iterable[Event]) -> int:
    """A cluster raises what its checks of the state find, and that is no failure of its own."""
    closes = (event for event in events if isinstance(event, RunClose) and not event.status)
    has_flaws = any(close.checks and flaws_in(close.checks) for close in closes)
    return 0 if status == 1 and has_flaws else status
