"""Notices that a folded job stands still, as it does when it waits for a rank with no process."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from npu_async.dropin.clock.shared import Kind, SharedClock, Waiter
from npu_async.dropin.clock.threads import Thread, threads_of
from npu_async.dropin.job.coordinator import Coordinator
from npu_async.dropin.launcher.lookout import is_a_poll
from npu_async.events.ranks import ranks_named
from npu_async.settings.fold import Fold
from npu_async.settings.limits import SECOND

_LOOK_SECONDS = 1.0
# A process that does more than this between two looks is working. One that polls does far less.
_PAGE_FAULTS = 500
_BYTES = 100_000
_SHARE_OF_TIME = 0.4  # in which a thread runs or waits for a core
_SHARE_ON_A_CORE = 0.1  # the same for a thread that polls, whose waits for a core mean nothing
_LONGEST_TIMEOUT = 60 * SECOND  # A longer one only guards against a hang.


class _Effort(NamedTuple):
    """Holds the kernel's counts for one thread. Times are in nanoseconds."""

    on_a_core: int = 0
    waiting_for_a_core: int = 0
    page_faults: int = 0
    bytes_moved: int = 0


class StandstillWatch:
    """Looks at the job's processes now and then, on the thread that hosts the job."""

    def __init__(
        self,
        fold: Fold,
        seconds: float,
        coordinator: Coordinator,
        clock: SharedClock,
        processes: Callable[[], Iterable[psutil.Process]],
    ) -> None:
        self._fold, self._seconds = fold, seconds
        self._coordinator, self._clock, self._processes = coordinator, clock, processes
        self._looked_at = time.monotonic()
        self._still_looks = 0  # They are counted, since the whole job may have been suspended.
        self._efforts: dict[Thread, _Effort] = {}
        self._sleeps_end: int | None = None  # of the first long sleeps since the job last worked

    def problem(self) -> str | None:
        """Return why the job has to be ended, once it has stood still for the limit."""
        now = time.monotonic()
        if now - self._looked_at < _LOOK_SECONDS:
            return None
        since, self._looked_at = self._looked_at, now
        waits = self._clock.waiters()
        if self._coordinator.has_moved_since(since) or self._has_worked(waits, now - since):
            self._still_looks, self._sleeps_end = 0, None
        elif self._is_sleeping(waits):
            self._still_looks = 0
        else:
            self._still_looks += 1
        if self._still_looks * _LOOK_SECONDS < self._seconds:
            return None
        return (
            f"the job has only waited for {self._seconds:g} s, probably for a played rank. Of "
            f"{self._fold.world_size:,} ranks all but {ranks_named(self._fold.real)} are played: "
            "they have no process, so they write no file, open no socket and answer no RPC. Name "
            "the awaited ranks in --real-ranks, or use fewer nodes and --real-ranks all"
        )

    def _has_worked(self, waits: list[Waiter], seconds: float) -> bool:
        """Return whether a thread has computed, or would have on a less busy machine."""
        pids = [process.pid for process in self._processes() if process.pid != os.getpid()]
        threads = [thread for pid in pids for thread in threads_of(pid)]
        earlier, self._efforts = self._efforts, {thread: _effort_of(thread) for thread in threads}
        polling = {wait.thread for wait in waits if wait.deadline and is_a_poll(wait)}
        for thread, effort in self._efforts.items():
            before = earlier.get(thread, _Effort())
            spent = _Effort(*(new - old for new, old in zip(effort, before, strict=True)))
            ready = spent.on_a_core + spent.waiting_for_a_core
            if (
                spent.page_faults > _PAGE_FAULTS
                or spent.bytes_moved > _BYTES
                or spent.on_a_core > _SHARE_ON_A_CORE * seconds * SECOND
                or (ready > _SHARE_OF_TIME * seconds * SECOND and thread.id not in polling)
                or thread.waits_for_a_disk
            ):
                return True
        return False

    def _is_sleeping(self, waits: list[Waiter]) -> bool:
        """Return whether the program is in a long sleep. A second one in a row is a poll."""
        ends = [
            wait.deadline
            for wait in waits
            if wait.deadline and wait.length > self._seconds * SECOND / 2
            if _may_hold_the_job_up(wait) and not _thread_of(wait).has_ended
            if self._sleeps_end is None or wait.deadline - wait.length < self._sleeps_end
        ]
        if ends and self._sleeps_end is None:
            self._sleeps_end = min(ends)
        return bool(ends)


def _may_hold_the_job_up(wait: Waiter) -> bool:
    """Return whether the job may go on once a wait has ended.

    A thread beside the main one may be a monitor that pauses in a recovery, but a long sleep there
    is more likely that of a logger.
    """
    is_a_sleep, is_short = wait.kind == Kind.SLEEP, wait.length <= _LONGEST_TIMEOUT
    if wait.thread == wait.process:
        return is_a_sleep or is_short
    return is_a_sleep and is_short


def _thread_of(wait: Waiter) -> Thread:
    return Thread(wait.process, wait.thread)


def _effort_of(thread: Thread) -> _Effort:
    """Return a thread's counts. psutil has them only by process, and some kernels lack a file."""
    status = _fields_of(thread, "stat") or [0] * 13
    ticks = SECOND // os.sysconf("SC_CLK_TCK")
    times = _fields_of(thread, "schedstat") or [(int(status[11]) + int(status[12])) * ticks, 0]
    transfers = _fields_of(thread, "io") or [0] * 4
    faults, moved = int(status[7]) + int(status[9]), int(transfers[1]) + int(transfers[3])
    return _Effort(int(times[0]), int(times[1]), faults, moved)


def _fields_of(thread: Thread, name: str) -> Sequence[bytes | int]:
    """Return the words of one of a thread's files, after its name if that is there."""
    with contextlib.suppress(OSError):
        return Path(thread.folder, name).read_bytes().rpartition(b") ")[2].split()
    return []
