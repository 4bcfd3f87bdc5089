"""A log in the JSON trace event format, which Perfetto imports."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import msgspec

from npu_async.analysis.predicted_step import StepFinder
from npu_async.analysis.report.survey import Survey
from npu_async.analysis.report.tracks import Item, Lane
from npu_async.analysis.step_trace import Slice, slices_of
from npu_async.settings.limits import MAX_PROCESS_IDS, MICROSECOND
from npu_async.timing.prediction import Prediction

_JOB_PID = MAX_PROCESS_IDS + 1  # a rank's is its number plus 1: Perfetto reserves 0
_MAX_STACKED = 100  # Perfetto stacks the instants of one moment, and drops what gets too deep
_NOTE = "Times are emulated. wall_latency_ns times the emulator. Neither measures Ascend hardware."
_NOTE_ON_THE_STEP = "The processes named predicted have times of their own, which a model gives."
_PREDICTED_PID = 1 << 28  # that of rank 0, which is above the id of any thread

_Record = dict[str, Any]


@dataclass(frozen=True)
class TraceSummary:
    events: int
    ranks: int
    slices: int
    arrows: int
    arrows_left_out: int


def write_trace(log: Path, file: TextIO) -> TraceSummary:
    """Write a log to the file as a trace, and return how much that holds."""
    finder = StepFinder()
    survey = Survey(log, finder.feed)
    converter = _Converter(survey)
    slices = 0
    file.write('{"traceEvents":[')
    separator = "\n"
    items = survey.tracks().all_of(survey.again(), survey.end_ns)
    groups: Iterator[Iterator[_Record]] = map(converter.records, items)
    note = _NOTE
    if isinstance(prediction := finder.prediction(), Prediction):
        predicted = map(converter.predicted_records, slices_of(prediction))
        groups, note = itertools.chain(predicted, groups), f"{_NOTE} {_NOTE_ON_THE_STEP}"
    for records in groups:
        slices += 1
        for record in records:
            file.write(separator + msgspec.json.encode(record).decode())
            separator = ",\n"
    file.write(f'\n],"displayTimeUnit":"ns","otherData":{{"note":"{note}"}}}}\n')
    arrows = converter.arrows
    return TraceSummary(survey.events, len(survey.ops), slices, arrows, survey.arrows - arrows)


def _microseconds(ns: int) -> float:
    """Convert a time so that truncating it gives the same nanosecond.

    Some importers truncate, and a slice that began 1 ns early would overlap the last one.
    """
    value = ns / MICROSECOND
    return value if int(value * MICROSECOND) == ns else math.nextafter(value, math.inf)


class _Converter:
    """Turns items into trace records, with a process for each rank and a thread for each lane."""

    def __init__(self, survey: Survey) -> None:
        self.arrows = 0
        self._survey = survey
        self._pids: set[int] = set()
        self._predicted_tids: dict[tuple[int, str], int] = {}
        self._tids: dict[tuple[Lane, bool, int], int] = {}
        self._stacked: dict[Lane, tuple[int, int]] = {}  # the latest instant, and how many it has
        self._flows: dict[int | None, range] = {}  # by cause: the ids that have yet to arrive
        self._next_flow = 1

    def records(self, item: Item) -> Iterator[_Record]:
        """Yield an item's slice and arrows, after the names of its tracks if those are new."""
        rank = item.lane.rank
        pid = _JOB_PID if rank is None else rank + 1
        if pid not in self._pids:
            self._pids.add(pid)
            name = "job" if rank is None else self._survey.seats.name([rank])
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
        is_state, overflow = item.kind == "state", self._overflow(item)
        key = item.lane, is_state, overflow
        is_new = key not in self._tids
        # Thread ids are global, and one that equalled a pid would be taken for its main thread.
        place = {"pid": pid, "tid": self._tids.setdefault(key, _JOB_PID + 1 + len(self._tids))}
        if is_new:
            title = "state" if is_state else item.lane.title()
            name = f"{title} (more)" if overflow else title
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": name}}
        at = {**place, "ts": _microseconds(item.start_ns)}
        name = item.name if item.state == "completed" else f"{item.name} ({item.state})"
        length = _microseconds(item.end_ns - item.start_ns)
        yield {"ph": "X", "name": name, "cat": item.kind, **at, "dur": length, "args": item.fields}
        yield from self._flow_records(item, at)

    def predicted_records(self, span: Slice) -> Iterator[_Record]:
        """Yield a slice of the predicted step, after the names of its tracks if those are new."""
        pid, key = _PREDICTED_PID + span.rank, (span.rank, span.track)
        if pid not in self._pids:
            self._pids.add(pid)
            name = f"predicted step of rank {span.rank}"
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
        tids = self._predicted_tids
        is_new = key not in tids
        place = {"pid": pid, "tid": tids.setdefault(key, 2 * _PREDICTED_PID + len(tids))}
        if is_new:
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": span.track}}
        times = {
            "ts": _microseconds(span.start_ns),
            "dur": _microseconds(span.end_ns - span.start_ns),
        }
        category = f"predicted {span.category}"
        yield {"ph": "X", "name": span.name, "cat": category, **place, **times, "args": span.fields}

    def _overflow(self, item: Item) -> int:
        """Return which spare track an instant goes on, or 0 if its own still has room."""
        if item.start_ns != item.end_ns:
            return 0
        t_ns, count = self._stacked.get(item.lane, (-1, 0))
        count = count + 1 if t_ns == item.start_ns else 0
        self._stacked[item.lane] = item.start_ns, count
        return count // _MAX_STACKED

    def _flow_records(self, item: Item, at: _Record) -> Iterator[_Record]:
        """Yield the ends of the arrows that reach a mark, and that leave it.

        A flow binds to the thread's latest slice, so these must directly follow their mark.
        """
        if (event := item.event) is None:
            return
        flow = {"name": "cause", "cat": "cause", **at}
        origin = self._survey.arrow_from(event)
        if ids := self._flows.pop(origin, None):
            self.arrows += 1
            yield {"ph": "f", "bp": "e", "id": ids[0], **flow}
            if ids[1:]:
                self._flows[origin] = ids[1:]
        if count := self._survey.effects.get(event.seq):
            ids = self._flows[event.seq] = range(self._next_flow, self._next_flow + count)
            self._next_flow += count
            yield from ({"ph": "s", "id": number, **flow} for number in ids)
