"""Ends a killed rank's task although it catches every exception, as a signal ends a process."""

import asyncio
import sys
from collections.abc import Iterable
from traceback import walk_stack
from types import FrameType
from typing import Any

from npu_async import patches


class Unwinding:
    """Makes each line of a task's own frames raise while it lasts, also within an `except`."""

    def __init__(self, task_frame: FrameType) -> None:
        self._task_frame = task_frame
        self._tracer = sys.gettrace()
        self._is_over = False

    def begin(self, frames: Iterable[FrameType]) -> None:
        """Make the next line raise in each of these frames that runs the user's code."""
        # Python turns tracing off each time that a tracer raises.
        patches.call("sys:settrace", lambda *_: None)
        for frame in frames:
            if not frame.f_globals.get("__name__", "").startswith(("npu_async.", "asyncio.")):
                frame.f_trace = self._raise_at_line

    def begin_here(self) -> None:
        """Begin with the frames between the caller and the task, if the task is what is running."""
        frames = [frame for frame, _ in walk_stack(sys._getframe(1))]
        if not self._is_over and self._task_frame in frames:
            self.begin(frames[: frames.index(self._task_frame)])

    def end(self) -> None:
        """Stop raising, and put the earlier tracer back."""
        self._is_over = True
        sys.settrace(self._tracer)

    def _raise_at_line(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "line" and not self._is_over:
            raise _Killed(self)
        return self._raise_at_line


class _Killed(asyncio.CancelledError):
    def __init__(self, unwinding: Unwinding) -> None:
        super().__init__()
        self._unwinding = unwinding

    def __del__(self) -> None:
        """Begin again, since a handler has swallowed this exception."""
        self._unwinding.begin_here()


def frames_of(coroutine: Any) -> Iterable[FrameType]:
    """Yield the frames of a suspended coroutine and of those that it awaits."""
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame
        coroutine = coroutine.cr_await
