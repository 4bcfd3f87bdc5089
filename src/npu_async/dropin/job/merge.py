"""Merges the processes' events into one log, in order of time."""

import bisect
import copy
import heapq
from array import array
from collections import defaultdict
from collections.abc import Callable

from npu_async.events.base import Event
from npu_async.events.derived import DeviceFailed, FaultInjected, RankRecovered, RunEnd, WorkEnded
from npu_async.events.inputs import Abandon, BackwardBegan, ProcessStart, StepEnded, StopDevice
from npu_async.events.sinks import FileSink
from npu_async.settings.limits import MAX_PROCESS_IDS

_MAX_NOTABLE = 100_000


class _Renumbering:
    """Maps one process's own numbers for its events, which ascend, to those in the log."""

    def __init__(self) -> None:
        self.own = array("q")
        self.merged = array("q")

    def find(self, own: int) -> int | None:
        index = bisect.bisect_left(self.own, own)
        is_known = index < len(self.own) and self.own[index] == own
        return self.merged[index] if is_known else None


class Merger:
    """Holds events back until their order is known, and then numbers and writes them.

    The coordinator's thread uses it, and the launcher reads its counts and its events.
    """

    def __init__(self, file: FileSink | None, on_event: Callable[[Event], None]) -> None:
        self._on_event = on_event
        self.notable: list[Event] = []  # all but the routine ones, for the summary
        self.completed_works = 0
        # For each rank that has started, its optimizer steps and the backward passes since.
        self.places: dict[int | None, tuple[int, int]] = {}
        self._file = file
        self._held: list[tuple[int, int, Event]] = []  # a heap, by time and then by number
        self._written = 0
        self._errors: dict[int, DeviceFailed] = {}  # by world, the oldest since a rank recovered
        self._numbers: defaultdict[int, _Renumbering] = defaultdict(_Renumbering)  # by process id

    def info(self, event: Event, extra: object = None) -> None:
        """Take an event, under the name by which structlog calls a sink."""
        heapq.heappush(self._held, (event.t_ns, event.seq, event))

    def write_until(self, t_ns: float) -> None:
        """Write the events that are older than that time."""
        while self._held and self._held[0][0] < t_ns:
            _, _, event = heapq.heappop(self._held)
            self._write(copy.copy(event))
        if self._file is not None:
            self._file.flush()

    def _write(self, event: Event) -> None:
        """Give an event the log's next number, translate those that it holds, and write it."""
        numbers = self._numbers[event.seq % MAX_PROCESS_IDS]
        numbers.own.append(event.seq)
        numbers.merged.append(self._written)
        event.seq = self._written
        self._written += 1
        if event.cause is not None:
            event.cause = self._renumbered(event.cause)
        if not event._routine:
            self._link_stop(event)
        if isinstance(event, Abandon):
            event.call = self._renumbered(event.call) or 0
        if isinstance(event, WorkEnded) and event.state == "completed":
            self.completed_works += 1
        elif type(event) is StepEnded and event.has_had_a_pass:
            self.places[event.rank] = max(self.places.get(event.rank, (0, 0)), (event.number, 0))
        elif type(event) is BackwardBegan:
            self.places[event.rank] = event.step - 1, event.number
        elif type(event) is ProcessStart:
            self.places[event.rank] = 0, 0
        has_room = len(self.notable) < _MAX_NOTABLE or isinstance(event, RunEnd | FaultInjected)
        if not event._routine and has_room:
            self.notable.append(event)
        if self._file is not None:
            self._file.info(event, None)
        self._on_event(event)

    def _link_stop(self, event: Event) -> None:
        """Give a stop that has no cause the oldest device error that is still open.

        The program's own word of a fault may reach a rank before ours does.
        """
        error = self._errors.get(event.world)
        if isinstance(event, DeviceFailed):
            self._errors.setdefault(event.world, event)
        elif isinstance(event, RankRecovered):
            self._errors.pop(event.world, None)
        elif isinstance(event, StopDevice) and event.cause is None and error is not None:
            event.cause, event.latency_ns = error.seq, event.t_ns - error.t_ns
            event.wall_latency_ns = event.wall_ns - error.wall_ns

    def _renumbered(self, seq: int) -> int | None:
        """Return the log's number for an event that a process has numbered, if it is written."""
        return self._numbers[seq % MAX_PROCESS_IDS].find(seq)
