"""What a stream runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Literal, Protocol

from npu_async.device.driver_error import DriverError
from npu_async.engine.actor import Signal
from npu_async.events.base import Event
from npu_async.events.derived import KernelEnded
from npu_async.events.inputs import LaunchCall
from npu_async.events.rank_log import RankLog

# failed: the device faulted under it. aborted: a stop or the process's end took it.
# dropped: it never reached the device. withdrawn: on hardware it would not have been issued.
State = Literal["pending", "completed", "failed", "aborted", "dropped", "withdrawn"]


class Halted(BaseException):
    """Unwinds a launched function that a fault has stopped part-way."""


class Worker(Protocol):
    """The task that runs an op, as the op sees it."""

    stream_id: int

    def send(self, message: object) -> None: ...
    def complete_after(self, duration: int) -> None: ...
    def complete_when(self, signal: Signal) -> None: ...
    def finish(self, state: State = "completed") -> None: ...


class Op(Signal):
    """Something that is queued on a stream.

    By itself it is a marker, which completes when its stream reaches it and `after` is done.
    """

    __slots__ = (
        "after",
        "doomed",
        "ended_ns",
        "error",
        "event_timeout",
        "exec_timeout",
        "has_run",
        "held_by",
        "launched",
        "log",
        "number",
        "on_completion",
        "op_timeout",
        "request",
        "state",
        "unqueued",
        "worker",
    )
    name = "event"

    def __init__(self, log: RankLog, request: Event, after: Op | None = None) -> None:
        super().__init__()
        self.log = log
        self.request = request
        self.after = after
        self.worker: Worker | None = None
        self.number = 0  # among the rank's launches or its collectives, for fault triggers
        self.event_timeout: int | None = None  # how long it may wait for `after`
        self.exec_timeout: int | None = None  # and how long for its peers
        self.op_timeout: int | None = None  # and how long it may compute, or hang
        self.unqueued = False
        self.launched = False
        self.has_run = False  # has had its effect, although its time may not be up
        self.held_by: str | None = None
        self.doomed = False  # is, or follows, a launch that raised
        self.state: State = "pending"
        self.error: DriverError | None = None
        self.ended_ns = 0
        self.on_completion: tuple[Callable[[], None], ...] = ()  # before the next op begins

    @property
    def is_replayed(self) -> bool:
        """Whether a graph's replay has issued it, so that no call of the host stands behind it."""
        return getattr(self.request, "replay_of", None) is not None

    def launch_problem(self) -> str | None:
        """Return why the library refuses to launch this op, or None if it does not."""
        return None

    def overrun(self) -> str | None:
        """Describe a tensor of this op that is known to overrun its storage, or return None."""
        return None

    def blocks(self) -> set[int | None] | None:
        """Return the blocks that this op touches, or None if those could be any."""
        return set()

    def begin(self, worker: Worker) -> None:
        """Start to run, now that the stream has reached this op."""
        worker.finish()

    def complete(self, worker: Worker) -> None:
        """Finish, now that the time that `begin` asked for is up."""
        worker.finish()

    def hear(self, update: object, worker: Worker) -> None:
        """Act, in its worker's turn, on what another task has told it since it began."""

    def note_overdue(self) -> None:
        """Log why a stream has waited for this op in vain, unless other events say so."""

    def interrupt(self) -> None:
        """Undo what `begin` has set going, since this op will not complete."""

    def end(self, state: State, now: int, error: DriverError | None = None) -> None:
        """Record how this op has ended, and wake all that waits for it."""
        self.state = state
        self.has_run = True
        self.error = error
        self.ended_ns = now
        self.after = None
        self.on_end(error.event if error else self.request)
        if self.on_completion:
            observers, self.on_completion = self.on_completion, ()
            if state == "completed":
                for observe in observers:
                    observe()
        self.set()

    def on_end(self, cause: Event) -> None:
        """Log the end of this op. A marker logs nothing."""

    def describe(self) -> str:
        """Name this op and what holds it up, for the report on a stuck run."""
        if self.held_by is not None:
            return f"{self.title()}, held by the fault {self.held_by}"
        if self.after is not None and not self.after.done:
            return f"{self.title()}, behind {self.after.title()}"
        return self.title()

    def title(self) -> str:
        """Name this op in a few words."""
        return "an event"


class ForeignEvent(Op):
    """An event on no stream of this process, which ends when word comes from another."""

    __slots__ = ()

    def title(self) -> str:
        return "an event of another process"


class Kernel(Op):
    """A launched function."""

    __slots__ = ("_body", "_call", "_unrun_before", "guarded", "name", "slowed_ns")

    def __init__(
        self,
        log: RankLog,
        request: LaunchCall,
        body: Callable[[], None],
        unrun_before: Callable[[Op], Iterator[Op]],
    ) -> None:
        super().__init__(log, request)
        self._unrun_before = unrun_before
        self.name = request.name
        self.guarded = False  # checks for unsafe tensors as it runs, op by op
        self.slowed_ns: int | None = None  # how long it takes on a slow rank
        self._call = request
        self._body: Callable[[], None] | None = body

    @property
    def duration_ns(self) -> int:
        """How long it takes on a healthy rank."""
        return self._call.duration_ns

    def begin(self, worker: Worker) -> None:
        # The function takes no emulated time, so it runs at one end of the kernel's span: the
        # last, unless running first exposes a missing wait for an op on another stream.
        racing = any(map(self._may_share_data, self._unrun_before(self)))
        if not racing or self._run():
            worker.complete_after(self.slowed_ns or self._call.duration_ns)

    def complete(self, worker: Worker) -> None:
        if self._run():
            worker.finish("withdrawn" if self.doomed else "completed")

    def title(self) -> str:
        return f"the launch of {self.name} on stream {self.request.stream}"

    def blocks(self) -> set[int | None] | None:
        return None if self._call.opaque else {tensor.block for tensor in self._call.tensors}

    def _may_share_data(self, other: Op) -> bool:
        """Return whether this kernel and another op may touch the same block."""
        mine, theirs = self.blocks(), other.blocks()
        if mine is None or theirs is None:
            return set() not in (mine, theirs)
        return not mine.isdisjoint(theirs)

    def _run(self) -> bool:
        """Run the function unless it has run, and return False if a fault has stopped it."""
        body, self._body = self._body, None
        self.has_run = True
        try:
            if body is not None and not self.doomed:
                body()
        except Halted:
            return False
        return True

    def on_end(self, cause: Event) -> None:
        self._body = None  # lets go of its tensors
        ended = KernelEnded(self._call.op, self.state, self.slowed_ns, stream=self.request.stream)
        self.log.emit(ended, cause)
