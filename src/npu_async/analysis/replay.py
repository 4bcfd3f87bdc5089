"""Replay: feeds a log's inputs to a fresh runtime, and compares what follows with the log."""

import asyncio
import concurrent.futures
import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from npu_async.device.host import Pending
from npu_async.device.ops import Op
from npu_async.engine.loop import VirtualLoop
from npu_async.errors import InputError, RankDeadError
from npu_async.events import inputs
from npu_async.events.base import Event, RunStart
from npu_async.events.derived import FaultInjected
from npu_async.events.reader import LogReader
from npu_async.hccl.flight_recorder import DebugInfoWriter
from npu_async.runtime.job import Job
from npu_async.runtime.process import Process


@dataclass(frozen=True, slots=True)
class ReplayResult:
    """`matches`, or else `difference` describes the first event that differs."""

    events: int  # that matched
    inputs: int  # among them
    difference: str | None = None

    @property
    def matches(self) -> bool:
        return self.difference is None

    def __bool__(self) -> bool:
        return self.matches


class _Discard(DebugInfoWriter):
    """A log must not be able to make a replay write files."""

    def write(self, trace: bytes) -> None:
        pass


def _show(event: Event) -> str:
    return json.dumps(event.to_dict(wall=False))


class _Comparison:
    """The replayed runtime's sink."""

    def __init__(self, path: Path, recorded: list[tuple[int, Event]], is_whole: bool) -> None:
        self.matched = 0
        self.difference: str | None = None
        self._path = path
        self._recorded = recorded
        self._is_whole = is_whole

    @property
    def expected(self) -> Event | None:
        """None once there is nothing more to compare."""
        if self.difference is not None or self.matched >= len(self._recorded):
            return None
        return self._recorded[self.matched][1]

    @property
    def place(self) -> str:
        return f"{self._path}:{self._recorded[min(self.matched, len(self._recorded) - 1)][0]}"

    def info(self, event: Event, extra: object) -> None:
        expected = self.expected
        if expected is None:
            if self._is_whole:
                self._differ(f"the log ends without {event.event}\n  replay: {_show(event)}")
            return
        logged, replayed = expected.to_dict(wall=False), event.to_dict(wall=False)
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
        self._differ(f"{what}\n  log:    {_show(expected)}\n  replay: {_show(event)}")

    def insist(self) -> None:
        """The runtime has done all that it will before the next event is due."""
        if (expected := self.expected) is not None:
            self._differ(f"the replay does not give {expected.event}\n  log:    {_show(expected)}")

    def _differ(self, text: str) -> None:
        self.difference = self.difference or f"{self.place}: {text}"


class _Driver:
    def __init__(self, events: list[Event], comparison: _Comparison) -> None:
        self._events = events
        self._comparison = comparison
        self._ops: dict[tuple[Process, int], Op] = {}
        self._abandoned = {event.call for event in events if isinstance(event, inputs.Abandon)}
        self._pending: dict[int, Pending] = {}
        self._inside: defaultdict[tuple[int | None, ...], list[inputs.Call]] = defaultdict(list)
        for event in events:
            if isinstance(event, inputs.Call) and event.inside is not None:
                self._inside[event.rank, event.attempt, event.inside].append(event)

    async def drive(self, start: RunStart) -> None:
        try:
            job = Job(start.settings, start.seed, self._comparison)
        except InputError as error:
            raise self._unusable(error, start) from None
        job.recorded_blocks = {
            event.fault: event.block for event in self._events if isinstance(event, FaultInjected)
        }
        for process in job.processes:
            process.backend.recorder.register_writer(_Discard())
        try:
            await self._feed(job)
        finally:
            await job.engine.close()
        # A fault with no target ended the logged run in the same way.
        if job.engine.crash is not None and not isinstance(job.engine.crash, InputError):
            raise self._unusable(job.engine.crash)
        self._comparison.insist()

    async def _feed(self, job: Job) -> None:
        for event in self._outside_inputs():
            if event.t_ns > job.engine.now():
                await job.engine.sleep_until(event.t_ns)
            if self._comparison.expected is None:
                return
            try:
                self._apply(job, event)
            except (LookupError, TypeError, ValueError, AssertionError, AttributeError) as error:
                if self._comparison.difference is None:
                    raise self._unusable(error, event) from None
            if isinstance(event, inputs.RunClose):
                await job.wind_down()
                return
        await job.engine.sleep_until(max(event.t_ns for event in self._events))

    def _outside_inputs(self) -> Iterator[inputs.Input]:
        for event in self._events:
            if isinstance(event, inputs.Input) and getattr(event, "inside", None) is None:
                yield event

    def _apply(self, job: Job, event: inputs.Input) -> None:
        if isinstance(event, inputs.Call) and event.rank is not None:
            self._call(job.processes[event.rank], event)
            return
        job.apply(_unlinked(event))
        if isinstance(event, inputs.Respawn) and event.rank is not None:
            job.processes[event.rank].backend.recorder.register_writer(_Discard())

    def _call(self, process: Process, call: inputs.Call) -> None:
        payload: Any = None
        if isinstance(call, inputs.CallOnOp):
            payload = self._ops[process, call.target]
        elif isinstance(call, inputs.Abandon):
            payload = self._pending[call.call]
        elif isinstance(call, inputs.Launch):
            payload = self._stand_in(process, call)
        # What a call raised is in the log, and is compared there.
        with contextlib.suppress(RuntimeError, ValueError, RankDeadError):
            result = process.call(_unlinked(call), payload)
            if isinstance(call, inputs.Launch | inputs.RecordEvent | inputs.Collective):
                self._ops[process, call.op] = result
            elif call.seq in self._abandoned:
                self._pending[call.seq] = result

    def _stand_in(self, process: Process, launch: inputs.Launch) -> Any:
        """In place of the user's function: what it was logged to have done to the runtime."""

        def body() -> None:
            for call in self._inside.pop((launch.rank, launch.attempt, launch.op), ()):
                self._call(process, call)

        return body

    def _unusable(self, error: BaseException, event: Event | None = None) -> InputError:
        what = f"{event.event} (seq {event.seq})" if event else "an input before this line"
        if isinstance(error, InputError):
            problem = str(error)
        else:
            problem = "it names a rank, stream, group or op that the events before it do not have"
        return InputError(f"{self._comparison.place}: cannot replay {what}: {problem}")


def _unlinked(event: Any) -> Any:
    """A copy without what the runtime has to derive again."""
    return msgspec.structs.replace(event, cause=None, latency_ns=None, wall_latency_ns=None)


def _run_on_own_loop(driver: _Driver, start: RunStart) -> None:
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(driver.drive(start))


def replay(path: str | os.PathLike[str]) -> ReplayResult:
    """Run a log's inputs through a fresh runtime, with no user code and no tensor data.

    Compares every event but for its `wall_*` fields. The log of a killed run is compared as far
    as it goes. Raises `InputError` for a log that cannot be read.
    """
    reader = LogReader(Path(path))
    recorded = [(reader.line, event) for event in reader]
    events = [event for _, event in recorded]
    start = events[0]
    assert isinstance(start, RunStart)
    if start.settings.clock != "virtual":
        raise InputError(
            f"{path}: the run was in real time, so its timing cannot be repeated; "
            "record it on npu_async's loop"
        )
    is_whole = not reader.cut_short and any(isinstance(e, inputs.RunClose) for e in events)
    comparison = _Comparison(Path(path), recorded, is_whole)
    driver = _Driver(events, comparison)
    if asyncio._get_running_loop() is None:
        _run_on_own_loop(driver, start)
    else:  # a thread can run only one loop
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(_run_on_own_loop, driver, start).result()
    matched = events[: comparison.matched]
    input_count = sum(isinstance(event, inputs.Input) for event in matched)
    return ReplayResult(len(matched), input_count, comparison.difference)
