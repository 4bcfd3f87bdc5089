"""Finds accesses to the same memory that nothing orders, from a log's calls.

Each stream, each communicator and the host has a vector clock: how many of each stream's ops are
sure to be over before its next one.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from npu_async.checks.overlap import overlap
from npu_async.events import derived, inputs
from npu_async.events.base import Event, Span
from npu_async.settings.environment import read_settings

_HOST = "the host"
_MAX_USES = 256  # that are kept of one block
_MAX_RACES = 100
_BLOCK_STEP = 512
Clock = dict[Hashable, int]


@dataclass(frozen=True, slots=True)
class Race:
    rank: int
    t_ns: int
    text: str
    sources: tuple[str | None, str | None]


class _Place(NamedTuple):
    """An op's place in the order."""

    lane: Hashable
    title: str
    clock: Clock
    number: float = math.inf  # in the order of issue

    def is_before(self, other: "_Place") -> bool:
        return self.lane is not _HOST and self.clock[self.lane] <= other.clock.get(self.lane, 0)


class _Use(NamedTuple):
    place: _Place
    span: Span
    writes: bool
    name: str
    source: str | None
    was_freed: bool = False  # its block has since gone to another tensor


class _Block(NamedTuple):
    lane: Hashable  # the stream that it was allocated on
    size: int
    recorded: set[Hashable]  # the streams that `record_stream` has named


def _join(clock: Clock, other: Clock) -> None:
    for lane, count in other.items():
        if count > clock.get(lane, 0):
            clock[lane] = count


class _Process:
    def __init__(self) -> None:
        self.host: Clock = {}
        self.lanes: defaultdict[Hashable, Clock] = defaultdict(dict)
        self.ops: dict[int, _Place] = {}
        self.barriers: set[int] = set()
        self.uses: defaultdict[int, list[_Use]] = defaultdict(list)  # by block
        self.blocks: dict[int, _Block] = {}
        self.freed: dict[tuple[Hashable, int], list[_Use]] = {}  # by stream and size
        self.asked: Clock = {}  # what the latest query was about
        self._numbers = itertools.count()

    def next_on(self, lane: Hashable, title: str, *after: Clock) -> _Place:
        clock = self.lanes[lane]
        for other in (self.host, *after):
            _join(clock, other)
        clock[lane] = clock.get(lane, 0) + 1
        return _Place(lane, title, dict(clock), next(self._numbers))

    def next_on_stream(self, call: Event, *after: Clock) -> _Place:
        return self.next_on((call.device, call.stream or 0), f"stream {call.stream or 0}", *after)

    def clock_of(self, op: int) -> Clock:
        return self.ops[op].clock if op in self.ops else {}

    def drain(self, device: int | None) -> None:
        for lane, clock in self.lanes.items():
            if device is None or (isinstance(lane, tuple) and lane[0] == device):
                _join(self.host, clock)


class RaceDetector:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._wait_blocks = read_settings(env).blocking_wait
        self.races: list[Race] = []
        self._processes: defaultdict[object, _Process] = defaultdict(_Process)
        self._reported: set[object] = set()
        self._handlers: dict[type, Callable[[_Process, Any], object]] = {
            inputs.Access: self._access,
            inputs.Launch: self._mark,
            inputs.RecordEvent: self._mark,
            inputs.ShareStorage: self._mark,
            inputs.Collective: self._collective,
            inputs.WaitEvent: self._wait,
            inputs.WaitWork: self._wait_work,
            inputs.AwaitLaunch: self._host_waits,
            inputs.SynchronizeEvent: self._host_waits,
            inputs.Synchronize: self._synchronize,
            inputs.QueryEvent: self._query,
            inputs.QueryWork: self._query,
            inputs.QueryStream: self._query,
            derived.HostReturned: self._answer,
            inputs.EmptyCache: lambda process, _: process.drain(None),
            derived.DeviceStopped: lambda process, event: process.drain(event.device),
            inputs.Allocate: self._allocate,
            inputs.RecordStream: self._record_stream,
            inputs.Free: self._free,
            inputs.ProcessStart: self._start,
            inputs.SetEnvironment: self._set_environment,
        }

    def feed(self, event: Event) -> None:
        if handler := self._handlers.get(type(event)):
            handler(self._processes[event.rank, event.attempt], event)

    def _set_environment(
        self, _: _Process, call: inputs.SetEnvironment | inputs.ProcessStart
    ) -> None:
        self._wait_blocks = read_settings(call.env).blocking_wait

    def _start(self, process: _Process, start: inputs.ProcessStart) -> None:
        self._set_environment(process, start)
        if start.was is not None:
            self._processes[start.rank, start.attempt] = self._processes[start.was]

    @staticmethod
    def _allocate(process: _Process, call: inputs.Allocate) -> None:
        """A block of the size of one that was just freed on its stream is that very block."""
        block = _Block((call.device, call.stream or 0), -(-call.nbytes // _BLOCK_STEP), set())
        process.blocks[call.block] = block
        for use in process.freed.pop(block[:2], ()):
            span = msgspec.structs.replace(use.span, block=call.block)
            process.uses[call.block].append(use._replace(span=span, was_freed=True))

    @staticmethod
    def _record_stream(process: _Process, call: inputs.RecordStream) -> None:
        if block := process.blocks.get(call.block):
            block.recorded.add((call.device, call.stream or 0))

    @staticmethod
    def _free(process: _Process, call: inputs.Free) -> None:
        """A collective records its own stream."""
        uses, block = process.uses.pop(call.block, ()), process.blocks.pop(call.block, None)
        if block is not None:
            safe = {block.lane, *block.recorded}
            on_streams = (use for use in uses if use.place.title.startswith("stream"))
            process.freed[block[:2]] = [use for use in on_streams if use.place.lane not in safe]

    @staticmethod
    def _mark(process: _Process, call: inputs.Launch | inputs.RecordEvent) -> None:
        process.ops[call.op] = process.next_on_stream(call)

    @staticmethod
    def _collective(process: _Process, call: inputs.Collective) -> None:
        peers = call.peers if call.name in ("send", "recv") else ()  # a pair has its own stream
        lane, title = (call.device, call.group, peers), f"group {call.group}"
        process.ops[call.op] = process.next_on(lane, title, process.next_on_stream(call).clock)
        if call.name == "barrier":
            process.barriers.add(call.op)

    @staticmethod
    def _wait(process: _Process, call: inputs.CallOnOp) -> None:
        process.next_on_stream(call, process.clock_of(call.target))

    def _wait_work(self, process: _Process, call: inputs.WaitWork) -> None:
        self._wait(process, call)
        if call.target in process.barriers:
            process.drain(call.device)
        elif call.host or self._wait_blocks:
            self._host_waits(process, call)

    @staticmethod
    def _host_waits(process: _Process, call: inputs.CallOnOp) -> None:
        _join(process.host, process.clock_of(call.target))

    @staticmethod
    def _synchronize(process: _Process, call: inputs.Synchronize) -> None:
        if call.stream is None:
            process.drain(call.device)
        else:
            _join(process.host, process.lanes[call.device, call.stream])

    @staticmethod
    def _query(process: _Process, call: inputs.Call) -> None:
        if isinstance(call, inputs.CallOnOp):
            process.asked = process.clock_of(call.target)
        else:
            process.asked = dict(process.lanes[call.device, call.stream or 0])

    @staticmethod
    def _answer(process: _Process, returned: derived.HostReturned) -> None:
        if returned.value is True:
            _join(process.host, process.asked)
        process.asked = {}

    def _access(self, process: _Process, call: inputs.Access) -> None:
        op = call.inside if call.op is None else call.op
        if op in process.ops:
            place = process.ops[op]
        elif call.stream is None:
            place = _Place(_HOST, _HOST, process.host)
        else:
            place = process.next_on_stream(call)
        spans = [(span, False) for span in call.reads] + [(span, True) for span in call.writes]
        for span, writes in spans:
            use = _Use(place, span, writes, call.name, call.source)
            self._check(process.uses[span.block], use, process.host, call)
        if call.blocks:
            _join(process.host, place.clock)

    def _check(self, uses: list[_Use], new: _Use, host: Clock, call: Event) -> None:
        kept = []
        for old in uses:
            # What a launched function touches is known only once it has run, and so after
            # collectives that were issued later.
            is_before = old.place.is_before(new.place)
            is_ordered = is_before or new.place.is_before(old.place)
            if not is_ordered and (old.writes or new.writes) and overlap(old.span, new.span):
                first, second = sorted((old, new), key=lambda use: use.place.number)
                self._report(first, second, call)
            is_covered = is_before and old.span == new.span and (new.writes or not old.writes)
            is_over = is_before and old.place.is_before(_Place(_HOST, _HOST, host))
            if new.place.lane is _HOST or not (is_covered or is_over):
                kept.append(old)
        # Whatever the host does is over before the next op is issued.
        uses[:] = kept[-_MAX_USES:] + [new] * (new.place.lane is not _HOST)

    def _report(self, first: _Use, second: _Use, call: Event) -> None:
        key = (call.rank, first.source, second.source)
        if key not in self._reported and len(self.races) < _MAX_RACES:
            self._reported.add(key)
            memory = "pinned host memory" if first.span.block < 0 else "a tensor"
            text = f"{_doing(first)} {memory}, and {_doing(second)} it with no wait in between; "
            sources = (first.source, second.source)
            self.races.append(Race(call.rank or 0, call.t_ns, text + _cure(first, second), sources))


def _doing(use: _Use) -> str:
    where = f" at {use.source}" if use.source else ""
    return f"{use.name} on {use.place.title}{where} {'writes' if use.writes else 'reads'}"


def _cure(first: _Use, second: _Use) -> str:
    if first.was_freed:
        return "the first tensor was freed and its memory reused, so call record_stream on it"
    if first.place.title.startswith("group"):
        return "call wait() on the work first"
    if second.place.lane is _HOST:
        return "synchronize the stream, or an event recorded after the copy"
    return f"make the second wait for {first.place.title}, with wait_stream or wait_event"
