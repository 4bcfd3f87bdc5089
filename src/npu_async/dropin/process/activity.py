"""Works out what a process is doing, as far as the emulator can see it."""

import os
import time

from npu_async.device.device import Device
from npu_async.dropin.clock.shared import Kind, SharedClock
from npu_async.dropin.job.wire import Activity, Offer
from npu_async.dropin.process.core_thread import CoreThread
from npu_async.dropin.process.rest import Rest
from npu_async.hccl.plane import DataPlane
from npu_async.settings.limits import MILLISECOND, SECOND
from npu_async.settings.real_time import LIMITS

_SOON = 20 * MILLISECOND


class ActivityWatch:
    """Gives the process's one state. Only the core's thread may call it."""

    def __init__(
        self, core: CoreThread, plane: DataPlane[Offer], rest: Rest, clock: SharedClock | None
    ) -> None:
        self._core, self._plane, self._rest, self._clock = core, plane, rest, clock
        self._process = core.process
        self._ops = 0
        self._last_op = self._last_active = time.monotonic()
        self._has_slept = False  # since the last op

    def activity(self) -> Activity:
        """Return whether the process is working, is waiting in the emulator, or is idle."""
        process, now = self._process, time.monotonic()
        if self._core.ops != self._ops:
            self._ops, self._has_slept = self._core.ops, False
            self._last_op = self._last_active = now
        if process.host.wakes_before(self._core.loop.now_ns + _SOON) or self._plane.is_moving():
            return Activity.WORKING
        if self._rest.program_waits or any(map(self._is_out, process.devices.values())):
            self._last_active = now
            return Activity.WAITING
        if now - self._last_active > LIMITS.landing_idle and not self._has_slept:
            self._wait_for_sleep(now)
        return Activity.IDLE if now - self._last_active > LIMITS.landing_idle else Activity.WORKING

    def blocked_for(self) -> float | None:
        """Return how long a thread has waited in the emulator while no other has issued an op."""
        began = self._core.waited_in_since
        return None if began is None else time.monotonic() - max(began, self._last_op)

    def _wait_for_sleep(self, now: float) -> None:
        """Count the main thread's first sleep after an op as work, since a second may be a poll."""
        self._has_slept = True
        if self._clock is None:
            return
        for wait in self._clock.waiters():
            left = (wait.deadline - self._clock.now()) / SECOND
            if (wait.thread, wait.kind) == (os.getpid(), Kind.SLEEP) and left < LIMITS.landing_wait:
                self._last_active = max(self._last_active, now + left)

    def _is_out(self, device: Device) -> bool:
        """Return whether it takes no more ops, and the program knows."""
        error = device.error
        is_seen = error is not None and error.event.seq < self._process.host.last_raised
        return is_seen or device.stopped is not None
