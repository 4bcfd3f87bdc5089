"""With --check-races: finds the line that changes a pinned buffer during its upload.

A write through NumPy, ctypes or a file is no op, so the buffer is compared after each line.
"""

import sys
import threading
from types import FrameType
from typing import Any

from npu_async import patches
from npu_async.dropin.native.load import native
from npu_async.events.source import line_of

_MAX_BYTES = 4 << 20  # that are compared after each line
_NOT_FOLLOWED = {"torch", "torch_npu", "npu_async", "numpy", *sys.stdlib_module_names}


def search_for_writer() -> None:
    """Follow this thread until its uploads are over, unless a debugger or coverage follows it."""
    if sys.gettrace() is None:
        _Search(sys._getframe())


def _is_followed(frame: FrameType) -> bool:
    """Return whether the frame is the program's, or a library's that may write to a buffer."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_FOLLOWED


def _is_only_thread() -> bool:
    """Return whether no other thread of the program could have made the write."""
    names = (thread.name for thread in threading.enumerate())
    return sum(not name.startswith(("npu_async", "Dummy-")) for name in names) == 1


class _Search:
    """Traces the calling thread, and blames a changed buffer on the line that ran last."""

    def __init__(self, innermost: FrameType) -> None:
        self._line = line_of(innermost)
        self._is_over = False
        frame: FrameType | None = innermost
        while frame is not None:
            if _is_followed(frame):
                frame.f_trace = self._step
            frame = frame.f_back
        patches.call("sys:settrace", self._enter)

    def _enter(self, frame: FrameType, event: str, argument: object) -> Any:
        """Trace a new frame if it is one that is followed."""
        return self._step(frame, event, argument) if _is_followed(frame) else None

    def _step(self, frame: FrameType, event: str, _: object) -> Any:
        """Compare the buffers after a line, and stop tracing once no upload is pending."""
        if self._is_over:
            return None
        writer = self._line if _is_only_thread() else None
        if not native.blame_changed_uploads(writer, _MAX_BYTES):
            self._is_over = True
            sys.settrace(None)
            return None
        self._line = line_of(frame.f_back if event == "return" else frame)
        return self._step
