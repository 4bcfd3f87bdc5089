"""Finds the threads of a node's processes, and whether the kernel has them running."""

import contextlib
import os
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

_RUNNING = (b"R", b"D")  # the second is a wait for a disk
_TRACED = b"t"
_ENDED = (b"Z", b"X", b"")


class Thread(NamedTuple):
    """Names a thread by the kernel's ids."""

    process: int
    id: int

    @property
    def folder(self) -> str:
        return f"/proc/{self.process}/task/{self.id}"

    @property
    def is_running(self) -> bool:
        """Return whether it runs or waits for a core, so that a busy machine changes nothing."""
        state = self._state()
        if state == _TRACED:  # It waits for its tracer, unless a signal has stopped it.
            return self._is_tracer_running() or self._state() in _RUNNING
        return state in _RUNNING

    @property
    def waits_for_a_disk(self) -> bool:
        return self._state() == b"D"

    @property
    def has_ended(self) -> bool:
        return self._state() in _ENDED

    def _is_tracer_running(self) -> bool:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            status = Path(self.folder, "status").read_bytes()
            tracer = int(status.partition(b"\nTracerPid:")[2].split()[0])
            return Thread(tracer, tracer)._state() in _RUNNING
        return False

    def _state(self) -> bytes:
        """Return the letter of its state, or nothing if it is gone. psutil has no such call."""
        try:
            file = os.open(f"{self.folder}/stat", os.O_RDONLY)
            try:
                return os.read(file, 128).rpartition(b") ")[2][:1]
            finally:
                os.close(file)
        except (FileNotFoundError, ProcessLookupError):
            return b""


def threads_of(process: int) -> list[Thread]:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return [Thread(process, int(name)) for name in os.listdir(f"/proc/{process}/task")]
    return []


def is_asleep(process: int) -> bool:
    """Return whether all of its threads slept at one moment, but for the calling one.

    Threads that take turns at the GIL can each be seen asleep, so none may have run meanwhile.
    """
    spent, own = cpu_time(process), threading.get_native_id()
    if any(thread.is_running for thread in threads_of(process) if thread.id != own):
        return False
    return process == os.getpid() or cpu_time(process) == spent


def cpu_time(process: int) -> int:
    """Return a process's CPU time in nanoseconds.

    This is the clock that `clock_getcpuclockid` names, since psutil's counts only in ticks.
    """
    with contextlib.suppress(OSError):  # it has ended
        return time.clock_gettime_ns(~process << 3 | 2)
    return 0


class Processes:
    """Follows the descendants of some processes. It asks for each process's parent only once."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        self._found: set[int] = set()
        self._roots: set[int] = set()

    def below(self, roots: Iterable[int]) -> list[int]:
        """Return those processes and their descendants."""
        alive, roots = set(psutil.pids()), set(roots)
        if alive != self._parents.keys() or roots != self._roots:
            self._parents = {pid: self._parent_of(pid) for pid in alive}
            self._roots, self._found = roots, (self._found | roots) & alive
            while children := self._unfound_children():
                self._found |= children
        return list(self._found)

    def _unfound_children(self) -> set[int]:
        return {pid for pid, parent in self._parents.items() if parent in self._found} - self._found

    def _parent_of(self, pid: int) -> int:
        if pid in self._parents:
            return self._parents[pid]
        try:
            return psutil.Process(pid).ppid()
        except psutil.Error:
            return 0
