"""Reads a log once, and joins what the ranks' behaviour shows with what the checks have found."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from npu_async.analysis.explain.history import HistoryReader
from npu_async.analysis.explain.judgement import diagnose, explanation_of
from npu_async.analysis.explain.recovery import Mistake
from npu_async.analysis.explain.remarks import ranks_by_mistake
from npu_async.analysis.explain.result import Explanation, Finding
from npu_async.analysis.explain.shortages import Shortages
from npu_async.analysis.explain.state import report_on
from npu_async.checks.races import Race, RaceDetector
from npu_async.events import inputs
from npu_async.events.base import Event, RunStart
from npu_async.events.checks import Checks, Compared
from npu_async.events.memory import MemoryRanOut
from npu_async.events.ranks import ranks_named
from npu_async.events.reader import LogReader

_FOR_CHECKS = frozenset({RunStart, inputs.RunClose, Compared, MemoryRanOut})
_OWN_CLOCK = "the findings' times are this machine's, with the skips, and say nothing of a cluster"


def explain(log: str | os.PathLike[str] | Iterable[Event]) -> Explanation:
    """Say what went wrong in a run, given its log or the path of one."""
    explainer = Explainer()
    for event in LogReader(Path(log)) if isinstance(log, str | os.PathLike) else log:
        explainer.feed(event)
    return explainer.finish()


class Explainer:
    """Is fed a run's events as they come, and explains the run at the end."""

    def __init__(self) -> None:
        self._reader = HistoryReader()
        self._checks: Checks | None = None
        self._compared: Compared | None = None
        self._races: RaceDetector | None = None
        self._shortages = Shortages()

    @property
    def has_races(self) -> bool:
        return bool(self._races and self._races.races)

    def feed(self, event: Event) -> None:
        """Take the log's next event."""
        self._reader.feed(event)
        if self._races is not None:
            self._races.feed(event)
        if type(event) in _FOR_CHECKS:
            self._note_checks(event)

    def _note_checks(self, event: Event) -> None:
        """Note what an event says about the checks of the state and of races, or about memory."""
        match event:
            case RunStart(settings=settings):
                self._races = RaceDetector(settings.env, settings.check_races)
            case inputs.RunClose():
                self._checks = event.checks
            case Compared():
                self._compared = event
            case MemoryRanOut():
                self._shortages.feed(event)

    def finish(self) -> Explanation:
        """Return the explanation of the events so far."""
        history = self._reader.history()
        races = _race_findings(self._races.races if self._races else [])
        state = report_on(self._checks, self._compared)
        checked = [*races, *state.findings]
        explanation = explanation_of(history, diagnose(history), checked, state)
        notes = explanation.notes
        if explanation.findings and self._reader.job.settings.shapes_only:
            notes = (_OWN_CLOCK, *notes)
        return dataclasses.replace(explanation, notes=notes, out_of_memory=self._shortages.found())

    def mistakes(self) -> tuple[Mistake, ...]:
        """Return the mistakes in recovery that the explanation's advice puts into words."""
        history = self._reader.history()
        has_failed = not diagnose(history).is_back_in_service
        return tuple(ranks_by_mistake(history, has_failed))


def _race_findings(races: list[Race]) -> Iterator[Finding]:
    """Yield one finding for each race, with all the ranks that had it."""
    alike: defaultdict[str, list[Race]] = defaultdict(list)
    for race in races:
        alike[race.text].append(race)
    for text, (first, *others) in alike.items():
        ranks = sorted({race.rank for race in (first, *others)})
        sources = list(filter(None, first.sources))
        yield Finding(
            "race", ranks, first.t_ns, f"on {ranks_named(ranks)}, {text}", sources=sources
        )
