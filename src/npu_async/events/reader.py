"""Reads a log file back into typed events."""

import contextlib
import functools
import gzip
import io
import json
import operator
import re
import warnings
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import msgspec

from npu_async.errors import InputError
from npu_async.events.base import FORMAT, Event, RunStart
from npu_async.events.migration import OLDEST_FORMAT, Migration
from npu_async.events.schema import EVENT_TYPES
from npu_async.settings.limits import MAX_LOG_LINE_BYTES

ANY_EVENT: Any = functools.reduce(operator.or_, EVENT_TYPES.values())
_DECODER = msgspec.json.Decoder(ANY_EVENT)
_GZIP = b"\x1f\x8b"
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


class _Header(msgspec.Struct):
    """What any format's first line has; read first so that a newer log is named as such."""

    event: str
    format: int


class LogReader:
    """Iterates over a log's events, in today's format. `line` is where the latest stood."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.line = 0
        self.cut_short = False

    def error(self, problem: str) -> InputError:
        """Return an error that names the file and the line that was read last."""
        return InputError(f"{self.path}:{self.line}: {problem}")

    def __iter__(self) -> Iterator[Event]:
        lines = self._lines()
        first = next(lines, None)
        if first is None:
            raise InputError(f"{self.path}: the log is empty")
        if self._format_of(first) == FORMAT:
            yield from self._events(first, lines)
        else:
            yield from map(Migration().upgrade, self._events(first, lines))

    def only(self, *names: str) -> Iterator[Event]:
        """Yield the valid events of these names, far sooner than a pass over all would."""
        for text in self._lines():
            if any(name in text for name in names):
                with contextlib.suppress(InputError):
                    if (event := self._decode(text)).event in names:
                        yield event

    def _events(self, first: str, lines: Iterator[str]) -> Iterator[Event]:
        """Decode the lines as they stand in the file."""
        yield self._decode(first)
        for text in lines:
            try:
                event = self._decode(text)
            except InputError:
                line = self.line
                if not _is_cut(text) or next(lines, None) is not None:
                    raise
                self._note_cut(line, "the last line is cut short")
                return
            if isinstance(event, RunStart):
                raise self.error("a second run.start; a log holds one run")
            yield event

    def _lines(self) -> Generator[str, None, None]:
        """Yield the lines that are not blank, whatever the file's compression and encoding."""
        try:
            with self.path.open("rb") as stored:
                raw: Any = gzip.GzipFile(fileobj=stored) if stored.peek(2)[:2] == _GZIP else stored
                encoding = json.detect_encoding(raw.peek(4))  # PowerShell's `>` writes UTF-16.
                # A cut can fall inside a character; bad bytes elsewhere fail as bad JSON.
                with io.TextIOWrapper(raw, encoding, errors="replace") as file:
                    while text := file.readline(MAX_LOG_LINE_BYTES + 1):
                        self.line += 1
                        text = text.rstrip("\0")  # what a crash leaves of blocks not yet written
                        if len(text) > MAX_LOG_LINE_BYTES:
                            limit = MAX_LOG_LINE_BYTES >> 20
                            raise self.error(f"the line is longer than the limit of {limit} MiB")
                        if text and not text.isspace():
                            yield text
        except EOFError:
            self._note_cut(self.line, "the compressed file is cut short")
        except (OSError, zlib.error) as error:
            raise InputError(f"{self.path}: {getattr(error, 'strerror', None) or error}") from None

    def _note_cut(self, line: int, problem: str) -> None:
        """Warn that the log ends too early, and remember that."""
        self.cut_short = True
        warnings.warn(f"{self.path}:{line}: {problem}; read up to there", stacklevel=3)

    def _format_of(self, text: str) -> int:
        """Return the format that the first line names, and refuse one that cannot be read."""
        header = _header_in(text)
        if header is None:
            raise self.error("not an npu_async log: it must begin with a whole run.start line")
        if not OLDEST_FORMAT <= header.format <= FORMAT:
            known = f"{OLDEST_FORMAT} to {FORMAT}"
            raise self.error(f"the log has format {header.format}; this version reads {known}")
        return header.format

    def _decode(self, text: str) -> Event:
        """Return the event on a line, or raise `InputError` if it is not a valid one."""
        try:
            event: Event = _DECODER.decode(text)
        except msgspec.DecodeError as error:
            raise self.error(str(error)) from None
        except RecursionError:
            raise self.error("the line is nested too deeply") from None
        if event.seq < 0 or event.t_ns < 0:
            raise self.error("every event needs `seq` and `t_ns`, of 0 or more")
        if _has_21_digits(text) and _has_21_digits(_STRING.sub("", text)):
            raise self.error("a number has more than the limit of 20 digits")
        return event


def is_log(path: Path) -> bool:
    """Return whether the file begins as a log does, in any version's format."""
    try:
        with contextlib.closing(LogReader(path)._lines()) as lines:
            return _header_in(next(lines, "")) is not None
    except InputError:
        return False


def _header_in(text: str) -> _Header | None:
    """Return the header if the line is a whole `run.start`."""
    try:
        header = msgspec.json.decode(text, type=_Header)
    except (msgspec.DecodeError, RecursionError):
        return None
    return header if header.event == "run.start" else None


def _has_21_digits(text: str) -> bool:
    """Return whether 21 digits stand in a row.

    A regular expression for this would take longer than decoding the line.
    """
    return b"0" * 21 in text.encode().translate(_DIGITS_TO_ZEROS)


def _is_cut(text: str) -> bool:
    """Return whether a line begins as an event does, but is not whole JSON."""
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return text.startswith("{")
    return False
