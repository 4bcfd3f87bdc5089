"""Presents a user's error: in a traceback without the emulator's frames, and as an event."""

import os
from types import TracebackType
from typing import TypeVar

from npu_async.errors import NotEmulatedError, gap_behind, repeatable_text
from npu_async.events.inputs import ProgramEnd
from npu_async.events.source import raising_line

E = TypeVar("E", bound=BaseException)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LOOPS = ("anyio", "asyncio")
_SIGNS_OF_A_BUG = (AssertionError, AttributeError, LookupError, NameError, ArithmeticError)


def with_users_frames(error: E) -> E:
    """Trim the tracebacks of an error and of those that led to it, and return the error."""
    chain: list[BaseException] = [error]
    for link in chain:  # The list grows as it is read.
        link.__traceback__ = _trimmed(link)
        for earlier in (link.__cause__, link.__context__):
            if earlier is not None and all(earlier is not seen for seen in chain):
                chain.append(earlier)
    return error


def _trimmed(error: BaseException) -> TracebackType | None:
    """Return an error's traceback without the frames of the emulator and the event loop.

    One that may show a bug of the emulator's stays whole.
    """
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    may_be_a_bug = isinstance(error, _SIGNS_OF_A_BUG) and not isinstance(error, NotEmulatedError)
    if all(map(_is_ours, entries)) or (may_be_a_bug and _is_ours(entries[-1])):
        return error.__traceback__
    trimmed = None
    for entry in reversed(entries):
        package = entry.tb_frame.f_globals.get("__name__", "").partition(".")[0]
        if not _is_ours(entry) and (trimmed is None or package not in _LOOPS):
            trimmed = TracebackType(trimmed, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trimmed


def _is_ours(entry: TracebackType) -> bool:
    return entry.tb_frame.f_code.co_filename.startswith(_PACKAGE)


def program_end(error: BaseException | None) -> ProgramEnd:
    """Return the event for a program that has returned, or that this exception has ended."""
    if error is None:
        return ProgramEnd()
    return ProgramEnd(repeatable_text(error), gap_behind(error), source=raising_line(error))
