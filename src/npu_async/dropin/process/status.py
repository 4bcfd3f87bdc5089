"""Describes a process's waits for the coordinator, which skips the job's clock by them."""

import os
import threading

from npu_async.dropin.job import wire
from npu_async.dropin.process.activity import ActivityWatch
from npu_async.dropin.process.core_thread import CoreThread
from npu_async.dropin.process.rest import Rest
from npu_async.errors import loggable
from npu_async.events.inputs import Threads
from npu_async.events.source import line_of, other_threads_frames

_RAY_WORKER = "RAY_RAYLET_PID"
_BRIEF_SECONDS = 0.1  # a wait that is not worth describing


class StatusWatch:
    """Describes the process. Only the core's thread may call it."""

    def __init__(self, core: CoreThread, activity: ActivityWatch, rest: Rest) -> None:
        self._core, self._activity, self._rest = core, activity, rest
        self._process = core.process
        self._told = wire.ProcessStatus(0, wire.Activity.WORKING, None, None, [], False)
        self._told_threads: dict[str, str] = {}

    def is_urgent(self, heard: int) -> bool:
        """Return whether a stop somewhere, or the clock's next step, depends on a change."""
        told = self._told
        has_long_wait = (told.blocked_for or 0) > _BRIEF_SECONDS
        if not (has_long_wait or self._process.log.outages or self._rest.wanted is not None):
            return False
        status = self._current_status(heard)
        if has_long_wait and (status.blocked_for or 0) < (told.blocked_for or 0):
            return True
        if has_long_wait and status.deadline != told.deadline:
            return True
        now = status.heard, status.activity, status.awaits_rest
        return now != (told.heard, told.activity, told.awaits_rest)

    def status(self, heard: int) -> wire.ProcessStatus:
        """Return the status to send, and remember it. `heard` counts the coordinator's letters."""
        self._told = status = self._current_status(heard)
        process = self._process
        if (status.blocked_for or 0) > _BRIEF_SECONDS:
            status.waits = [f"rank {process.log.rank}: {wait}" for wait in process.waits()[:1]]
        return status

    def log_threads(self) -> None:
        """Log the line that each thread is at, if there are several and that has changed."""
        frames = other_threads_frames()
        sources = {}
        for thread in threading.enumerate():
            if line := line_of(frames.get(thread.ident or 0)):
                sources[loggable(thread.name)] = line
        is_new = sources != self._told_threads and self._process.ended is None
        if is_new and sources.keys() - {threading.main_thread().name}:
            self._told_threads = sources
            self._process.call(Threads(sources))

    def _current_status(self, heard: int) -> wire.ProcessStatus:
        activity, wanted = self._activity.activity(), self._rest.wanted
        blocked = self._activity.blocked_for() if wanted is None else None
        deadline = self._core.loop.next_deadline()
        return wire.ProcessStatus(heard, activity, blocked, deadline, [], self._may_end(), wanted)

    def _may_end(self) -> bool:
        """Return whether the process may vanish without that being a failure.

        Ray ends the workers that it is done with by a signal, and runs no exit hook.
        """
        return _RAY_WORKER in os.environ and not self._process.groups and not self._process.waits()
