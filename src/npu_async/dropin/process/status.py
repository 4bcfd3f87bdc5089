"""What a process tells the coordinator of its waits, by which the job's clock skips."""

import math
import os
import threading
import time

from npu_async.dropin.job import wire
from npu_async.dropin.process.bridge import Bridge
from npu_async.dropin.process.gloo_transport import GlooTransport
from npu_async.dropin.process.own_timers import extra_patience
from npu_async.dropin.process.rest import Rest
from npu_async.errors import loggable
from npu_async.events.inputs import Threads
from npu_async.events.source import line_of, other_threads_frames
from npu_async.settings.limits import SECOND

_RAY_WORKER = "RAY_RAYLET_PID"
_BRIEF_SECONDS = 0.1  # a wait that is not worth describing


class StatusWatch:
    """On the core's thread. Only a job with faults has a `rest`."""

    def __init__(
        self, bridge: Bridge, transport: GlooTransport, rest: Rest | None, skip_after: float | None
    ) -> None:
        self._bridge, self._transport, self._rest = bridge, transport, rest
        self._process = bridge.process
        self._skip_after = math.inf if skip_after is None else skip_after
        self._patient_until: float | None = None  # 0 once it has run out
        self._told_rest: tuple[bool, float | None] = (False, None)
        self._told_heard = 0
        self._told_threads: dict[str, str] = {}

    def is_urgent(self, heard: int) -> bool:
        """Whether a stop somewhere may be waiting to hear of a change."""
        rest = self._rest
        matters = rest is not None and (self._process.log.outages or rest.wanted is not None)
        return bool(matters) and (
            heard != self._told_heard or self._state_of_rest() != self._told_rest
        )

    def status(self, heard: int) -> wire.Status:
        process, deadline = self._process, self._bridge.loop.next_deadline()
        self._told_heard = heard
        self._told_rest = is_at_rest, wanted = self._state_of_rest()
        blocked = None if wanted is not None else self._blocked_for(deadline)
        waits = process.waits() if blocked and blocked > _BRIEF_SECONDS else []
        waits = [f"rank {process.log.rank}: {wait}" for wait in waits[:1]]
        return wire.Status(heard, blocked, deadline, waits, self._may_end(), is_at_rest, wanted)

    def log_threads(self) -> None:
        frames = other_threads_frames()
        lines = ((each, line_of(frames.get(each.ident or 0))) for each in threading.enumerate())
        sources = {loggable(thread.name): line for thread, line in lines if line}
        is_new = sources != self._told_threads and self._process.ended is None
        if is_new and sources.keys() - {threading.main_thread().name}:
            self._told_threads = sources
            self._process.call(Threads(sources))

    def _state_of_rest(self) -> tuple[bool, float | None]:
        if self._rest is None:
            return False, None
        return self._rest.is_at_rest and not self._transport.is_moving, self._rest.wanted

    def _blocked_for(self, deadline: int | None) -> float | None:
        blocked = None if self._transport.is_moving else self._bridge.blocked_for()
        if blocked is None or blocked < self._skip_after:
            self._patient_until = None
            return blocked
        now, is_first = time.monotonic(), self._patient_until is None
        if self._patient_until is None or 0 < self._patient_until < now:
            left = math.inf if deadline is None else (deadline - self._bridge.loop.now_ns) / SECOND
            more = extra_patience(self._skip_after, left, blocked, is_first)
            self._patient_until = now + more if more else 0
        return None if self._patient_until else blocked

    def _may_end(self) -> bool:
        """Ray ends the workers that it is done with by a signal, and runs no exit hook."""
        return _RAY_WORKER in os.environ and not self._process.groups and not self._process.waits()
