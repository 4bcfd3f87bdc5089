"""The file that a node's processes share: the skipped time, and their threads' timed waits."""

import ctypes
import enum
import mmap
import os
import struct
import time
from pathlib import Path
from typing import NamedTuple

from npu_async.dropin.clock.library import CLOCK

_MAX_WAITERS, _MAX_SKIPS = 8192, 1 << 20
_CLOCK_OF_FILES = 5  # CLOCK_REALTIME_COARSE, which lags the wall clock by some milliseconds
_POLL_SECONDS = 0.001
_LONGEST_ADVANCE = 10  # seconds, since a node that has lost its timekeeper must still time out


class Kind(enum.IntEnum):
    """Says what a waiter waits in. `shared.h` has the same numbers."""

    TIMEOUT = 1
    SLEEP = 2
    ALARM = 3
    REAL_TIME = 4  # a thread of the emulator's own


class Waiter(NamedTuple):
    """Holds a copy of one entry. `shared.h` says what each field means."""

    thread: int
    process: int
    kind: int
    deadline: int
    length: int
    skipped: int
    timeouts: int
    work: int
    left: int


_WAITER = struct.Struct(f"{len(Waiter._fields)}q")


class _Layout(ctypes.Structure):
    """Lays the file out as `shared.h` does."""

    _fields_ = (
        ("skipped", ctypes.c_int64),
        ("waiters_used", ctypes.c_int64),
        ("skips_used", ctypes.c_int64),
        ("waiters", ctypes.c_char * _WAITER.size * _MAX_WAITERS),
        ("skips", ctypes.c_int64 * 2 * _MAX_SKIPS),
    )


class SharedClock:
    """Maps the file. Any process may read it, and only the node's timekeeper advances it."""

    def __init__(self, path: str | Path) -> None:
        with open(path, "r+b") as file:
            self._memory = mmap.mmap(file.fileno(), ctypes.sizeof(_Layout))
        self._layout = _Layout.from_buffer(self._memory)

    @classmethod
    def create(cls, path: Path) -> "SharedClock":
        with path.open("xb") as file:
            file.truncate(ctypes.sizeof(_Layout))
        return cls(path)

    @classmethod
    def of_this_node(cls) -> "SharedClock | None":
        """Return the node's clock, or None in a process that has joined without a node's files."""
        path = os.environ.get(CLOCK, "")
        return cls(path) if os.path.exists(path) else None

    @property
    def skipped(self) -> int:
        return int(self._layout.skipped)

    def now(self) -> int:
        """Return the job's monotonic time. The calling thread must keep real time."""
        return time.monotonic_ns() + self.skipped

    def advance(self, skipped: int) -> None:
        """Set the total of skipped time, and note when, for the times of files."""
        layout = self._layout
        index = min(layout.skips_used, _MAX_SKIPS - 1)
        layout.skips[index][:] = time.clock_gettime_ns(_CLOCK_OF_FILES), skipped
        layout.skips_used = index + 1
        layout.skipped = skipped

    def await_advance(self, skipped: int) -> None:
        """Wait until the timekeeper has set that total. The calling thread must keep real time."""
        give_up_at = time.monotonic() + _LONGEST_ADVANCE
        while self.skipped < skipped and time.monotonic() < give_up_at:
            time.sleep(_POLL_SECONDS)

    def waiters(self) -> list[Waiter]:
        """Return a copy of each entry that is in use."""
        start = _Layout.waiters.offset
        entries = self._memory[start : start + self._layout.waiters_used * _WAITER.size]
        return [Waiter._make(fields) for fields in _WAITER.iter_unpack(entries) if fields[0]]
