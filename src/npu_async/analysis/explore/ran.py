"""What a sweep keeps of one run. It can be stored, and sent between machines."""

from pathlib import Path

import msgspec

from npu_async.analysis.explain import Explanation, explain
from npu_async.analysis.explore.points import RankPoints, points_of
from npu_async.events.inputs import RunAbort
from npu_async.events.reader import LogReader
from npu_async.faults.fault import NOTHING_TO_DAMAGE, Fault

Schedule = tuple[Fault, ...]


class Ran(msgspec.Struct):
    status: int
    is_timed_out: bool
    error: str  # the last exception that it printed
    output: str  # its last lines
    result: str | None
    seconds: float
    abort: str = ""
    explanation: Explanation | None = None  # None if it left no log
    points: dict[int, RankPoints] = {}

    @property
    def is_void(self) -> bool:
        return NOTHING_TO_DAMAGE in self.abort

    def read(self, log: Path) -> None:
        events = list(LogReader(log))
        self.abort = " ".join(each.reason for each in events if isinstance(each, RunAbort))
        self.explanation, self.points = explain(events), points_of(events)
