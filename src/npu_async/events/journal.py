"""The writer: numbers events, links them to their causes and passes them through structlog."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import structlog
from structlog.typing import EventDict, Processor

from npu_async.events.base import Event
from npu_async.events.sinks import Sink
from npu_async.settings.limits import MAX_PROCESS_IDS

E = TypeVar("E", bound=Event)


class _Logger(structlog.BoundLoggerBase):
    """A structlog logger with one method, so that an event costs no more than it has to."""

    def record(self, event: Any) -> None:
        self._proxy_to_logger("info", event)


def _to_sink(_logger: Any, _method: str, entry: EventDict) -> tuple[Any, ...]:
    """End structlog's chain, by giving the arguments of the sink's `info`."""
    return (entry["event"], entry.get("extra")), {}


class _UserProcessors:
    """Runs users' processors on the flat dict that they expect.

    Keys that they add are written. Nothing that they change or drop is lost from the log,
    which has to stay whole to be replayed.
    """

    def __init__(self, processors: Sequence[Processor]) -> None:
        self._processors = processors

    def __call__(self, logger: Any, method: str, entry: EventDict) -> EventDict:
        event: Event = entry["event"]
        flat: Any = event.to_dict()
        try:
            for processor in self._processors:
                result = processor(logger, method, flat)
                if not isinstance(result, dict):  # a renderer ends the chain
                    break
                flat = result
        except structlog.DropEvent:
            pass
        own = ("event", *event.__struct_fields__)
        entry["extra"] = {key: value for key, value in flat.items() if key not in own}
        return entry


class Journal:
    """Writes one job's log, or one process's part of it. Only its loop's thread may call it."""

    def __init__(
        self,
        now: Callable[[], int],
        sink: Sink,
        processors: Sequence[Processor],
        on_error: Callable[[Exception], None],
        listener: Callable[[Event], None] | None = None,
    ) -> None:
        chain: list[Processor] = [_UserProcessors(processors)] if processors else []
        self._record = _Logger(sink, [*chain, _to_sink], {}).record
        self._sink = sink
        self._now = now
        self._on_error = on_error
        self._wall_origin = time.monotonic_ns()
        self._next_seq = 0
        self._stride = 1
        self._listener = listener

    def set_listener(self, listener: Callable[[Event], None] | None) -> None:
        """Change who is given each event, as when a program subscribes in the midst of a run."""
        self._listener = listener

    def number_as_process(self, process_id: int) -> None:
        """Number events so that they differ from every other process's, for a later merge."""
        self._next_seq = process_id
        self._stride = MAX_PROCESS_IDS

    def set_wall_origin(self, monotonic_ns: int) -> None:
        """Measure `wall_ns` from this moment, so that a job's processes agree on it."""
        self._wall_origin = monotonic_ns

    def number_after(self, foreign: Event) -> None:
        """Number what follows above another process's event, as code compares `seq`."""
        if foreign.seq >= self._next_seq:
            self._next_seq += ((foreign.seq - self._next_seq) // self._stride + 1) * self._stride

    def emit(self, event: E, cause: Event | None = None) -> E:
        """Give an event its number, its times and its cause, write it, and return it."""
        event.seq = self._next_seq
        self._next_seq += self._stride
        event.t_ns = self._now()
        event.wall_ns = time.monotonic_ns() - self._wall_origin
        if cause is not None:
            event.cause = cause.seq
            event.latency_ns = event.t_ns - cause.t_ns
            event.wall_latency_ns = event.wall_ns - cause.wall_ns
        try:
            self._record(event)
        except Exception as error:
            # A broken processor or a full disk must end the run, not pass for a device error.
            self._record = _Logger(self._sink, [_to_sink], {}).record
            self._on_error(error)
            if not isinstance(error, OSError):
                self._record(event)
        if self._listener is not None:
            self._listener(event)
        return event
