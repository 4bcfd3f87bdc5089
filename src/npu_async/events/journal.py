"""The writer: numbers events, links them to their causes and passes them through structlog."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import structlog
from structlog.typing import EventDict, Processor

from npu_async.events.base import Event
from npu_async.events.derived import RankRecovered
from npu_async.events.sinks import Sink
from npu_async.settings.limits import MAX_PROCESSES

E = TypeVar("E", bound=Event)


class _Logger(structlog.BoundLoggerBase):
    def recorder(self) -> Callable[[Event, None], object]:
        """With no processor to run, an event goes straight to the wrapped logger."""
        return self._process if self._processors else self._logger.info

    def _process(self, event: Event, _: None) -> None:
        self._proxy_to_logger("info", record=event)


def _to_sink(_logger: Any, _method: str, entry: EventDict) -> tuple[Any, ...]:
    return (entry["record"], entry["extra"]), {}


class _UserProcessors:
    """Runs users' processors on the flat dict that they expect.

    Keys that they add are written. Nothing that they change or drop is lost from the log,
    which has to stay whole to be replayed.
    """

    def __init__(self, processors: Sequence[Processor]) -> None:
        self._processors = processors

    def __call__(self, logger: Any, method: str, entry: EventDict) -> EventDict:
        event: Event = entry["record"]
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
    """One job's log."""

    def __init__(
        self,
        now: Callable[[], int],
        sink: Sink,
        processors: Sequence[Processor],
        on_error: Callable[[Exception], None],
    ) -> None:
        chain: list[Processor] = [_UserProcessors(processors), _to_sink] if processors else []
        self._record = _Logger(sink, chain, {}).recorder()
        self._sink = sink
        self._now = now
        self._on_error = on_error
        self._wall_origin = time.monotonic_ns()
        self._next_seq = 0
        self._stride = 1
        self.listener: Callable[[Event], None] | None = None
        # By rank, oldest first: the event that explains why it may keep its peers waiting.
        self.outages: dict[int, Event] = {}

    def be_one_of_many(self, process_id: int) -> None:
        """Number events so that they differ from every other process's, for a later merge."""
        self._next_seq, self._stride = process_id, MAX_PROCESSES

    def set_wall_origin(self, monotonic_ns: int) -> None:
        self._wall_origin = monotonic_ns

    def witness(self, foreign: Event) -> None:
        """Number what follows above another process's event, as code compares `seq`."""
        if foreign.seq >= self._next_seq:
            self._next_seq += ((foreign.seq - self._next_seq) // self._stride + 1) * self._stride

    def emit(self, event: E, cause: Event | None = None) -> E:
        event.seq = self._next_seq
        self._next_seq += self._stride
        event.t_ns = self._now()
        event.wall_ns = time.monotonic_ns() - self._wall_origin
        if cause is not None:
            event.cause = cause.seq
            event.latency_ns = event.t_ns - cause.t_ns
            event.wall_latency_ns = event.wall_ns - cause.wall_ns
        try:
            self._record(event, None)
        except Exception as error:
            # A broken processor or a full disk must end the run, not pass for a device error.
            self._record = _Logger(self._sink, [], {}).recorder()
            self._on_error(error)
            if not isinstance(error, OSError):
                self._record(event, None)
        if self.listener is not None:
            self.listener(event)
        return event


class RankLog:
    """One process's view of the journal, which also follows a fault's way through that rank."""

    __slots__ = ("_on_outage", "attempt", "chain", "device", "journal", "rank", "recovering")

    def __init__(
        self,
        journal: Journal,
        rank: int,
        attempt: int,
        device: int,
        on_outage: Callable[[int], None],
    ) -> None:
        self.journal = journal
        self.rank = rank
        self.attempt = attempt
        self.device = device  # the one that it has used last
        self._on_outage = on_outage
        self.chain: Event | None = None  # the newest event of a fault or recovery in progress
        self.recovering = False

    def emit(self, event: E, cause: Event | None = None) -> E:
        event.rank = self.rank
        event.attempt = self.attempt
        if event.device is None:
            if cause is not None and cause.rank == self.rank and cause.attempt == self.attempt:
                event.device = cause.device
            if event.device is None:
                event.device = self.device
        return self.journal.emit(event, cause)

    def begin_outage(self, event: E, cause: Event | None = None) -> E:
        """Log something that may keep peers waiting, so that their waits are blamed on it."""
        self.chain = self.journal.outages[self.rank] = self.emit(event, cause)
        self._on_outage(self.rank)
        return event

    def recovery_step(self, event: E, cause: Event | None = None) -> E:
        # A rank with no symptom of its own is taken to be recovering from the job's oldest.
        cause = cause or self.chain or next(iter(self.journal.outages.values()), None)
        self.chain = self.emit(event, cause)
        return event

    def back_in_service(self) -> None:
        self.journal.outages.pop(self.rank, None)
        self.recovering = True

    def collective_completed(self, op: int, since: Event) -> None:
        """The chain ends at the first good collective that `since` shows to be no older than it."""
        if self.chain is None or since.seq < self.chain.seq:
            return
        if self.recovering:
            self.emit(RankRecovered(op), self.chain)
        self.journal.outages.pop(self.rank, None)
        self.chain = None
        self.recovering = False
