"""Finds the line of the program at which each error was raised.

`host.raised` gives only the kind of call, and its cause is the fault's chain and not that call.
"""

from typing import NamedTuple

from npu_async.events import derived, inputs
from npu_async.events.base import Event
from npu_async.events.schema import EVENT_TYPES

_MAX_ERRORS = 200_000


class Line(NamedTuple):
    """The source line of an error."""

    source: str
    is_exact: bool  # or else the call was logged with no line, and this is the op before it

    def as_field(self) -> dict[str, str]:
        """Return the line as a field of a mark, whose name says whether it is exact."""
        return {"source" if self.is_exact else "after_source": self.source}


class _Process:
    """The lines that are remembered of one process."""

    def __init__(self) -> None:
        self.last_op: str | None = None  # its line
        self.calls: dict[type[Event] | None, Line | None] = {}  # the latest of each kind
        self.ops: dict[int, str] = {}  # the lines of those that have not ended
        self.raised: derived.HostRaised | None = None  # the latest error


class ErrorLines:
    """Follows a log, and keeps the line of each error by its `seq`."""

    def __init__(self) -> None:
        self.by_seq: dict[int, Line] = {}
        self._processes: dict[tuple[int | None, int | None], _Process] = {}

    def see(self, event: Event) -> None:
        """Take the log's next event."""
        key = event.rank, event.attempt
        if (process := self._processes.get(key)) is None:
            process = self._processes[key] = _Process()
        # By `type` where it can be, as `isinstance` is slow on a Struct.
        if type(event) is derived.KernelEnded or type(event) is derived.WorkEnded:
            self._op_ended(process, event)
        elif type(event) is derived.HostRaised:
            process.raised = event
            kind = EVENT_TYPES.get(f"call.{event.call}")
            self._keep(event, process.calls.get(kind))
        elif type(event) is inputs.KernelError:
            if event.inside in process.ops:
                self._keep(event, Line(process.ops[event.inside], is_exact=True))
        elif type(event) is inputs.ProgramEnd:
            # An error that no one caught has its line in the traceback.
            if process.raised and event.source and event.error == process.raised.error:
                self._keep(process.raised, Line(event.source, is_exact=True))
        elif isinstance(event, inputs.Call):
            self._called(process, event)

    def _called(self, process: _Process, call: inputs.Call) -> None:
        """Remember a call's line, or else that of the op before it."""
        if call.source is None:
            last_op = process.last_op
            process.calls[type(call)] = Line(last_op, is_exact=False) if last_op else None
            return
        process.calls[type(call)] = Line(call.source, is_exact=True)
        if type(call) is inputs.LaunchCall or type(call) is inputs.Collective:
            process.last_op = process.ops[call.op] = call.source

    def _op_ended(self, process: _Process, end: derived.KernelEnded | derived.WorkEnded) -> None:
        """Give an error the line of the op that was withdrawn right after it.

        That op's call is the one that raised, although later calls may be waiting behind it.
        """
        source, raised = process.ops.pop(end.op, None), process.raised
        if source is None or raised is None or end.seq != raised.seq + 1:
            return
        if end.state == "withdrawn" and raised.call in ("launch", "collective"):
            self._keep(raised, Line(source, is_exact=True))

    def _keep(self, error: Event, line: Line | None) -> None:
        """Keep an error's line, if it is known and there is room."""
        if line and len(self.by_seq) < _MAX_ERRORS:
            self.by_seq[error.seq] = line
