"""Keeps the events of a run that has no log file, in bounded memory and disk space."""

import contextlib
import tempfile
import weakref
import zlib
from typing import IO, Any

import msgspec

from npu_async.errors import InputError
from npu_async.events.base import Event
from npu_async.events.log import EventLog
from npu_async.events.reader import ANY_EVENT

_EVENTS_IN_MEMORY = 20_000
_MAX_FILE_BYTES = 256 << 20
_ENCODER = msgspec.json.Encoder(enc_hook=str)
_DECODER = msgspec.json.Decoder(ANY_EVENT)


class ScratchSink:
    """Holds the latest events in memory, and older ones compressed in a file with no name.

    When that file is full the run goes on, but `log` raises: a part would give wrong answers.
    """

    def __init__(self) -> None:
        self._latest: list[Event] = []
        self._file: IO[bytes] | None = None
        self._batch_sizes: list[int] = []
        self._why_lost: str | None = None

    def info(self, event: Event, extra: dict[str, Any] | None) -> None:
        """Keep an event. structlog calls this for each."""
        if self._why_lost is not None:
            return
        self._latest.append(event)
        if len(self._latest) >= _EVENTS_IN_MEMORY:
            batch, self._latest = self._latest, []
            try:
                self._store(batch)
            except OSError as error:
                self._why_lost = f"its temporary file could not be written ({error.strerror})"

    def log(self) -> EventLog:
        """Return all the events so far, or raise `InputError` if some were lost."""
        if self._why_lost is not None:
            raise InputError(
                f"the cluster has not kept its events, since {self._why_lost}; "
                "give it a file with log=, or use subscribe"
            )
        events: list[Event] = []
        if self._file is not None:
            self._file.seek(0)
            for size in self._batch_sizes:
                events += _DECODER.decode_lines(zlib.decompress(self._file.read(size)))
        return EventLog(events + self._latest)

    def _store(self, batch: list[Event]) -> None:
        """Compress a batch into the file, or give up on the log if that is full."""
        if self._file is None:
            # It outlives the run, since the log may be read for as long as the cluster exists.
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, _discard, self._file)
        packed = zlib.compress(_ENCODER.encode_lines(batch), level=1)
        end = sum(self._batch_sizes)
        if end + len(packed) > _MAX_FILE_BYTES:
            self._why_lost = f"they took over {_MAX_FILE_BYTES >> 20} MiB even when compressed"
            self._file.truncate(0)
            return
        self._file.seek(end)
        self._file.write(packed)
        self._file.flush()
        self._batch_sizes.append(len(packed))


def _discard(file: IO[bytes]) -> None:
    """Close the file, and with that delete it."""
    with contextlib.suppress(OSError):  # closing tries a write again that has failed
        file.close()
