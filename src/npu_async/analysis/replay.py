"""Replay: feeds a log's inputs to a fresh runtime, and compares what follows with the log."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from npu_async.analysis.feeding import (
    MALFORMED,
    Caller,
    outside_inputs,
    recorded_faults,
    unlinked,
    unusable,
)
from npu_async.analysis.logged_traffic import LoggedTraffic
from npu_async.analysis.outcomes import replay_outcomes
from npu_async.engine.own_loop import on_own_loop
from npu_async.errors import InputError
from npu_async.events import inputs
from npu_async.events.base import Event, RunStart
from npu_async.events.checks import Compared
from npu_async.events.migration import earlier_release_of
from npu_async.events.reader import LogReader
from npu_async.hccl.fabric import Fabric
from npu_async.runtime.job import Job
from npu_async.runtime.no_files import write_no_files

_RECORD_ANEW = (
    "To record it anew, run the same program with the same faults and seed, and with --log or "
    "Cluster(log=...); for a golden log, run pytest --npu-update-golden."
)


@dataclass(frozen=True, slots=True)
class ReplayResult:
    """The outcome of a replay. Unless it `matches`, `difference` describes the first one."""

    events: int  # that matched
    inputs: int  # among them
    difference: str | None = None
    outcomes_only: bool = False  # as for a job of real processes

    @property
    def matches(self) -> bool:
        """Whether the replay found no difference from the log."""
        return self.difference is None

    def __bool__(self) -> bool:
        return self.matches


def _show(event: Event) -> str:
    """Write an event as JSON, without its measured times."""
    return json.dumps(event.to_dict(wall=False))


class _Comparison:
    """Is the replayed runtime's sink, and compares each event with the log's next."""

    def __init__(self, path: Path, recorded: list[tuple[int, Event]], is_whole: bool) -> None:
        self.matched = 0
        self.difference: str | None = None
        self._path = path
        self._recorded = recorded
        self._is_whole = is_whole

    @property
    def expected(self) -> Event | None:
        """The log's next event, or None once there is nothing more to compare."""
        if self.difference is not None or self.matched >= len(self._recorded):
            return None
        return self._recorded[self.matched][1]

    @property
    def place(self) -> str:
        """The file and line that the comparison has come to."""
        return f"{self._path}:{self._recorded[min(self.matched, len(self._recorded) - 1)][0]}"

    def info(self, event: Event, extra: object) -> None:
        """Compare a replayed event with the logged one."""
        expected = self.expected
        if expected is None:
            if self._is_whole:
                self._note_difference(
                    f"the log ends without {event.event}\n  replay: {_show(event)}"
                )
            return
        logged, replayed = expected._comparable_fields(), event._comparable_fields()
        if logged == replayed:
            self.matched += 1
            return
        if expected.seq > event.seq:
            what = f"the log lacks {event.event} (seq {event.seq})"
        elif expected.event != event.event:
            what = f"the log has {expected.event} where the replay gives {event.event}"
        else:
            keys = (key for key in {**logged, **replayed} if logged.get(key) != replayed.get(key))
            what = f"{event.event} (seq {event.seq}) differs in {', '.join(keys)}"
        self._note_difference(f"{what}\n  log:    {_show(expected)}\n  replay: {_show(event)}")

    def finish(self) -> None:
        """Count it as a difference if the log has an event left, now that the replay is over."""
        if (expected := self.expected) is not None:
            self._note_difference(
                f"the replay does not give {expected.event}\n  log:    {_show(expected)}"
            )

    def _note_difference(self, text: str) -> None:
        """Keep a difference, if it is the first."""
        self.difference = self.difference or f"{self.place}: {text}"


class _Driver:
    """Replays a log of the async API."""

    def __init__(self, events: list[Event], comparison: _Comparison) -> None:
        self._events = events
        self._comparison = comparison
        self._caller = Caller(events)

    async def drive(self, start: RunStart) -> None:
        """Set up the logged job, feed it the inputs, and close it."""
        try:
            job = Job.with_every_rank(start.settings, start.seed, self._comparison)
        except InputError as error:
            raise self._unusable(error, start) from None
        if earlier_release_of(start) and isinstance(job.fabric, Fabric):
            job.fabric.traffic = LoggedTraffic(job.engine, self._events)
        job.recorded_faults = recorded_faults(self._events)
        for process in job.processes:
            write_no_files(process)
        try:
            await self._feed(job)
        finally:
            await job.engine.close()
        # A fault with no target ended the logged run in the same way.
        if job.engine.crash is not None and not isinstance(job.engine.crash, InputError):
            raise self._unusable(job.engine.crash)
        self._comparison.finish()

    async def _feed(self, job: Job) -> None:
        """Give the job each input at its logged time, until the log ends or differs."""
        for event in outside_inputs(self._events):
            if event.t_ns > job.engine.now():
                await job.engine.sleep_until(event.t_ns)
            if self._comparison.expected is None:
                return
            try:
                self._apply(job, event)
            except MALFORMED as error:
                if self._comparison.difference is None:
                    raise self._unusable(error, event) from None
            if isinstance(event, inputs.RunClose):
                await job.wind_down()
                return
        await job.engine.sleep_until(max(event.t_ns for event in self._events))

    def _apply(self, job: Job, event: inputs.Input) -> None:
        """Give one input to its rank, or to the job."""
        if isinstance(event, inputs.Call) and event.rank is not None:
            self._caller.call(job.latest[event.rank], event)
            return
        job.apply(unlinked(event))
        if isinstance(event, inputs.Respawn) and event.rank is not None:
            write_no_files(job.latest[event.rank])

    def _unusable(self, error: BaseException, event: Event | None = None) -> InputError:
        return unusable(self._comparison.place, error, event)


def replay(path: str | os.PathLike[str]) -> ReplayResult:
    """Run a log's inputs through a fresh runtime, with no user code and no tensor data.

    Compares every event but for its `wall_*` fields, or for a job of real processes each rank's
    outcomes. The log of a killed run is compared as far as it goes.
    A log of an earlier release runs under today's rules, and a difference then says so.
    Raises `InputError` for a log that cannot be read.
    """
    reader = LogReader(Path(path))
    recorded = [(reader.line, event) for event in reader if not isinstance(event, Compared)]
    start = recorded[0][1]
    assert isinstance(start, RunStart)
    if start.settings.clock not in ("paced", "virtual"):
        raise InputError(
            f"{path}: the run was in real time, so its timing cannot be repeated; "
            "record it on npu_async's loop"
        )
    try:
        result = _replay_recorded(reader, start, recorded)
    except InputError as error:
        raise InputError(_with_advice_on_age(str(error), start)) from None
    if result.difference is None:
        return result
    return replace(result, difference=_with_advice_on_age(result.difference, start))


def _with_advice_on_age(problem: str, start: RunStart) -> str:
    """Add how to record the log anew, if it is from an earlier release."""
    age = earlier_release_of(start)
    return problem if age is None else f"{problem}\n{age} {_RECORD_ANEW}"


def _replay_recorded(
    reader: LogReader, start: RunStart, recorded: list[tuple[int, Event]]
) -> ReplayResult:
    """Replay the events that `reader` has given, each of which comes with its line number."""
    if start.settings.clock == "paced":
        replayed = on_own_loop(lambda: replay_outcomes(reader.path, recorded))
        return ReplayResult(*replayed, outcomes_only=True)
    events = [event for _, event in recorded]
    is_closed = any(isinstance(event, inputs.RunClose) for event in events)
    comparison = _Comparison(reader.path, recorded, is_whole=is_closed and not reader.cut_short)
    driver = _Driver(events, comparison)
    on_own_loop(lambda: driver.drive(start))
    matched = events[: comparison.matched]
    input_count = sum(isinstance(event, inputs.Input) for event in matched)
    return ReplayResult(len(matched), input_count, comparison.difference)
