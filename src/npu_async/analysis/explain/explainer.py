"""Reads a log once, and joins what the ranks' behaviour shows with what the checks have found."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from npu_async.analysis.explain.history import History, HistoryReader
from npu_async.analysis.explain.judgement import diagnose, explanation_of
from npu_async.analysis.explain.recovery import Mistake
from npu_async.analysis.explain.remarks import ranks_by_mistake
from npu_async.analysis.explain.result import Explanation, Finding
from npu_async.analysis.explain.shortages import Shortages
from npu_async.analysis.explain.state import report_on
from npu_async.analysis.explain.worlds import joined, leading_first
from npu_async.checks.races import Race, RaceDetector
from npu_async.events import inputs
from npu_async.events.base import Event, RunStart
from npu_async.events.checks import Checks, Compared
from npu_async.events.derived import FailedEarly
from npu_async.events.memory import MemoryRanOut
from npu_async.events.ranks import ranks_named
from npu_async.events.reader import LogReader
from npu_async.events.roles import Roles

_NOTED = frozenset(
    {RunStart, inputs.ProcessStart, FailedEarly, inputs.RunClose, Compared, MemoryRanOut}
)
_MAX_KEPT = 1000
_OWN_CLOCK = "the findings' times are this machine's, with the skips, and say nothing of a cluster"


def explain(log: str | os.PathLike[str] | Iterable[Event]) -> Explanation:
    """Say what went wrong in a run, given its log or the path of one."""
    explainer = Explainer()
    for event in LogReader(Path(log)) if isinstance(log, str | os.PathLike) else log:
        explainer.feed(event)
    return explainer.finish()


class _World:
    """Is fed the events of one world, and those of the whole job."""

    def __init__(self, earlier: Iterable[Event]) -> None:
        self.reader = HistoryReader()
        self.shortages = Shortages()
        for event in earlier:
            self.reader.feed(event)


class Explainer:
    """Is fed a run's events as they come, and explains the run at the end."""

    def __init__(self) -> None:
        self._worlds = {0: _World(())}
        self._roles = Roles()
        self._of_the_job: list[Event] = []  # which a world that begins late has yet to see
        self._checks: dict[int, Checks | None] = {}  # by world
        self._compared: Compared | None = None
        self._races: RaceDetector | None = None

    @property
    def has_races(self) -> bool:
        return bool(self._races and self._races.races)

    def feed(self, event: Event) -> None:
        """Take the log's next event."""
        if type(event) in _NOTED:
            self._note(event)
        if event.rank is not None:
            self._world(event.world).reader.feed(event)
        else:
            if len(self._of_the_job) < _MAX_KEPT:
                self._of_the_job.append(event)
            for world in self._worlds.values():
                world.reader.feed(event)
        if self._races is not None:
            self._races.feed(event)

    def _world(self, number: int) -> _World:
        if number not in self._worlds:
            self._worlds[number] = _World(self._of_the_job)
        return self._worlds[number]

    def _note(self, event: Event) -> None:
        """Note what an event says about roles, the checks of the state and of races, or memory."""
        self._roles.feed(event)
        match event:
            case RunStart(settings=settings):
                self._races = RaceDetector(settings.env, settings.check_races)
            case inputs.ProcessStart() if event.was and event.was_in_world != event.world:
                former = self._world(event.was_in_world).reader.job
                self._world(event.world).reader.job.adopt(event, former)
            case inputs.RunClose():
                self._checks = {0: event.checks, **event.other_checks}
            case Compared():
                self._compared = event
            case MemoryRanOut():
                self._world(event.world).shortages.feed(event)

    def finish(self) -> Explanation:
        """Return the explanation of the events so far."""
        histories = self._histories().items()
        explanation = joined(
            {world: self._explain(world, own) for world, own in histories}, self._roles
        )
        if explanation.findings and self._worlds[0].reader.job.settings.shapes_only:
            return dataclasses.replace(explanation, notes=(_OWN_CLOCK, *explanation.notes))
        return explanation

    def mistakes(self) -> tuple[Mistake, ...]:
        """Return the mistakes in recovery that the explanation's advice puts into words."""
        found: dict[Mistake, list[int]] = {}
        for history in self._histories().values():
            found |= ranks_by_mistake(history, not diagnose(history).is_back_in_service)
        return tuple(found)

    def _histories(self) -> dict[int, History]:
        return leading_first({number: own.reader.history() for number, own in self._worlds.items()})

    def _explain(self, world: int, history: History) -> Explanation:
        """Explain one world as if it were the whole job."""
        races = [race for race in (self._races.races if self._races else []) if race.world == world]
        checks = self._checks.get(world)
        if checks is None and self._checks.get(0) is not None:  # None of its ranks had a model.
            checks = Checks(ranks=0)
        state = report_on(checks, self._compared)
        checked = [*_race_findings(races), *state.findings]
        explanation = explanation_of(history, diagnose(history), checked, state)
        return dataclasses.replace(explanation, out_of_memory=self._worlds[world].shortages.found())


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
