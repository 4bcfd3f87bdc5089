"""Queries over a run's events."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, overload

from npu_async.errors import InputError
from npu_async.events.base import Event
from npu_async.events.reader import LogReader
from npu_async.events.schema import EVENT_TYPES, types_named


class EventLog(Sequence[Event]):
    """A run's events, in order."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._events = list(events)

    @overload
    def __getitem__(self, index: int) -> Event: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Event]: ...
    def __getitem__(self, index: int | slice) -> Event | Sequence[Event]:
        return self._events[index]

    def __len__(self) -> int:
        return len(self._events)

    def __repr__(self) -> str:
        return f"<EventLog of {len(self)} events>"

    def find(self, *names: str, **fields: object) -> list[Any]:
        """Return the events with any of these names (or all, given none) and these field values."""
        kinds = types_named(names or EVENT_TYPES)
        for field in fields:
            if not any(field in kind.__struct_fields__ for kind in kinds):
                raise InputError(f"no {' or '.join(names) or 'known'} event has a field {field!r}")
        absent = object()
        return [
            event
            for event in self._events
            if type(event) in kinds
            and all(getattr(event, key, absent) == value for key, value in fields.items())
        ]

    def chain(self, event: Event) -> list[Event]:
        """Return the events that `cause` links, from the first cause down to `event`."""
        links = [event]
        while (cause := links[-1].cause) in self._by_seq and cause < links[-1].seq:
            links.append(self._by_seq[cause])
        return links[::-1]

    @cached_property
    def _by_seq(self) -> dict[int, Event]:
        return {event.seq: event for event in self._events}


def read_log(path: str | os.PathLike[str]) -> EventLog:
    """Read a log file. A last line that is cut short is left out, with a warning."""
    return EventLog(LogReader(Path(path)))
