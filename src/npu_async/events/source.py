"""Finds the line of the user's program that a call comes from."""

import functools
import itertools
import os
import sys
import sysconfig
import threading
from collections.abc import Iterable
from traceback import walk_tb
from types import FrameType
from typing import NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_LAUNCHER = os.path.join(_PACKAGE, "dropin", "launcher", "program.py")
_COMMANDS = sysconfig.get_path("scripts") + os.sep  # Each only calls its package's main function.
_EVENT_LOOP = tuple(
    os.path.join(_STANDARD, "asyncio", name) for name in ("events.py", "runners.py")
)
_PLUMBING = tuple(f"{os.sep}{name}{os.sep}" for name in ("torch", "anyio", "_pytest", "pluggy"))
# multiprocessing starts a process with `python -c`, whose one line is not the user's.
_IS_SPAWNED = any(word.startswith("from multiprocessing.") for word in sys.orig_argv)
_OUTLINED_FRAMES = 4
# Whose a file is. Plain numbers are quicker than an enum, and every launch compares them.
_STARTER, _MACHINERY, _LIBRARY, _USER = range(4)


class Place(NamedTuple):
    path: str
    line: int
    function: str


class _Origin(NamedTuple):
    owner: int
    name: str = ""  # for the log


@functools.cache
def _origin(path: str) -> _Origin:
    """Return whose a file is, and its name for the log. The demo's job counts as the user's."""
    if path in _EVENT_LOOP or path == _LAUNCHER:
        return _Origin(_STARTER)
    if path.startswith(_PACKAGE):
        is_the_demo = path.endswith("demo_job.py")
        return _Origin(_USER, os.path.basename(path)) if is_the_demo else _Origin(_MACHINERY)
    if path.startswith(_COMMANDS) or (path == "<string>" and _IS_SPAWNED):
        return _Origin(_MACHINERY)
    if "site-packages" in path or "dist-packages" in path:
        owner = _MACHINERY if any(name in path for name in _PLUMBING) else _LIBRARY
        return _Origin(owner, path.rpartition("-packages/")[2])
    if path.startswith((_STANDARD, "<frozen")):
        return _Origin(_MACHINERY)
    return _Origin(_USER, path.removeprefix(os.getcwd() + os.sep))


def is_the_users(path: str) -> bool:
    """Return whether a source file is the program's own, and no library's."""
    return _origin(path).owner == _USER


def is_the_emulators(path: str) -> bool:
    return path.startswith(_PACKAGE)


def starts_the_program(path: str) -> bool:
    """Return whether a file is the event loop's or the launcher's. No frame beyond made a call."""
    return _origin(path).owner == _STARTER


def name_unless_machinery(path: str) -> str | None:
    """Return the log's name for a file of the program or of a library, but not of torch."""
    owner, name = _origin(path)
    return name if owner in (_USER, _LIBRARY) else None


def _best_line(places: Iterable[tuple[FrameType, int]]) -> str | None:
    """Return the innermost line that is the user's, or else the innermost in a library."""
    fallback = None
    for frame, line in places:
        owner, name = _origin(frame.f_code.co_filename)
        if owner == _USER:
            return f"{name}:{line}"
        if owner == _LIBRARY and fallback is None:
            fallback = f"{name}:{line}"
    return fallback


def _outwards(
    frame: FrameType | None, end: FrameType | None = None
) -> Iterable[tuple[FrameType, int]]:
    """Yield each frame and its line number, from this one out to `end` or the launcher."""
    while frame is not None and frame is not end and frame.f_code.co_filename != _LAUNCHER:
        yield frame, frame.f_lineno
        frame = frame.f_back


def calling_line() -> str | None:
    """Return the line of the program that is making the current call.

    autograd's threads have no frames of the program, so for them it is the line that waits in
    `backward`.
    """
    frame: FrameType | None = sys._getframe(1)
    # This is a quick form of `_best_line`, since every launch and collective comes here.
    while frame is not None:
        origin = _origin(frame.f_code.co_filename)
        if origin.owner == _USER:
            return sys.intern(f"{origin.name}:{frame.f_lineno}")
        if origin.owner == _STARTER:
            break
        frame = frame.f_back
    return _best_line(_outwards(sys._getframe(1), frame)) or line_of(waiting_in_backward())


def second_line() -> str | None:
    """Return the program's line outside the one that makes the current call, if there is one.

    Collectives are often made by a helper, and then the fault is in the line that calls that.
    """
    origins = (
        (_origin(frame.f_code.co_filename), line) for frame, line in _outwards(sys._getframe())
    )
    lines = (f"{origin.name}:{line}" for origin, line in origins if origin.owner == _USER)
    return next(itertools.islice(lines, 1, None), None)


def innermost_line() -> str | None:
    """Return the line that is making the current call, be it the program's or a library's."""
    for frame, line in _outwards(sys._getframe(1)):
        owner, name = _origin(frame.f_code.co_filename)
        if owner in (_USER, _LIBRARY):
            return f"{name}:{line}"
    return None


def other_threads_frames() -> dict[int, FrameType]:
    """Return the innermost frame of every other thread.

    This thread's own would make a cycle, which keeps all of them and their tensors alive.
    """
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames


def waiting_in_backward() -> FrameType | None:
    """Return the frame of a thread that waits for autograd, if one does."""
    frames = other_threads_frames().values()
    return next((frame for frame in frames if frame.f_code.co_name == "_engine_run_backward"), None)


def outline(places: list[Place]) -> tuple[str, ...]:
    """Describe a stack by its innermost frames outside the emulator, and the program's own."""
    places = list(itertools.takewhile(lambda place: place.path != _LAUNCHER, places))
    outside = [place for place in places if not place.path.startswith(_PACKAGE)]
    own = [place for place in places if _origin(place.path).owner == _USER]
    shown = outside[:_OUTLINED_FRAMES]
    if own and own[0] not in shown:
        shown.append(own[0])
    return tuple(f"{_short_name(place.path)}:{place.line} in {place.function}" for place in shown)


def _short_name(path: str) -> str:
    return _origin(path).name or path.removeprefix(_STANDARD)


def raising_line(error: BaseException) -> str | None:
    """Return the line of the program at which an exception was raised."""
    if isinstance(error, SyntaxError) and error.filename and _origin(error.filename).owner == _USER:
        return f"{_short_name(error.filename)}:{error.lineno}"  # no frame has run that line
    return _best_line(reversed(list(walk_tb(error.__traceback__))))


def line_of(frame: FrameType | None) -> str | None:
    """Return the line of the program that a thread is at, given its innermost frame."""
    return _best_line(_outwards(frame))
