"""The thread that runs a process's core, and the requests that the program's threads make of it."""

import threading
import time
from _thread import LockType
from collections.abc import Callable
from typing import Any, TypeVar

from npu_async.dropin.clock.library import keep_real_time
from npu_async.dropin.process.own_threads import own_thread
from npu_async.engine.paced_loop import PacedLoop
from npu_async.runtime.process import Process

T = TypeVar("T")


class Request:
    """Something that one of the program's threads waits for. Its methods run on the core's thread.

    The caller gets `value`, or `error` raised, once the request is over.
    """

    def __init__(self, is_a_wait: bool = True) -> None:
        """With `is_a_wait`, the program counts as waiting for as long as the request is open."""
        self.is_a_wait = is_a_wait
        self.value: Any = None
        self.error: BaseException | None = None
        self.began = 0.0  # on the real clock, which only the core's thread reads
        self.ops = 0  # that the process had issued once the request had begun
        self.caller = threading.Lock()  # released to wake the caller
        self.caller.acquire()

    def begin(self) -> None:
        """Start what was asked for. An exception ends the request, and is raised in its caller."""

    def is_over(self) -> bool:
        """Return whether the caller may go on. This is asked whenever the core has settled."""
        return True

    def abandon(self) -> None:
        """Give up, since a signal handler has raised in the caller."""


class _Action(Request):
    """Runs a function, and is over at once."""

    def __init__(self, action: Callable[[], object]) -> None:
        super().__init__()
        self._action = action

    def begin(self) -> None:
        self.value = self._action()


class CoreThread:
    """Runs the core's loop, takes requests from any other thread, and blocks each caller.

    Only this thread may change `process`. The others may read it.
    """

    def __init__(self, loop: PacedLoop, process: Process) -> None:
        self.loop = loop
        self.process = process
        self.closed = False
        self.thread = own_thread("core", self._run)
        self._open: list[Request] = []

    def ask(self, request: Request) -> Any:
        """Begin a request on the core's thread, wait without the GIL, and return its value."""
        if self.closed:
            raise RuntimeError("the NPU runtime has been shut down, since the process is exiting")
        if threading.current_thread() is self.thread:
            raise RuntimeError("a finalizer that runs on the emulator's thread cannot use the NPU")
        self.loop.submit(lambda: self._begin(request))
        try:
            request.caller.acquire()
        except BaseException:  # from a signal handler
            self.loop.submit(lambda: self._withdraw(request))
            raise
        if request.error is None:
            return request.value
        try:
            raise request.error.with_traceback(None)
        finally:
            request.error = None  # a cycle through this frame would keep tensors alive

    def do(self, action: Callable[[], T]) -> T:
        """Run a function on the core's thread, and return its result."""
        value: T = self.ask(_Action(action))
        return value

    def start(self) -> None:
        """Start the thread, and wait until the core has settled and opened the gate."""
        self.thread.start()
        self.do(lambda: None)

    def close(self) -> None:
        """Refuse further requests, end the core's tasks, and wait for the thread to end."""

        async def stop() -> None:
            await self.process.job.engine.close()
            self.loop.stop()

        self.closed = True
        self.loop.submit(lambda: self.loop.create_task(stop()))
        self.thread.join()

    def take_finished(self) -> list[LockType]:
        """Close the requests that are over, and return the locks that their callers wait on.

        The requests themselves stay with their callers, so that no tensor is freed on this thread.
        """
        finished = [
            request for request in self._open if request.error is not None or request.is_over()
        ]
        for request in finished:
            self._open.remove(request)
        return [request.caller for request in finished]

    @property
    def is_waited_in(self) -> bool:
        """Whether a request waits, with no op issued since, as a thread that goes on would."""
        return any(request.is_a_wait and request.ops == self.ops for request in self._open)

    @property
    def ops(self) -> int:
        """How many ops the process has issued."""
        return sum(self.process.injector.counts.values())

    @property
    def waited_in_since(self) -> float | None:
        """When the oldest open request began, on the real clock."""
        return self._open[0].began if self._open else None

    def _run(self) -> None:
        keep_real_time()
        self.loop.run_forever()

    def _begin(self, request: Request) -> None:
        request.began = time.monotonic()
        self._open.append(request)
        try:
            request.begin()
        except Exception as error:
            request.error = error
        request.ops = self.ops

    def _withdraw(self, request: Request) -> None:
        """Abandon a request whose caller has stopped waiting, unless it is over already."""
        if request in self._open:
            self._open.remove(request)
            request.abandon()
