"""The virtual-time loop, held to the wall clock, for a runtime that other threads call."""

import asyncio
import gc
import heapq
import threading
import time
from collections import deque
from collections.abc import Callable

from npu_async.engine.loop import VirtualLoop
from npu_async.settings.limits import MICROSECOND, SECOND

_NOT_WORTH_A_SLEEP = 200 * MICROSECOND
_LONGEST_SLEEP = SECOND // 10


class PacedLoop(VirtualLoop):
    """Its time is wall time plus skipped time.

    Timers still fire at their exact times and in order, however late the thread wakes. What other
    threads submit runs one piece at a time, each once the runtime has settled. So this is the same
    simulation as on a `VirtualLoop`, with inputs at the times that the log gives.
    """

    def __init__(self, origin: int, *, keeps_collector_away: bool = False) -> None:
        """The collector runs the program's finalizers, which may call into this very loop."""
        super().__init__()
        self.origin = origin  # on the monotonic clock
        self.skipped = 0
        self.now_ns = self.wall_ns()
        self.on_waking: Callable[[], None] = lambda: None  # before anything happens
        self.on_settled: Callable[[], None] = lambda: None  # at least ten times a second
        self._submitted: deque[tuple[int, Callable[[], object]]] = deque()
        self._bell = threading.Lock()  # unlocked while it rings
        self._keeps_collector_away = keeps_collector_away
        self._threshold = 0  # the collector's own, while it is kept away

    def wall_ns(self) -> int:
        return max(0, time.monotonic_ns() - self.origin) + self.skipped

    def submit(self, action: Callable[[], object], not_before: int = 0) -> None:
        """From any thread."""
        self._submitted.append((not_before, action))
        try:
            self._bell.release()
        except RuntimeError:  # it is ringing already
            return

    def resume_collector(self) -> None:
        threshold, self._threshold = self._threshold, 0
        if threshold:
            gc.set_threshold(threshold)

    def next_deadline(self) -> int | None:
        timers = self._timers
        while timers and timers[0][-1].cancelled():
            heapq.heappop(timers)
        return timers[0][0] if timers else None

    def _charge_for_turn(self) -> None:
        pass

    def _idle(self) -> None:
        submitted = self._submitted[0] if self._submitted else None
        now = max(self.wall_ns(), self.now_ns + 1, submitted[0] if submitted else 0)
        due = self.next_deadline()
        if due is not None and due <= max(now, self.now_ns + _NOT_WORTH_A_SLEEP):
            self.on_waking()
            self.now_ns = max(self.now_ns, due)
            return
        self.now_ns = now
        self.on_waking()
        if submitted:
            self._ready.append(asyncio.Handle(self._submitted.popleft()[1], (), self))
            return
        self.on_settled()
        due = self.next_deadline()
        sleep = _LONGEST_SLEEP if due is None else min(_LONGEST_SLEEP, due - self.wall_ns())
        if not self._submitted and not self._ready and not self._urgent:
            self._sleep(max(0, sleep) / SECOND)

    def _sleep(self, seconds: float) -> None:
        """Allocates no container while the collector is on, since that is what starts it."""
        if gc.get_threshold()[0]:  # the program has set its own meanwhile
            self._threshold = 0
        self.resume_collector()
        self._bell.acquire(True, seconds)
        if self._keeps_collector_away:
            self._threshold = gc.get_threshold()[0]
            gc.set_threshold(0)

    def _poll_io(self, timeout: float) -> None:
        """It has no sockets."""
