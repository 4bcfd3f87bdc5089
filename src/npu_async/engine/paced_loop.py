"""The virtual-time loop, held to the wall clock, for a runtime that other threads call."""

import asyncio
import gc
import heapq
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from npu_async.engine.loop import VirtualLoop
from npu_async.settings.limits import MICROSECOND, SECOND

_NOT_WORTH_A_SLEEP = 200 * MICROSECOND
_LONGEST_SLEEP = SECOND // 10


class Wakeup(Protocol):
    """Is what a loop with no sockets sleeps on. A wake ahead of a wait ends it at once."""

    def wake(self) -> None: ...
    def wait(self, nanoseconds: int) -> None: ...


class PacedLoop(VirtualLoop):
    """A virtual loop whose time is wall time plus skipped time.

    Timers still fire at their exact times and in order, however late the thread wakes. What other
    threads submit runs one piece at a time, each once the runtime has settled. So this is the same
    simulation as on a `VirtualLoop`, with inputs at the times that the log gives.
    """

    def __init__(
        self,
        origin: int,
        on_settled: Callable[[], None],
        on_waking: Callable[[], None] = lambda: None,
        skipped: int = 0,
    ) -> None:
        """Call `on_waking` before anything happens, and `on_settled` before each sleep.

        No sleep is longer than a tenth of a second.
        """
        super().__init__()
        self.origin = origin  # on the monotonic clock
        self.skipped = skipped
        self.now_ns = self.wall_ns()
        self._on_waking = on_waking
        self._on_settled = on_settled
        self._submitted: deque[tuple[int, Callable[[], object]]] = deque()

    def wall_ns(self) -> int:
        """Return the time that the loop should have reached by now."""
        return max(0, time.monotonic_ns() - self.origin) + self.skipped

    def submit(self, action: Callable[[], object], not_before: int = 0) -> None:
        """Queue an action to run on the loop, no earlier than `not_before`.

        Any thread may call this.
        """
        self._submitted.append((not_before, action))
        self._wake()

    def _wake(self) -> None:
        if asyncio._get_running_loop() is not self:
            self._write_to_self()  # type: ignore[attr-defined]

    def next_deadline(self) -> int | None:
        """Return when the next timer is due, or None if none is set."""
        timers = self._timers
        while timers and timers[0][-1].cancelled():
            heapq.heappop(timers)
        return timers[0][0] if timers else None

    def _charge_for_turn(self) -> None:
        """Charge nothing, since this loop's time passes by itself."""

    def _idle(self) -> None:
        """Move on to a timer that is due, or else take one submitted action, or else sleep."""
        submitted = self._submitted[0] if self._submitted else None
        now = max(self.wall_ns(), self.now_ns + 1, submitted[0] if submitted else 0)
        due = self.next_deadline()
        if due is not None and due <= max(now, self.now_ns + _NOT_WORTH_A_SLEEP):
            self._on_waking()
            self.now_ns = max(self.now_ns, due)
            return
        self.now_ns = now
        self._on_waking()
        if self._urgent:
            return
        if submitted:
            self._ready.append(asyncio.Handle(self._submitted.popleft()[1], (), self))
            return
        self._on_settled()
        due = self.next_deadline()
        sleep = _LONGEST_SLEEP if due is None else min(_LONGEST_SLEEP, due - self.wall_ns())
        if not self._submitted and not self._ready and not self._urgent:
            self._sleep(max(0, sleep))

    def _sleep(self, nanoseconds: int) -> None:
        self._poll_io(nanoseconds / SECOND)


class GuestLoop(PacedLoop):
    """A paced loop for a thread in the program's own process. It has no sockets.

    The garbage collector is off while it is awake, as the program's finalizers may call into it.
    """

    def __init__(
        self,
        origin: int,
        on_settled: Callable[[], None],
        on_waking: Callable[[], None],
        skipped: int,
        skipped_on_node: Callable[[], int],
        wakeup: Wakeup,
    ) -> None:
        self._skipped_on_node = skipped_on_node
        super().__init__(origin, on_settled, on_waking, skipped)
        self._wakeup = wakeup
        self._threshold = 0  # the collector's own, while it is off

    def wall_ns(self) -> int:
        """Follow the program's own clock, which moves in steps that this loop is not told of."""
        self.skipped = max(self.skipped, self._skipped_on_node())
        return super().wall_ns()

    def resume_collector(self) -> None:
        """Turn the garbage collector back on, if this loop has turned it off."""
        threshold, self._threshold = self._threshold, 0
        if threshold:
            gc.set_threshold(threshold)

    def _wake(self) -> None:
        self._wakeup.wake()

    def _sleep(self, nanoseconds: int) -> None:
        """Sleep with the garbage collector on, until woken or until that time has passed.

        This allocates no container while the collector is on, since that is what starts it.
        """
        if gc.get_threshold()[0]:  # the program has set its own meanwhile
            self._threshold = 0
        self.resume_collector()
        self._wakeup.wait(nanoseconds)
        self._threshold = gc.get_threshold()[0]
        gc.set_threshold(0)

    def _poll_io(self, timeout: float) -> None:
        """Do nothing, since this loop has no sockets."""


def clock_identity() -> str:
    """Return a text that is the same for all processes that share a monotonic clock."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:  # /proc shows only processes, but those that share its mount share a kernel.
        mount = Path("/proc").stat()
        return f"{mount.st_dev} {mount.st_ctime_ns}"
