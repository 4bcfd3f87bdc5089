"""An asyncio event loop on virtual time."""

import asyncio
import contextvars
import heapq
import itertools
import math
import selectors
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from typing_extensions import TypeVarTuple, Unpack

from npu_async.compat import require_private
from npu_async.engine.threads import (
    POOL_PREFIX,
    CountingThreadCalls,
    count_anyio_calls,
    foreign_threads,
)
from npu_async.engine.waiting_tasks import waiting_tasks
from npu_async.errors import StuckError
from npu_async.settings.limits import MICROSECOND, SECOND

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_FREE_TURNS = 1_000
_MAX_TURNS = 200_000
_POLL_IO_EVERY = 64
_FROZEN_FOR_THREADS = 5.0
_WAIT_FOR_OUTSIDERS = 1.0

# If asyncio renamed these, our overrides would never be called, and the clock would stand still.
require_private(asyncio.BaseEventLoop, "_run_once", "_timer_handle_cancelled")


def _fire(timer: Any) -> None:
    """Run a timer's callback in the current context, unless it has been cancelled."""
    if not timer.cancelled():
        timer._callback(*timer._args)


class VirtualLoop(CountingThreadCalls, asyncio.SelectorEventLoop):
    """A loop whose clock, in whole nanoseconds, jumps to the next timer when nothing can run.

    Timers that are due together fire in the order they were set. Callbacks in `runtime_context`
    run before all others, so user code only ever sees a runtime that has settled; that is what
    lets a replay, which has no user code, reproduce the order of events.

    The clock does not jump past a worker thread: it stands still for 5 real seconds, then follows
    real time, in case the thread itself waits for a timer. It does jump past sockets.

    Polling with `sleep(0)` would freeze the clock. So after 1,000 turns of the loop without a
    timer each turn costs a microsecond, and after 200,000 the run counts as stuck.
    """

    _ready: deque[asyncio.Handle]
    _selector: selectors.BaseSelector
    _stopping: bool

    def __init__(self) -> None:
        self.now_ns = 0
        self.runtime_context = contextvars.Context()
        # Each is told why nothing can happen, and says whether it has woken someone.
        self.stuck_handlers: list[Callable[[str], bool]] = []
        self._urgent: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._timers: list[tuple[int, int, bool, asyncio.TimerHandle]] = []
        self._order = itertools.count()
        self._cancelled_timers = 0
        self._turns = 0
        self._turns_without_timer = 0
        self._threads_busy_since: float | None = None
        super().__init__()
        # Only futures waking the runtime's tasks get this, and they never cancel it.
        self._shared_handle = asyncio.Handle(lambda: None, (), self)

    def time(self) -> float:
        return self.now_ns / SECOND

    def call_soon(
        self, callback: Callable[[Unpack[Ts]], object], *args: Unpack[Ts], context: Any = None
    ) -> asyncio.Handle:
        if context is not self.runtime_context:
            return super().call_soon(callback, *args, context=context)
        self._urgent.append((callback, args))
        return self._shared_handle

    def call_later(
        self,
        delay: float,
        callback: Callable[[Unpack[Ts]], object],
        *args: Unpack[Ts],
        context: Any = None,
    ) -> asyncio.TimerHandle:
        when = None if delay == math.inf else self.now_ns + round(max(delay, 0) * SECOND)
        return self.call_at_ns(when, callback, args, context)

    def call_at(
        self,
        when: float,
        callback: Callable[[Unpack[Ts]], object],
        *args: Unpack[Ts],
        context: Any = None,
    ) -> asyncio.TimerHandle:
        if when == math.inf:
            return self.call_at_ns(None, callback, args, context)
        when_ns = round(max(when, 0) * SECOND)
        # anyio compares time() with its deadline, and would set the same timer for ever.
        while when_ns / SECOND < when:
            when_ns += 1 + (when_ns >> 53)
        return self.call_at_ns(when_ns, callback, args, context)

    def call_at_ns(
        self,
        when: int | None,
        callback: Callable[..., object],
        args: tuple[Any, ...] = (),
        context: contextvars.Context | None = None,
        *,
        daemon: bool = False,
    ) -> asyncio.TimerHandle:
        """Set a timer in nanoseconds, or one that never fires if `when` is None.

        A loop that has only daemon timers left counts as stuck.
        """
        seconds = math.inf if when is None else when / SECOND
        timer = asyncio.TimerHandle(seconds, callback, args, self, context)
        if when is not None:
            heapq.heappush(self._timers, (when, next(self._order), daemon, timer))
        return timer

    def run_in_executor(
        self, executor: Any, func: Callable[[Unpack[Ts]], T], *args: Unpack[Ts]
    ) -> asyncio.Future[T]:
        future = super().run_in_executor(executor, func, *args)
        self.thread_calls += 1
        future.add_done_callback(self._executor_job_done)
        return future

    def _executor_job_done(self, _future: object) -> None:
        self.thread_calls -= 1

    async def shutdown_default_executor(self, *timeout: Any) -> None:
        # It waits for a plain thread, under a timeout that the clock must not jump to.
        with self.calling_a_thread():
            await super().shutdown_default_executor(*timeout)

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        """Drop the cancelled timers once they make up much of the heap."""
        self._cancelled_timers += 1
        if self._cancelled_timers > 64 + len(self._timers) // 2:
            self._timers[:] = [entry for entry in self._timers if not entry[-1].cancelled()]
            heapq.heapify(self._timers)
            self._cancelled_timers = 0

    def _run_once(self) -> None:
        """Take one turn of the loop. The runtime settles before each callback of the user's."""
        ready, urgent = self._ready, self._urgent
        self._turns += 1
        if self._turns % _POLL_IO_EVERY == 0:
            self._poll_io(0)
        if ready or urgent or self._stopping:
            self._charge_for_turn()
        else:
            self._idle()
        self._release_due_timers()
        for _ in range(len(ready)):
            if urgent:
                self.runtime_context.run(self._run_urgent)
            handle = ready.popleft()
            if not handle.cancelled():
                handle._run()
        self.runtime_context.run(self._run_urgent)

    def _run_urgent(self) -> None:
        """Run the runtime's callbacks until none is left."""
        urgent = self._urgent
        while urgent:
            callback, args = urgent.popleft()
            callback(*args)

    def _release_due_timers(self) -> None:
        """Move each timer that is due to the runtime's queue or the user's."""
        timers = self._timers
        while timers and timers[0][0] <= self.now_ns:
            timer = heapq.heappop(timers)[-1]
            if not timer.cancelled():
                self._turns_without_timer = 0
                if timer._context is self.runtime_context:  # type: ignore[attr-defined]
                    self._urgent.append((_fire, (timer,)))
                else:
                    self._ready.append(timer)

    def _charge_for_turn(self) -> None:
        """Let time pass for a task that polls, and report the run as stuck if it never stops."""
        self._turns_without_timer += 1
        if self._turns_without_timer <= _FREE_TURNS:
            return
        if self.thread_calls:
            self._turns_without_timer = 0
            return
        next_timer = self._timers[0][0] if self._timers else math.inf
        self.now_ns = max(self.now_ns, int(min(self.now_ns + MICROSECOND, next_timer)))
        if self._turns_without_timer > _MAX_TURNS:
            self._turns_without_timer = 0
            reason = (
                f"a task has polled {_MAX_TURNS:,} times without letting time pass; "
                "poll with a sleep longer than 0"
            )
            if not self._report_stuck(reason):
                raise StuckError(reason + waiting_tasks(self))

    def _idle(self) -> None:
        """Jump to the next timer, or wait for threads and sockets, or report the run as stuck."""
        timers = self._timers
        while timers and timers[0][-1].cancelled():
            heapq.heappop(timers)
        if self.thread_calls:
            self._wait_for_threads()
            return
        self._threads_busy_since = None
        has_sockets = len(self._selector.get_map()) > 1  # one is the loop's own wake-up pipe
        if has_sockets:
            self._poll_io(0)
        if self._ready:  # a thread has just finished, or data has come
            return
        if any(not daemon and not timer.cancelled() for _, _, daemon, timer in timers):
            self.now_ns = max(self.now_ns, timers[0][0])
            return
        self._turns_without_timer = 0
        threads = foreign_threads()
        self._poll_io(0)  # empties the wake-up pipe, which would cut the wait short
        if (has_sockets or threads) and not self._ready:
            self._poll_io(_WAIT_FOR_OUTSIDERS)
        reason = "every task is waiting and no timer is set"
        if self._ready or self._report_stuck(reason):
            return
        # With no rank waiting, the loop may simply be serving a socket or another thread.
        if not has_sockets and all(thread.daemon for thread in threads):
            raise StuckError(reason + waiting_tasks(self))

    def _wait_for_threads(self) -> None:
        """Wait a millisecond for the worker threads. If they take long, follow real time."""
        self._turns_without_timer = 0
        before = time.monotonic()
        if self._threads_busy_since is None:
            self._threads_busy_since = before
        self._poll_io(0.001)
        if before - self._threads_busy_since > _FROZEN_FOR_THREADS and self._timers:
            passed = round((time.monotonic() - before) * SECOND)
            self.now_ns = max(self.now_ns, min(self.now_ns + passed, self._timers[0][0]))

    def _poll_io(self, timeout: float) -> None:
        self._process_events(self._selector.select(timeout))  # type: ignore[attr-defined]

    def _report_stuck(self, reason: str) -> bool:
        """Tell the handlers that nothing can happen, and return whether one woke a task."""
        return any(handler(reason) for handler in tuple(self.stuck_handlers))


def new_event_loop() -> asyncio.AbstractEventLoop:
    """Return a virtual-time loop, for `asyncio.Runner`, `anyio.run` or pytest-asyncio."""
    count_anyio_calls()
    loop = VirtualLoop()
    loop.set_default_executor(ThreadPoolExecutor(thread_name_prefix=POOL_PREFIX))
    return loop
