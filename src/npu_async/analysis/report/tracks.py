"""The second pass: turns events into spans and marks, each on a lane."""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from npu_async.analysis.explain.shortages import outside_parts, shortage_details
from npu_async.analysis.report.error_lines import Line
from npu_async.events import derived, inputs
from npu_async.events.base import Event, MemoryHolders
from npu_async.events.memory import MemoryPeaks, MemoryRanOut
from npu_async.events.sizes import size_in_words

_MAX_TEXT = 600
_MAX_PENDING = 200_000
_UNKNOWN_STREAM = -1  # a communicator's, until one of its collectives has started
_PLACED = frozenset(("event", "t_ns", "rank", "wall_ns"))  # the item's place says these already
EXITS = inputs.ProgramEnd, inputs.ProcessExit
_EXITED = "process exited"
_STATES: dict[type[Event], str | None] = {
    derived.DeviceFailed: "device in error",
    derived.DeviceStopped: "device stopped",
    derived.RankDied: "process dead",
    inputs.ProcessExit: _EXITED,
    derived.DeviceRestarted: None,
    inputs.Respawn: None,
    inputs.ProcessStart: None,
}


class Lane(NamedTuple):
    """A stream of one process or, with no stream, the events of a rank or of the job."""

    rank: int | None
    attempt: int = 0
    device: int = 0
    stream: int | None = None

    def title(self) -> str:
        if self.stream is None:
            return "events"
        attempt = f", attempt {self.attempt}" if self.attempt else ""
        stream = "collectives" if self.stream == _UNKNOWN_STREAM else f"stream {self.stream}"
        return clip(f"npu:{self.device} {stream}{attempt}")


class Item(msgspec.Struct, gc=False):
    """One thing that is drawn on a lane: a span of time, or a mark."""

    lane: Lane
    kind: str  # "kernel", "work", "state", or "mark" for a single event
    name: str
    start_ns: int
    end_ns: int
    fields: dict[str, Any]
    state: str = "completed"
    ops: int = 1
    event: Event | None = None  # a mark's

    @staticmethod
    def of(event: Event) -> "Item":
        """Return the mark for an event."""
        fields, t_ns = _flattened(_readable_fields(event)), event.t_ns
        return Item(Lane(event.rank), "mark", event.event, t_ns, t_ns, fields, event=event)


class _Call(NamedTuple):
    """An op that has been issued and has not ended."""

    lane: Lane
    seq: int
    t_ns: int
    name: str
    source: str | None
    duration_ns: int | None  # None for a collective
    group: str | None = None
    peers: tuple[int, ...] = ()
    started: derived.WorkStarted | None = None


def clip(text: str, limit: int = _MAX_TEXT) -> str:
    """Cut a text short if it is over the limit."""
    return text if len(text) <= limit else text[:limit] + "…"


def _readable_fields(event: Event) -> dict[str, Any]:
    """Return an event's fields, with words in place of its nested figures on memory."""
    fields = event.to_dict()
    match event:
        case derived.HostRaised(memory=MemoryHolders() as outside):
            parts = outside_parts(outside).items()
            fields["memory"] = ", ".join(f"{size_in_words(size)} for {who}" for who, size in parts)
        case MemoryRanOut():
            limit, *held = shortage_details(event)
            fields |= {"requested": size_in_words(event.requested), "memory": limit}
            fields["held"] = "\n".join(line.strip() for line in held)
        case MemoryPeaks():
            fields["peaks"] = ", ".join(
                f"{size_in_words(peak.memory.allocated)} on npu:{peak.memory.device}"
                for peak in event.peaks
            )
    return fields


def _flattened(fields: dict[str, Any]) -> dict[str, Any]:
    """Flatten and shorten an event's fields, so that any one item is small."""
    flat: dict[str, int | str] = {}
    for key, value in fields.items():
        if value is None or key in _PLACED:
            continue
        if isinstance(value, int) and abs(value) < 2**53:
            flat[key] = value
        else:
            flat[key] = clip(
                value if isinstance(value, str) else msgspec.json.encode(value).decode()
            )
    return flat


def _stream_lane(event: Event) -> Lane:
    """Return the lane of an event's stream, or else its rank's lane for events."""
    if event.stream is None:
        return Lane(event.rank)
    return Lane(event.rank, event.attempt or 0, event.device or 0, event.stream)


def _communicator(call: _Call) -> object:
    """Return a key that is equal for the works that share a stream.

    Messages have one stream for each peer.
    """
    return call.lane.rank, call.lane.attempt, call.lane.device, call.group, call.peers


class Tracks:
    """Turns events into items, each when it has ended. A stream's spans never overlap."""

    def __init__(
        self, causes: Container[int], blamed: Mapping[int, int], error_lines: Mapping[int, Line]
    ) -> None:
        self._causes = causes  # a healthy event is marked too if an arrow leaves it
        self._blamed = blamed
        self._error_lines = error_lines
        self._comm_lanes: dict[object, Lane] = {}
        self._struck_at: dict[int | None, int] = {}  # by the `seq` of the call that a fault rode on
        self._refused: set[int | None] = set()  # the `seq` of each call that raised by itself
        self._pending: dict[tuple[int | None, int | None, int], _Call] = {}
        self._free_at: dict[Lane, int] = {}
        self._last_call: dict[Lane, int] = {}
        self._attempts: dict[int | None, int] = {}
        self._died_at: dict[tuple[int | None, int | None], int] = {}
        self._states: dict[int | None, tuple[str, int]] = {}

    def feed(self, event: Event) -> Iterator[Item]:
        """Take the log's next event, and yield its mark and any span that it ends."""
        if not event._routine or event.seq in self._causes or type(event) in EXITS:
            yield self.mark(event)
        if isinstance(event, inputs.LaunchCall | inputs.Collective):
            self._issue(event)
        elif isinstance(event, derived.WorkStarted):
            key = event.rank, event.attempt, event.op
            if call := self._pending.get(key):
                lane = self._comm_lanes[_communicator(call)] = _stream_lane(event)
                self._pending[key] = call._replace(lane=lane, started=event)
        elif isinstance(event, derived.KernelEnded | derived.WorkEnded):
            yield self._ended(event)
        elif isinstance(event, inputs.Launches):
            fields = _flattened({"seq": event.seq, "source": getattr(event, "source", None)})
            name = clip(f"{event.count} op{'' if event.count == 1 else 's'}")
            t_ns = event.t_ns
            yield Item(_stream_lane(event), "kernel", name, t_ns, t_ns, fields, ops=event.count)
        elif isinstance(event, derived.FaultInjected):
            self._struck_at[event.cause] = event.t_ns
        elif isinstance(event, derived.HostRaised):
            if len(self._refused) < _MAX_PENDING:
                self._refused.add(event.cause)
        elif type(event) in _STATES:
            if isinstance(event, inputs.ProcessStart) and event.was is not None:
                self._rename(event.was, event)
            if isinstance(event, derived.RankDied):
                self._died_at[event.rank, event.attempt] = event.t_ns
            # A death may be noticed only after the successor has started.
            if (event.attempt or 0) >= self._attempts.get(event.rank, 0):
                self._attempts[event.rank] = event.attempt or 0
                yield from self._change_state(event.rank, _STATES[type(event)], event.t_ns)

    def mark(self, event: Event) -> Item:
        """Return an event's mark, with the act that it waited for and its source line."""
        item = Item.of(event)
        if event.seq in self._blamed:
            item.fields["waited_for"] = self._blamed[event.seq]
        if line := self._error_lines.get(event.seq):
            item.fields |= _flattened(line.as_field())
        return item

    def finish(self, end_ns: int) -> Iterator[Item]:
        """Yield what was still going on when the log ended."""
        for (rank, attempt, op), call in self._pending.items():
            until = self._died_at.get((rank, attempt), end_ns)
            lane = self._lane_of(call)
            # A call that its argument checks refused has no end either, but later ones overtake it.
            is_next = call.seq > self._last_call.get(lane, -1) and call.seq not in self._refused
            if (call.started or is_next) and self._free_at.get(lane, -1) < until:
                yield self._span(call, lane, "unfinished", until, {"op": op})
        for rank in list(self._states):
            yield from self._change_state(rank, None, end_ns)

    def all_of(self, events: Iterable[Event], end_ns: int) -> Iterator[Item]:
        """Yield the items of a whole log."""
        for event in events:
            yield from self.feed(event)
        yield from self.finish(end_ns)

    def _issue(self, call: inputs.LaunchCall | inputs.Collective) -> None:
        """Remember a launch or a collective until it ends."""
        if len(self._pending) < _MAX_PENDING:
            common = _stream_lane(call), call.seq, call.t_ns, clip(call.name), call.source
            if isinstance(call, inputs.LaunchCall):
                pending = _Call(*common, call.duration_ns)
            else:
                pending = _Call(*common, None, call.group, call.peers)
            self._pending[call.rank, call.attempt, call.op] = pending

    def _lane_of(self, call: _Call) -> Lane:
        """Return the lane of an op that never ended.

        A collective is called on one stream and runs on another, which only its start names.
        """
        if call.duration_ns is not None or call.started:
            return call.lane
        unknown = call.lane._replace(stream=_UNKNOWN_STREAM)
        return self._comm_lanes.get(_communicator(call), unknown)

    def _rename(self, was: tuple[int, int], start: Event) -> None:
        """Move a process's pending ops to the rank that it has learnt to be."""
        self._attempts.pop(was[0], None)
        for key in [key for key in self._pending if key[:2] == was]:
            self._pending[start.rank, start.attempt, key[2]] = self._pending.pop(key)

    def _ended(self, end: derived.KernelEnded | derived.WorkEnded) -> Item:
        """Return the span of an op that has ended."""
        lane = _stream_lane(end)
        call = self._pending.pop((end.rank, end.attempt, end.op), None)
        if call is None:
            duration = 0 if isinstance(end, derived.KernelEnded) else None
            call = _Call(lane, -1, end.t_ns, clip(f"op {end.op}"), None, duration)
        elif call.duration_ns is None and end.stream is None and end.t_ns > call.t_ns:
            # It waited without reaching a stream, as the first one does while it connects.
            lane = call.lane._replace(stream=_UNKNOWN_STREAM)
        elif isinstance(end, derived.KernelEnded) and end.slowed_ns is not None:
            call = call._replace(duration_ns=end.slowed_ns)
        fields = {"op": end.op, "group": end.group, "seq": end.seq}
        if end.state != "completed":
            fields["cause"] = end.cause
        return self._span(call, lane, clip(end.state), end.t_ns, fields)

    def _span(self, call: _Call, lane: Lane, state: str, end_ns: int, more: dict[str, Any]) -> Item:
        """Return an op's span, which begins when it came to the head of its stream."""
        if call.started:
            start_ns = call.started.t_ns
        elif call.duration_ns is None:
            # A fault strikes a collective as its stream reaches it, and a hang keeps it there.
            start_ns = self._struck_at.get(call.seq, call.t_ns)
        elif state == "completed":
            start_ns = end_ns - call.duration_ns  # a kernel's start is not logged
        else:
            start_ns = call.t_ns  # it never ran to its end: show how long it headed the stream
        free_at = self._free_at.get(lane, 0)
        start_ns = min(max(start_ns, call.t_ns, free_at), end_ns)
        self._free_at[lane], self._last_call[lane] = max(free_at, end_ns), call.seq
        fields = {"state": state, "source": call.source, "called_ns": call.t_ns, **more}
        if call.started:
            fields |= {"group": call.started.group, "work_seq": call.started.work_seq}
        elif call.duration_ns is None and state != "completed":
            fields |= {"group": call.group, "started": "never"}
        kind = "work" if call.duration_ns is None else "kernel"
        return Item(lane, kind, call.name, start_ns, end_ns, _flattened(fields), state)

    def _change_state(self, rank: int | None, state: str | None, t_ns: int) -> Iterator[Item]:
        """Put a rank in a new state, such as stopped, and yield the span of the old one."""
        old, since = self._states.get(rank, (None, 0))
        if old == state:
            return
        if old is not None:
            del self._states[rank]
            t_ns = max(t_ns, since)
            if t_ns > since or old != _EXITED:  # an exit on an exception is also a death
                yield Item(Lane(rank), "state", old, since, t_ns, {})
        if state is not None:
            self._states[rank] = state, t_ns
