"""Where logged events go: the loggers that structlog wraps."""

import contextlib
from pathlib import Path
from typing import Any, Protocol

import msgspec

from npu_async.events.base import Event
from npu_async.events.files import writing_log

_NEWLINE = ord("\n")
_BUFFER_BYTES = 1 << 16
_FLUSH_EVERY_NS = 100_000_000


class Sink(Protocol):
    def info(self, event: Event, extra: dict[str, Any] | None) -> None:
        """Take one event. `extra` is what users' processors have added."""


class MemorySink:
    """Keeps every event in a list."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    def info(self, event: Event, extra: dict[str, Any] | None) -> None:
        self.events.append(event)


class Both:
    """Passes each event to several sinks."""

    def __init__(self, *sinks: Sink) -> None:
        self._sinks = sinks

    def info(self, event: Event, extra: dict[str, Any] | None) -> None:
        for sink in self._sinks:
            sink.info(event, extra)


class FileSink:
    """Writes whole lines only, so a killed run leaves a log that reads."""

    def __init__(self, path: Path) -> None:
        self._cleanup = contextlib.ExitStack()
        self._file = self._cleanup.enter_context(writing_log(path))
        self.path = path.absolute()
        self._buffer = bytearray()
        self._encoder = msgspec.json.Encoder(enc_hook=str)
        self._flush_at = 0

    def info(self, event: Event, extra: dict[str, Any] | None) -> None:
        """Add an event's line to the buffer, and write that out unless it may wait."""
        buffer = self._buffer
        self._encoder.encode_into(event.to_dict() | extra if extra else event, buffer, -1)
        buffer.append(_NEWLINE)
        if not event._routine or len(buffer) > _BUFFER_BYTES or event.wall_ns > self._flush_at:
            self._flush_at = event.wall_ns + _FLUSH_EVERY_NS
            self.flush()

    def flush(self) -> None:
        if self._buffer:
            lines, self._buffer = self._buffer, bytearray()
            try:
                self._file.write(lines)
                self._file.flush()
            except OSError as error:
                error.filename = str(self.path)
                raise

    def close(self) -> None:
        try:
            self.flush()
        finally:
            with contextlib.suppress(OSError):  # it tries a write again that has been reported
                self._cleanup.close()
