"""Streams, and the tasks that run what is queued on them."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Struct

from npu_async.device.driver_error import DriverError, Range
from npu_async.device.ops import Kernel, Op, State
from npu_async.engine.actor import Actor, Signal
from npu_async.engine.engine import Timer
from npu_async.engine.queues import EMPTY, appended
from npu_async.errors import EVENT_TIMEOUT, OP_TIMEOUT, PEER_TIMEOUT, DriverCode, Reason
from npu_async.events.base import Event

if TYPE_CHECKING:
    from npu_async.device.graph import Graph, TaskUpdate

_PEER_TIMEOUT_TEXT = "EI0002: The wait for a peer timed out; the limit is HCCL_EXEC_TIMEOUT."


class Fail(Struct):
    """Tells a device to enter the error state."""

    code: DriverCode
    cann_text: str
    cause: Event | None
    ranges: tuple[Range, ...] = ()
    reason: Reason | None = None


class Completed(Struct):
    """Tells a worker that its current op's time is up."""

    op: Op


class Told(Struct):
    """Carries an update for an op that has begun. It is dropped if the op has ended since."""

    op: Op
    update: object


class Halt(Struct):
    """Tells a worker to end all its ops in this state."""

    state: State
    error: DriverError


class _Ready(Struct):
    """Says that the op which this one waits for has ended."""

    op: Op


class _Overdue(Struct):
    """Says that an op has run for as long as `set_op_timeout_ms` allows."""

    op: Op


class _Expired(Struct):
    """Says that an op has waited too long for an event or for its peers."""

    op: Op
    code: DriverCode
    cann_text: str


class StreamWorker(Actor):
    """The driver's stream, which runs its ops one at a time, in order."""

    def __init__(
        self, device: Actor, rank: int, stream_id: int, may_begin: Callable[[Op], bool]
    ) -> None:
        super().__init__(device.engine, f"rank {rank} stream {stream_id}")
        self._device = device
        self._may_begin = may_begin
        self.stream_id = stream_id
        self.current: Op | None = None
        self._waiting: deque[Op] = EMPTY
        self._timer: Timer | None = None
        self._limit: Timer | None = None  # of `set_op_timeout_ms`

    def handle(self, message: object) -> None:
        """Queue an op or move the current one on, and then take the next if there is room."""
        match message:
            case Op() if self.current is None:
                self._take(message)
            case Op():
                self._waiting = appended(self._waiting, message)
            case Told(op, update) if op is self.current:
                op.hear(update, self)
            case Completed(op) if op is self.current:
                op.complete(self)
            case _Ready(op) if op is self.current:
                self._cancel_timer()
                self._begin(op)
            case _Expired(op, code, text) if op is self.current:
                if op.after is not None and not op.after.done:
                    op.after.note_overdue()
                self._device.send(Fail(code, text, op.log.chain or op.request))
            case _Overdue(op) if op is self.current and (op.held_by or isinstance(op, Kernel)):
                self._device.send(Fail(OP_TIMEOUT, "", op.log.chain or op.request))
            case Halt(state, error):
                self._halt(state, error)
        while self.current is None and self._waiting:
            self._take(self._waiting.popleft())

    def complete_after(self, duration: int) -> None:
        """Complete the current op once that much time has passed."""
        assert self.current is not None
        self._timer = self.send_after(duration, Completed(self.current))

    def complete_when(self, signal: Signal) -> None:
        assert self.current is not None
        signal.subscribe(self, Completed(self.current))

    def finish(self, state: State = "completed") -> None:
        """End the current op now, in that state."""
        op, self.current = self.current, None
        assert op is not None
        self._cancel_timer()
        op.end(state, self.engine.now())

    def _take(self, op: Op) -> None:
        """Make an op the current one, and begin it once what it waits for has ended."""
        self.current = op
        if op.after is None or op.after.done:
            self._begin(op)
        else:
            op.after.subscribe(self, _Ready(op))
            self._timer = self.send_after(op.event_timeout, _Expired(op, EVENT_TIMEOUT, ""))

    def _begin(self, op: Op) -> None:
        """Start an op and its time limits, unless it is withdrawn or a fault holds it."""
        if op.op_timeout is not None:
            self._limit = self.send_after(op.op_timeout, _Overdue(op))
        if op.doomed:
            self.finish("withdrawn")
        elif self._may_begin(op):
            if op.exec_timeout is not None:
                expired = _Expired(op, PEER_TIMEOUT, _PEER_TIMEOUT_TEXT)
                self._timer = self.send_after(op.exec_timeout, expired)
            op.begin(self)

    def _halt(self, state: State, error: DriverError) -> None:
        """End the current op and all that are waiting, with this error."""
        self._cancel_timer()
        if self.current is not None:
            self.current.interrupt()
            op, self.current = self.current, None
            op.end(state, self.engine.now(), error)
        while self._waiting:
            self._waiting.popleft().end(state, self.engine.now(), error)

    def _cancel_timer(self) -> None:
        self.engine.cancel(self._timer)
        self._timer = None
        if self._limit is not None:
            self.engine.cancel(self._limit)
            self._limit = None


class Stream:
    """The host's handle to a stream. A rebuild gives it a new worker and keeps its id."""

    __slots__ = ("capture", "id", "last", "sync_launch", "update", "worker")

    def __init__(self, stream_id: int, worker: StreamWorker, sync_launch: bool) -> None:
        self.id = stream_id
        self.worker = worker
        self.sync_launch = sync_launch
        self.last: Op | None = None
        self.capture: Graph | None = None
        self.update: TaskUpdate | None = None

    @property
    def takes_tasks(self) -> bool:
        """Whether what is issued on it goes to a graph, and does not run."""
        return self.capture is not None or self.update is not None

    def unfinished(self) -> Op | None:
        """Return the last op that was issued, or None if everything has ended."""
        return None if self.last is None or self.last.done else self.last
