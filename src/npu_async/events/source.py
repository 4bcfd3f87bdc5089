"""Finds the line of the user's program that a call comes from."""

import functools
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
_EVENT_LOOP = tuple(
    os.path.join(_STANDARD, "asyncio", name) for name in ("events.py", "runners.py")
)
_PLUMBING = tuple(f"{os.sep}{name}{os.sep}" for name in ("torch", "anyio", "_pytest", "pluggy"))
_OUTLINED_FRAMES = 4


class Place(NamedTuple):
    path: str
    line: int
    function: str


@functools.cache
def _origin(path: str) -> tuple[int, str]:
    """How likely a file is to be the user's own, and its name for the log. -1 is the event loop."""
    if path in _EVENT_LOOP:
        return -1, ""
    is_installed = "site-packages" in path or "dist-packages" in path
    if path.startswith(_PACKAGE):
        return (2, os.path.basename(path)) if path.endswith("demo_job.py") else (0, "")
    if is_installed:
        return 0 if any(name in path for name in _PLUMBING) else 1, path.rpartition("-packages/")[2]
    if path.startswith((_STANDARD, "<frozen")):
        return 0, ""
    return 2, path.removeprefix(os.getcwd() + os.sep)


def _best(places: Iterable[tuple[FrameType, int]]) -> str | None:
    """The innermost that is the user's, or else the innermost in a library above torch."""
    fallback = None
    for frame, line in places:
        likelihood, name = _origin(frame.f_code.co_filename)
        if likelihood == 2:
            return f"{name}:{line}"
        if likelihood > 0 and fallback is None:
            fallback = f"{name}:{line}"
    return fallback


def _outwards(
    frame: FrameType | None, end: FrameType | None = None
) -> Iterable[tuple[FrameType, int]]:
    while frame is not None and frame is not end:
        yield frame, frame.f_lineno
        frame = frame.f_back


def calling_line() -> str | None:
    """autograd's threads have no frames of the program, which then waits in `backward`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:  # as _best does, but this is every launch's and collective's path
        likelihood, name = _origin(frame.f_code.co_filename)
        if likelihood == 2:
            return sys.intern(f"{name}:{frame.f_lineno}")
        if likelihood < 0:  # the frames beyond started the loop, and did not make this call
            break
        frame = frame.f_back
    return _best(_outwards(sys._getframe(1), frame)) or _best(_outwards(_waiting_in_backward()))


def other_threads_frames() -> dict[int, FrameType]:
    """This thread's own would make a cycle, which keeps all of them and their tensors alive."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames


def _waiting_in_backward() -> FrameType | None:
    frames = other_threads_frames().values()
    return next((each for each in frames if each.f_code.co_name == "_engine_run_backward"), None)


def outline(places: list[Place]) -> tuple[str, ...]:
    """Describe a stack by its innermost frames outside the emulator, and the program's own."""
    outside = [place for place in places if not place.path.startswith(_PACKAGE)]
    own = [place for place in places if _origin(place.path)[0] == 2]
    shown = outside[:_OUTLINED_FRAMES]
    if own and own[0] not in shown:
        shown.append(own[0])
    return tuple(f"{_short(place.path)}:{place.line} in {place.function}" for place in shown)


def _short(path: str) -> str:
    return _origin(path)[1] or path.removeprefix(_STANDARD)


def raising_line(error: BaseException) -> str | None:
    if isinstance(error, SyntaxError) and error.filename and _origin(error.filename)[0] == 2:
        return f"{_short(error.filename)}:{error.lineno}"  # no frame has run that line
    return _best(reversed(list(walk_tb(error.__traceback__))))


def line_of(frame: FrameType | None) -> str | None:
    """Where another thread is in the program."""
    return _best(_outwards(frame))
