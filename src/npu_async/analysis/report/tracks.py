"""The second pass: turns events into spans and marks, each on a lane."""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from npu_async.events import derived, inputs
from npu_async.events.base import Event

_MAX_TEXT = 600
_MAX_PENDING = 200_000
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
        return clip(f"npu:{self.device} stream {self.stream}{attempt}")


class Item(msgspec.Struct, gc=False):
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
        fields, t_ns = _fields(event.to_dict()), event.t_ns
        return Item(Lane(event.rank), "mark", event.event, t_ns, t_ns, fields, event=event)


class _Call(NamedTuple):
    lane: Lane
    seq: int
    t_ns: int
    name: str
    source: str | None
    duration_ns: int | None  # None for a collective
    started: derived.WorkStarted | None = None


def clip(text: str, limit: int = _MAX_TEXT) -> str:
    return text if len(text) <= limit else text[:limit] + "…"


def _fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Flat and short, so that any one item is small."""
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


def _stream(event: Event) -> Lane:
    if event.stream is None:
        return Lane(event.rank)
    return Lane(event.rank, event.attempt or 0, event.device or 0, event.stream)


class Tracks:
    """An item comes out when it has ended. The spans of one stream never overlap."""

    def __init__(self, causes: Container[int], blamed: Mapping[int, int]) -> None:
        self._causes = causes  # a healthy event is marked too if an arrow leaves it
        self._blamed = blamed
        self._pending: dict[tuple[int | None, int | None, int], _Call] = {}
        self._free_at: dict[Lane, int] = {}
        self._last_call: dict[Lane, int] = {}
        self._attempts: dict[int | None, int] = {}
        self._died_at: dict[tuple[int | None, int | None], int] = {}
        self._states: dict[int | None, tuple[str, int]] = {}

    def feed(self, event: Event) -> Iterator[Item]:
        if not event._routine or event.seq in self._causes or type(event) in EXITS:
            yield self.mark(event)
        if isinstance(event, inputs.Launch | inputs.Collective):
            self._issue(event)
        elif isinstance(event, derived.WorkStarted):
            key = event.rank, event.attempt, event.op
            if call := self._pending.get(key):
                self._pending[key] = call._replace(lane=_stream(event), started=event)
        elif isinstance(event, derived.KernelEnded | derived.WorkEnded):
            yield self._ended(event)
        elif isinstance(event, inputs.Launches):
            fields = _fields({"seq": event.seq, "source": getattr(event, "source", None)})
            name = clip(f"{event.count} op{'' if event.count == 1 else 's'}")
            t_ns = event.t_ns
            yield Item(_stream(event), "kernel", name, t_ns, t_ns, fields, ops=event.count)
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
        item = Item.of(event)
        if event.seq in self._blamed:
            item.fields["waited_for"] = self._blamed[event.seq]
        return item

    def finish(self, end_ns: int) -> Iterator[Item]:
        """What was still going on when the log ended."""
        for (rank, attempt, op), call in self._pending.items():
            until = self._died_at.get((rank, attempt), end_ns)
            # A call that its argument checks refused has no end either, but later ones overtake it.
            is_next = call.duration_ns is not None and call.seq > self._last_call.get(call.lane, -1)
            if (call.started or is_next) and self._free_at.get(call.lane, -1) < until:
                yield self._span(call, call.lane, "unfinished", until, {"op": op})
        for rank in list(self._states):
            yield from self._change_state(rank, None, end_ns)

    def all_of(self, events: Iterable[Event], end_ns: int) -> Iterator[Item]:
        for event in events:
            yield from self.feed(event)
        yield from self.finish(end_ns)

    def _issue(self, call: inputs.Launch | inputs.Collective) -> None:
        if len(self._pending) < _MAX_PENDING:
            duration = call.duration_ns if isinstance(call, inputs.Launch) else None
            source = getattr(call, "source", None)
            self._pending[call.rank, call.attempt, call.op] = _Call(
                _stream(call), call.seq, call.t_ns, clip(call.name), source, duration
            )

    def _rename(self, was: tuple[int, int], start: Event) -> None:
        self._attempts.pop(was[0], None)
        for key in [key for key in self._pending if key[:2] == was]:
            self._pending[start.rank, start.attempt, key[2]] = self._pending.pop(key)

    def _ended(self, end: derived.KernelEnded | derived.WorkEnded) -> Item:
        lane = _stream(end)
        call = self._pending.pop((end.rank, end.attempt, end.op), None)
        if call is None:
            duration = 0 if isinstance(end, derived.KernelEnded) else None
            call = _Call(lane, -1, end.t_ns, clip(f"op {end.op}"), None, duration)
        fields = {"op": end.op, "group": end.group, "seq": end.seq}
        if end.state != "completed":
            fields["cause"] = end.cause
        return self._span(call, lane, clip(end.state), end.t_ns, fields)

    def _span(self, call: _Call, lane: Lane, state: str, end_ns: int, more: dict[str, Any]) -> Item:
        if call.duration_ns is None:
            start_ns = call.started.t_ns if call.started else end_ns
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
        kind = "work" if call.duration_ns is None else "kernel"
        return Item(lane, kind, call.name, start_ns, end_ns, _fields(fields), state)

    def _change_state(self, rank: int | None, state: str | None, t_ns: int) -> Iterator[Item]:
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
