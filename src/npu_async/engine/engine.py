"""One job's clock, its messages in flight and its tasks."""

import asyncio
import contextvars
import heapq
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from npu_async.compat import TaskInContext
from npu_async.engine.loop import VirtualLoop
from npu_async.settings.limits import MICROSECOND, MILLISECOND, SECOND

# How long anything that the host sends takes to arrive. Because it is not zero, what a program
# does at one instant cannot interleave with the runtime's own tasks at that instant.
HOST_LAG = 5 * MICROSECOND


class Receiver(Protocol):
    def deliver(self, message: object) -> None: ...


Timer = tuple[int, int]  # when it is due, and its number


def wake(future: asyncio.Future[None] | None) -> None:
    """Complete a future, if there is one that is still pending."""
    if future is not None and not future.done():  # its waiter may have been cancelled
        future.set_result(None)


class Engine:
    """Keeps a job's time, delivers its messages and owns its tasks.

    Use it only on its loop's thread.
    """

    def __init__(
        self,
        on_crash: Callable[[BaseException], object] = lambda error: None,
        origin: int | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        """Count time from `origin` on the loop's clock: by default from now, on the running loop.

        `on_crash` is given the first error that belongs to no rank.
        """
        self.loop = loop or asyncio.get_running_loop()
        self._virtual = self.loop if isinstance(self.loop, VirtualLoop) else None
        self._context = self._virtual.runtime_context if self._virtual else contextvars.Context()
        now = self._virtual.now_ns if self._virtual else time.monotonic_ns()
        self._origin = now if origin is None else origin
        self.lag = HOST_LAG  # of whoever is running now
        self.crash: BaseException | None = None
        self._on_crash = on_crash
        self._due: dict[int, dict[int, tuple[Receiver, object]]] = {}
        self._times: list[int] = []
        self._sent = 0
        self._alarm: asyncio.Handle | None = None
        self._alarm_at = 0
        self._on_task_done = self._task_done  # bound once, not for every task
        self._tasks: dict[asyncio.Task[None], Callable[[], None]] = {}

    def now(self) -> int:
        """Return the job's time in nanoseconds."""
        now = self._virtual.now_ns if self._virtual else time.monotonic_ns()
        return now - self._origin if self._origin else now  # which makes no new object

    def send_at(self, when: int, receiver: Receiver, message: object) -> Timer:
        """Deliver a message at `when`.

        Messages that are due together arrive in the order they were sent.
        """
        if when <= (now := self.now()):  # this instant's user code may already have begun
            when = now + 1
        self._sent += 1
        batch = self._due.get(when)
        if batch is None:
            batch = self._due[when] = {}
            heapq.heappush(self._times, when)
            if self._alarm is None or when < self._alarm_at:
                self._set_alarm()
        batch[self._sent] = (receiver, message)
        return when, self._sent

    def cancel(self, timer: Timer | None) -> None:
        """Withdraw a message that `send_at` has scheduled, unless it has arrived."""
        if timer is None or (batch := self._due.get(timer[0])) is None:
            return
        batch.pop(timer[1], None)
        if not batch:
            del self._due[timer[0]]
            if len(self._times) > 64 + 2 * len(self._due):
                self._times = sorted(self._due)
            if timer[0] == self._alarm_at:
                self._set_alarm()

    def _set_alarm(self) -> None:
        """Set the loop's one timer for the earliest message that is in flight."""
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None
        while self._times and self._times[0] not in self._due:
            heapq.heappop(self._times)
        if self._times:
            self._alarm_at = self._times[0]
            self._alarm = self._call_at(self._alarm_at, self._deliver_due, self._context)

    def _call_at(
        self, when: int, callback: Callable[[], object], context: contextvars.Context | None
    ) -> asyncio.Handle:
        """Schedule a callback at a time of the job, on a virtual loop or a stock one."""
        if self._virtual:
            return self._virtual.call_at_ns(self._origin + when, callback, (), context)
        delay = when - self.now()
        if delay < MILLISECOND // 10:  # a stock loop would round this up to a millisecond
            return self.loop.call_soon(callback, context=context)
        return self.loop.call_later(delay / SECOND, callback, context=context)

    def _deliver_due(self) -> None:
        """Deliver every message whose time has come, and set the alarm for the next."""
        self._alarm = None
        now = self.now()
        while self._times and self._times[0] <= now:
            for receiver, message in self._due.pop(heapq.heappop(self._times), {}).values():
                receiver.deliver(message)
        self._set_alarm()

    async def sleep_until(self, when: int) -> None:
        """Wait until that time has come and the runtime has settled."""
        future = self.loop.create_future()
        timer = self._call_at(when, lambda: wake(future), None)
        try:
            await future
        finally:
            timer.cancel()

    @contextmanager
    def watching(self, on_stuck: Callable[[str], bool]) -> Iterator[None]:
        """Have `on_stuck` told when nothing can happen. Only a virtual loop can know."""
        handlers = self._virtual.stuck_handlers if self._virtual else []
        handlers.append(on_stuck)
        try:
            yield
        finally:
            handlers.remove(on_stuck)

    def call_at_limit(self, limit: int, callback: Callable[[], object]) -> asyncio.Handle:
        """Call back after `limit` nanoseconds, by a timer that does not hide a stuck run."""
        if self._virtual:
            return self._virtual.call_at_ns(self._virtual.now_ns + limit, callback, daemon=True)
        return self.loop.call_later(limit / SECOND, callback)

    def spawn(self, body: Coroutine[Any, Any, None], name: str, stop: Callable[[], None]) -> None:
        """Start one of the runtime's tasks. `close` calls `stop` to end it."""
        # An anyio task group would not do: it cancels in an order that differs from run to run.
        task = TaskInContext(body, loop=self.loop, name=name, context=self._context)
        self._tasks[task] = stop
        task.add_done_callback(self._on_task_done, context=self._context)

    def _task_done(self, task: asyncio.Task[None]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()) is not None:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        """End the job over an error that belongs to no rank."""
        if self.crash is None:
            self.crash = error
            self._on_crash(error)

    async def close(self) -> None:
        """Stop every task, oldest first, and wait for them."""
        while self._tasks:
            for stop in list(self._tasks.values()):
                stop()
            await asyncio.sleep(0)
        self._due.clear()
        self._set_alarm()
