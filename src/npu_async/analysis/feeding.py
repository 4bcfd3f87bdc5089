"""Makes a log's calls again, with no user code and no tensor data."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from npu_async.device.host import Pending
from npu_async.device.ops import Op
from npu_async.errors import InputError, RankDeadError
from npu_async.events import graphs, inputs
from npu_async.events.base import Event
from npu_async.events.derived import FaultInjected
from npu_async.events.roles import Who, who_logged
from npu_async.runtime.process import Process

# What the core raises over an input that no run could have logged.
MALFORMED = (LookupError, TypeError, ValueError, AssertionError, AttributeError)
_MAKING_AN_OP = (
    inputs.LaunchCall,
    inputs.RecordEvent,
    inputs.Collective,
    inputs.ShareStorage,
    inputs.WatchEvent,
    graphs.CaptureRecord,
    graphs.CaptureCollective,
)


class Caller:
    """Makes logged calls, and keeps the ops and pending calls that later ones refer to."""

    def __init__(self, events: list[Event]) -> None:
        self._ops: dict[tuple[Process, int], Op] = {}
        self._abandoned = {event.call for event in events if isinstance(event, inputs.Abandon)}
        self._pending: dict[int, Pending | None] = {}
        self._inside: defaultdict[tuple[Who, int], list[inputs.Call]] = defaultdict(list)
        for event in events:
            if isinstance(event, inputs.Call) and event.inside is not None:
                self._inside[who_logged(event), event.inside].append(event)

    def call(self, process: Process, call: inputs.Call) -> None:
        """Make a call again, with a stand-in for what the log cannot hold."""
        payload: Any = None
        if isinstance(call, inputs.CallOnOp):
            payload = self._ops[process, call.target]
        elif isinstance(call, inputs.Abandon):
            payload = self._pending[call.call]
        elif isinstance(call, inputs.LaunchCall):
            payload = self._stand_in(process, call)
        # What a call raised is in the log, and is compared there.
        with contextlib.suppress(RuntimeError, ValueError, RankDeadError):
            result = process.call(unlinked(call), payload)
            if isinstance(call, _MAKING_AN_OP):
                self._ops[process, call.op] = result
            if call.seq in self._abandoned:
                is_pending = isinstance(result, Pending)
                self._pending[call.seq] = result if is_pending else process.host.last_held

    def _stand_in(self, process: Process, launch: inputs.LaunchCall) -> Any:
        """Return a function that does to the runtime what the user's was logged to have done."""

        def body() -> None:
            for call in self._inside.pop((who_logged(launch), launch.op), ()):
                self.call(process, call)

        return body


def outside_inputs(events: Iterable[Event]) -> Iterator[inputs.Input]:
    """Yield the inputs that were not made within a launch, which makes its own again."""
    for event in events:
        if isinstance(event, inputs.Input) and getattr(event, "inside", None) is None:
            yield event


def recorded_faults(events: Iterable[Event]) -> dict[int, FaultInjected]:
    """Return what each fault hit, by its number, since a replay has no tensors to choose from."""
    return {event.fault: event for event in events if isinstance(event, FaultInjected)}


def unlinked(event: Any) -> Any:
    """Return a copy of an event without what the runtime has to derive again."""
    return msgspec.structs.replace(event, cause=None, latency_ns=None, wall_latency_ns=None)


def unusable(place: str, error: BaseException, event: Event | None) -> InputError:
    """Return the error for an input that cannot be replayed."""
    what = f"{event.event} (seq {event.seq})" if event else "an input before this line"
    if isinstance(error, InputError):
        problem = str(error)
    else:
        problem = "it names a rank, stream, group or op that the events before it do not have"
    return InputError(f"{place}: cannot replay {what}: {problem}")
