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
    """Return JSON with no `<`, so that nothing in it can end the script element that holds it."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _ranks_to_show(survey: Survey, culprits: Sequence[int]) -> set[int]:
    """Choose the ranks that get lanes: all of a few, or the troubled and some healthy ones."""
    if len(survey.ops) <= MAX_RANKS:
        return set(survey.ops)
    suspects = (*survey.faulted, *culprits, *survey.troubled)
    unhealthy = dict.fromkeys(rank for rank in suspects if rank in survey.ops)
    healthy = [rank for rank in sorted(survey.ops) if rank not in unhealthy][:_SAMPLE_RANKS]
    return {*itertools.islice(unhealthy, MAX_RANKS - len(healthy)), *healthy}


def _text(event: Event) -> str:
    """Return an event's error or text, if it has either."""
    return getattr(event, "error", None) or getattr(event, "text", "")


def _likeness(event: Event) -> tuple[object, ...]:
    """Return a key that is equal for events which say the same thing of different ranks."""
    outcome = (getattr(event, name, None) for name in _OUTCOME_FIELDS)
    return event.event, *outcome, _INCIDENTAL.sub("", clip(_text(event)))


def _title(event: Event) -> str:
    """Describe an event in a few words, for the table of folded ranks."""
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
    """Reads the log on creation, and keeps as many items as the page has room for."""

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
        # Each lane's growing bar, and where in the log it began.
        self._bars: dict[Lane, tuple[Item, int]] = {}
        self._folded_marks: dict[tuple[int, object], Item] = {}
        self._rounds = 0
        self._position = 0
        self._landmarks = [*survey.landmarks, survey.events]
        ops = max(sum(survey.ops[rank] for rank in self.shown), 1)
        share = _DETAILED_OPS / ops
        self._reach = survey.events * (1 if share >= 1 else share / (2 * len(self._landmarks)))
        self._read()

    def _read(self) -> None:
        """Make the second pass over the log."""
        for position, event in enumerate(self._survey.again()):
            self._position = position
            if isinstance(event, FaultInjected) or event.seq in self._later_rounds:
                self._rounds += 1
            if event.rank is None or event.rank in self.shown:
                for item in self._tracks.feed(event):
                    self._add(item)
            else:
                self._fold(event)
        for item in self._tracks.finish(self._survey.end_ns):
            self._add(item)
        for lane in list(self._bars):
            self._end_bar(lane)
        for item in self._folded_marks.values():
            self._add(item)

    def _add(self, item: Item) -> None:
        """Keep an item as it is, or merge it if it is a healthy op far from any landmark."""
        if item.kind in ("mark", "state"):
            if item.event and (number := self._later_rounds.get(item.event.seq)):
                item.fields["round"] = number
            begins_a_round = item.name == "fault.injected" or "round" in item.fields
            self._keep(item, "faults" if begins_a_round else "marks")
        elif item.state == "completed" and not self._is_near_a_landmark():
            self._merge(item)
        else:
            self._end_bar(item.lane)
            self._keep(item, "healthy" if item.state == "completed" else "unhealthy")

    def _is_near_a_landmark(self) -> bool:
        index = bisect.bisect_left(self._landmarks, self._position - self._reach)
        return self._landmarks[index] <= self._position + self._reach

    def _merge(self, item: Item) -> None:
        """Add a healthy op to its lane's growing bar, or begin a new bar with it."""
        if item.lane in self._bars:
            bar, began = self._bars[item.lane]
            longest = self._survey.events * len(self._bars) / _MERGED_BARS
            # A bar must not paper over a pause that the whole view would show.
            pauses = item.end_ns - bar.end_ns > self._survey.end_ns / 100
            if self._position - began < longest and not pauses:
                self.merged_ops += item.ops + (bar.ops if bar.kind != "merged" else 0)
                bar.kind, bar.end_ns, bar.fields = "merged", max(bar.end_ns, item.end_ns), {}
                bar.ops += item.ops
                return
            self._end_bar(item.lane)
        if self._admit_lane(item.lane):
            self._bars[item.lane] = item, self._position

    def _end_bar(self, lane: Lane) -> None:
        """Keep a lane's growing bar as an item, if it has one."""
        if lane in self._bars:
            bar, _ = self._bars.pop(lane)
            if bar.kind == "merged":
                bar.name = f"{bar.ops:,} healthy ops"
            self._keep(bar, "healthy")

    def _fold(self, event: Event) -> None:
        """Count an event of a rank that has no lanes."""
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
        """Count an event in its row of the table of folded ranks."""
        if (tally := self.folded_events.get(key)) is None:
            tally = self.folded_events[key] = Tally(title or _title(event), 0, event.t_ns, 0)
        tally.count += 1
        tally.last_ns = event.t_ns

    def _fold_mark(self, likeness: object, event: Event) -> None:
        """Draw one mark for all the events of a round that are alike."""
        key = self._rounds, likeness
        if mark := self._folded_marks.get(key):
            mark.fields["events like it"] += 1
            mark.fields["last_ns"] = event.t_ns
        elif len(self._folded_marks) < _MAX_FOLDED_MARKS:
            mark = self._folded_marks[key] = self._tracks.mark(event)
            mark.lane = FOLDED
            seats, seat = self._survey.seats, event.rank or 0
            first = seats.name([seat]) if seats.have_roles else seat
            mark.fields |= {"first on rank": first, "events like it": 1}
        else:
            self.left_out += 1

    def _admit_lane(self, lane: Lane) -> bool:
        """Give a lane its place on the page if there is room, and return whether it has one."""
        if lane.stream is None or lane in self.lanes or len(self.lanes) < _MAX_LANES:
            self.lanes.setdefault(lane, len(self.lanes))
            return True
        self.left_out += 1
        return False

    def _keep(self, item: Item, budget: str) -> None:
        """Put an item on the page, unless the bytes for its sort are spent."""
        if self._spent[budget] >= _BUDGET_BYTES[budget]:
            self.left_out += 1
        elif self._admit_lane(item.lane):
            place = self.lanes[item.lane], item.start_ns, item.end_ns
            self.rows.append(script_json([*place, item.kind, item.name, item.fields]))
            self._spent[budget] += len(self.rows[-1])
