"""Reads a log once, and joins what the ranks' behaviour shows with what the checks have found."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from npu_async.analysis.explain.history import HistoryReader
from npu_async.analysis.explain.judgement import diagnose, explanation_of
from npu_async.analysis.explain.result import Explanation, Finding, ranks_named
from npu_async.analysis.explain.weights import WeightsCheck
from npu_async.checks.races import Race, RaceDetector
from npu_async.events import inputs
from npu_async.events.base import Event, RunStart
from npu_async.events.reader import LogReader

_FOR_CHECKS = frozenset({RunStart, inputs.Weights, inputs.DamageKept})


def explain(log: str | os.PathLike[str] | Iterable[Event]) -> Explanation:
    """What went wrong in a run, given its log or the path of one."""
    explainer = Explainer()
    for event in LogReader(Path(log)) if isinstance(log, str | os.PathLike) else log:
        explainer.feed(event)
    return explainer.finish()


class Explainer:
    def __init__(self) -> None:
        self._reader = HistoryReader()
        self._weights = WeightsCheck()
        self._races: RaceDetector | None = None

    @property
    def has_races(self) -> bool:
        return bool(self._races and self._races.races)

    def feed(self, event: Event) -> None:
        self._reader.feed(event)
        if self._races is not None:
            self._races.feed(event)
        if type(event) in _FOR_CHECKS:
            self._check(event)

    def _check(self, event: Event) -> None:
        match event:
            case RunStart(settings=settings) if settings.check_races:
                self._races = RaceDetector(settings.env)
            case inputs.Weights() | inputs.DamageKept():
                self._weights.see(event.rank or 0, event)

    def finish(self) -> Explanation:
        history = self._reader.history()
        diagnosis = diagnose(history)
        # The findings of checks, and their advice, come in here. Each is placed by its `t_ns`.
        checked = [
            *_race_findings(self._races.races if self._races else []),
            *self._weights.findings([cause.finding for cause in diagnosis.causes]),
        ]
        return explanation_of(history, diagnosis, checked, self._weights.advice)


def _race_findings(races: list[Race]) -> Iterator[Finding]:
    alike: defaultdict[str, list[Race]] = defaultdict(list)
    for race in races:
        alike[race.text].append(race)
    for text, (first, *others) in alike.items():
        ranks = sorted({race.rank for race in (first, *others)})
        sources = list(filter(None, first.sources))
        yield Finding(
            "race", ranks, first.t_ns, f"on {ranks_named(ranks)}, {text}", sources=sources
        )
