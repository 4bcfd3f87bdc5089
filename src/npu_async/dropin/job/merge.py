"""Merges the processes' events into one log, in order of time."""

import bisect
import copy
import heapq
from array import array
from collections import defaultdict
from collections.abc import Callable

from npu_async.events.base import Event
from npu_async.events.derived import DeviceFailed, FaultInjected, RankRecovered, RunEnd, WorkEnded
from npu_async.events.inputs import Abandon, StopDevice
from npu_async.events.sinks import FileSink
from npu_async.settings.limits import MAX_PROCESS_IDS

_MAX_NOTABLE = 100_000


class Merger:
    """Used on the coordinator's thread. The launcher reads it once that has ended."""

    def __init__(self, file: FileSink | None, on_event: Callable[[Event], None]) -> None:
        self._on_event = on_event
        self.notable: list[Event] = []  # all but the routine ones, for the summary
        self.completed_works = 0
        self._file = file
        self._held: list[tuple[int, int, Event]] = []
        self._written = 0
        self._error: DeviceFailed | None = None  # the oldest since a rank last recovered
        # By process id: its own numbers, ascending, and what they became.
        self._numbers: defaultdict[int, tuple[array[int], array[int]]]
        self._numbers = defaultdict(lambda: (array("q"), array("q")))

    def info(self, event: Event, extra: object = None) -> None:
        heapq.heappush(self._held, (event.t_ns, event.seq, event))

    def write_until(self, t_ns: float) -> None:
        while self._held and self._held[0][0] < t_ns:
            self._write(copy.copy(heapq.heappop(self._held)[2]))
        if self._file is not None:
            self._file.flush()

    def _write(self, event: Event) -> None:
        own, merged = self._numbers[event.seq % MAX_PROCESS_IDS]
        own.append(event.seq)
        merged.append(self._written)
        event.seq = self._written
        self._written += 1
        if event.cause is not None:
            event.cause = self._renumbered(event.cause)
        if not event._routine:
            self._link_stop(event)
        if isinstance(event, Abandon):
            event.call = self._renumbered(event.call) or 0
        self.completed_works += isinstance(event, WorkEnded) and event.state == "completed"
        has_room = len(self.notable) < _MAX_NOTABLE or isinstance(event, RunEnd | FaultInjected)
        if not event._routine and has_room:
            self.notable.append(event)
        if self._file is not None:
            self._file.info(event, None)
        self._on_event(event)

    def _link_stop(self, event: Event) -> None:
        """The program's own word of a fault may reach a rank before ours does."""
        error = self._error
        if isinstance(event, DeviceFailed | RankRecovered):
            self._error = (error or event) if isinstance(event, DeviceFailed) else None
        elif isinstance(event, StopDevice) and event.cause is None and error is not None:
            event.cause, event.latency_ns = error.seq, event.t_ns - error.t_ns
            event.wall_latency_ns = event.wall_ns - error.wall_ns

    def _renumbered(self, seq: int) -> int | None:
        own, merged = self._numbers[seq % MAX_PROCESS_IDS]
        index = bisect.bisect_left(own, seq)
        return merged[index] if index < len(own) and own[index] == seq else None
