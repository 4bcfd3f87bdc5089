"""Chooses what of a log the page draws, so that the page's size has a limit."""

import bisect
import itertools
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from npu_async.analysis.explain.result import first_words
from npu_async.analysis.report.survey import Survey
from npu_async.analysis.report.tracks import EXITS, Item, Lane, clip
from npu_async.events.base import Event
from npu_async.events.derived import FaultInjected, WorkEnded

MAX_RANKS = 16
_SAMPLE_RANKS = 2  # healthy ones that stay, to compare with
_MAX_LANES = 300
_DETAILED_OPS = 8_000
_MERGED_BARS = 4_000
_MAX_FOLDED_MARKS = 500
# Separate, so that no flood of one sort can crowd out a fault.
_BUDGET_BYTES = {"faults": 500_000, "marks": 2_000_000, "unhealthy": 500_000, "healthy": 3_000_000}
FOLDED = Lane(-1)
_OUTCOME_FIELDS = ("kind", "code", "reason", "result", "status")
# Ranks, times and addresses differ between reports of one error. Error codes have six digits.
_INCIDENTAL = re.compile(r"\b(?:0x[0-9a-f]+|(?!\d{6}\b)\d+)\b")


def script_json(value: object) -> str:
    """With no `<`, nothing in it can end the script element that holds it."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _ranks_to_show(survey: Survey, culprits: Sequence[int]) -> set[int]:
    if len(survey.ops) <= MAX_RANKS:
        return set(survey.ops)
    suspects = (*survey.faulted, *culprits, *survey.troubled)
    unhealthy = dict.fromkeys(rank for rank in suspects if rank in survey.ops)
    healthy = [rank for rank in sorted(survey.ops) if rank not in unhealthy][:_SAMPLE_RANKS]
    return {*itertools.islice(unhealthy, MAX_RANKS - len(healthy)), *healthy}


def _text(event: Event) -> str:
    return getattr(event, "error", None) or getattr(event, "text", "")


def _likeness(event: Event) -> tuple[object, ...]:
    """Equal for events that say the same thing of different ranks."""
    outcome = (getattr(event, name, None) for name in _OUTCOME_FIELDS)
    return event.event, *outcome, _INCIDENTAL.sub("", clip(_text(event)))


def _title(event: Event) -> str:
    outcome = (f"{name} {value}" for name in _OUTCOME_FIELDS if (value := getattr(event, name, 0)))
    words = first_words(text) if (text := _text(event)) else ""
    return clip(", ".join(filter(None, (event.event, *outcome, words))), 120)


@dataclass(slots=True)
class Tally:
    """How often the folded ranks logged one kind of event."""

    title: str
    count: int
    first_ns: int
    last_ns: int


class Timeline:
    def __init__(
        self, survey: Survey, culprits: Sequence[int], later_rounds: Mapping[int, int]
    ) -> None:
        self.shown = _ranks_to_show(survey, culprits)
        self.folded = sorted(survey.ops.keys() - self.shown)
        self.folded_events: dict[object, Tally] = {}
        self.lanes: dict[Lane, int] = {}
        self.rows: list[str] = []  # the items, as JSON
        self.merged_ops = 0
        self.left_out = 0
        self._survey = survey
        self._later_rounds = later_rounds
        self._tracks = survey.tracks()
        self._spent: Counter[str] = Counter()
        self._runs: dict[
            Lane, tuple[Item, int]
        ] = {}  # a growing bar, and where in the log it began
        self._folded_marks: dict[tuple[int, object], Item] = {}
        self._rounds = 0
        self._position = 0
        self._landmarks = [*survey.landmarks, survey.events]
        ops = max(sum(survey.ops[rank] for rank in self.shown), 1)
        share = _DETAILED_OPS / ops
        self._reach = survey.events * (1 if share >= 1 else share / (2 * len(self._landmarks)))
        self._read()

    def _read(self) -> None:
        for position, event in enumerate(self._survey.again()):
            self._position = position
            self._rounds += isinstance(event, FaultInjected) or event.seq in self._later_rounds
            if event.rank is None or event.rank in self.shown:
                for item in self._tracks.feed(event):
                    self._add(item)
            else:
                self._fold(event)
        for item in self._tracks.finish(self._survey.end_ns):
            self._add(item)
        for lane in list(self._runs):
            self._end_run(lane)
        for item in self._folded_marks.values():
            self._add(item)

    def _add(self, item: Item) -> None:
        if item.kind in ("mark", "state"):
            if item.event and (number := self._later_rounds.get(item.event.seq)):
                item.fields["round"] = number
            begins_a_round = item.name == "fault.injected" or "round" in item.fields
            self._keep(item, "faults" if begins_a_round else "marks")
        elif item.state == "completed" and not self._is_near_a_landmark():
            self._merge(item)
        else:
            self._end_run(item.lane)
            self._keep(item, "healthy" if item.state == "completed" else "unhealthy")

    def _is_near_a_landmark(self) -> bool:
        index = bisect.bisect_left(self._landmarks, self._position - self._reach)
        return self._landmarks[index] <= self._position + self._reach

    def _merge(self, item: Item) -> None:
        if item.lane in self._runs:
            run, began = self._runs[item.lane]
            longest = self._survey.events * len(self._runs) / _MERGED_BARS
            # A bar must not paper over a pause that the whole view would show.
            pauses = item.end_ns - run.end_ns > self._survey.end_ns / 100
            if self._position - began < longest and not pauses:
                self.merged_ops += item.ops + (run.ops if run.kind != "merged" else 0)
                run.kind, run.end_ns, run.fields = "merged", max(run.end_ns, item.end_ns), {}
                run.ops += item.ops
                return
            self._end_run(item.lane)
        if self._has_lane(item.lane):
            self._runs[item.lane] = item, self._position

    def _end_run(self, lane: Lane) -> None:
        if lane in self._runs:
            run, _ = self._runs.pop(lane)
            if run.kind == "merged":
                run.name = f"{run.ops:,} healthy ops"
            self._keep(run, "healthy")

    def _fold(self, event: Event) -> None:
        if isinstance(event, WorkEnded):
            name = f"work.ended, {'completed' if event.state == 'completed' else 'not completed'}"
            self._tally(name, name, event)
        elif not event._routine or type(event) in EXITS:
            likeness = _likeness(event)
            self._fold_mark(likeness, event)
            if likeness in self.folded_events or len(self.folded_events) < _MAX_FOLDED_MARKS:
                self._tally(likeness, None, event)
            else:
                self._tally(event.event, f"{event.event}, others", event)

    def _tally(self, key: object, title: str | None, event: Event) -> None:
        if (tally := self.folded_events.get(key)) is None:
            tally = self.folded_events[key] = Tally(title or _title(event), 0, event.t_ns, 0)
        tally.count += 1
        tally.last_ns = event.t_ns

    def _fold_mark(self, likeness: object, event: Event) -> None:
        """One mark for all the events of a round that are alike."""
        key = self._rounds, likeness
        if mark := self._folded_marks.get(key):
            mark.fields["events like it"] += 1
            mark.fields["last_ns"] = event.t_ns
        elif len(self._folded_marks) < _MAX_FOLDED_MARKS:
            mark = self._folded_marks[key] = self._tracks.mark(event)
            mark.lane = FOLDED
            mark.fields |= {"first on rank": event.rank, "events like it": 1}
        else:
            self.left_out += 1

    def _has_lane(self, lane: Lane) -> bool:
        if lane.stream is None or lane in self.lanes or len(self.lanes) < _MAX_LANES:
            self.lanes.setdefault(lane, len(self.lanes))
            return True
        self.left_out += 1
        return False

    def _keep(self, item: Item, budget: str) -> None:
        if self._spent[budget] >= _BUDGET_BYTES[budget]:
            self.left_out += 1
        elif self._has_lane(item.lane):
            place = self.lanes[item.lane], item.start_ns, item.end_ns
            self.rows.append(script_json([*place, item.kind, item.name, item.fields]))
            self._spent[budget] += len(self.rows[-1])
