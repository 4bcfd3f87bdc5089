"""Lets the program's threads call a core that runs on a thread of its own."""

import threading
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from npu_async.device.host import Pending
from npu_async.dropin.clock.library import keep_real_time
from npu_async.dropin.job import wire
from npu_async.engine.paced_loop import PacedLoop
from npu_async.events import inputs
from npu_async.events.source import calling_line
from npu_async.runtime.process import Process

T = TypeVar("T")


class Request:
    """Filled in on the core's thread. Its caller reads it only once `over` has been released."""

    def __init__(self) -> None:
        self.began = 0.0  # on the real clock, which only the core's thread reads
        self.value: Any = None
        self.error: BaseException | None = None
        # Asked each time that the core has settled, and may set the value or the error.
        self.is_over: Callable[[], bool] | None = None
        self.ops = 0  # that the process had issued once it was made
        self.is_a_wait = True  # of the program, for as long as it is not over
        self.over = threading.Lock()
        self.over.acquire()


class Pacer(Protocol):
    """May block a program's thread on either side of its call."""

    def before(self, call: inputs.Call) -> None: ...
    def after(self, call: inputs.Call, result: Any) -> None: ...
    def before_raising(self) -> None: ...


class Bridge:
    """Hands requests from any of the program's threads to the core's, and blocks each caller.

    Only the core's thread may change `process`. The others may read it.
    """

    process: Process

    def __init__(self, loop: PacedLoop, send: Callable[[wire.FromProcess], None]) -> None:
        self._send = send
        self.closed = False
        self.thread = threading.Thread(target=self._run, name="npu_async core", daemon=True)
        self.loop = loop
        self.pacer: Pacer | None = None
        self._open: list[Request] = []

    def call(
        self, call: inputs.Call, payload: Any = None, before: Callable[[], None] | None = None
    ) -> Any:
        """Make a call from one of the program's threads, and block for as long as it does."""
        held: list[Pending] = []
        if call.has_source and call.source is None:
            call.source = calling_line()

        def begin(request: Request) -> None:
            if before is not None:
                before()
            host = self.process.host
            host.last_held = None
            request.value = self.process.call(call, payload)
            blocks = isinstance(request.value, Pending)
            pending: Pending | None = request.value if blocks else host.last_held
            if pending is None:
                return
            held.append(pending)

            def is_over() -> bool:
                if pending.done:
                    request.error, pending.error = pending.error, None
                    request.value = pending.value if blocks else request.value
                return pending.done

            request.is_over = is_over

        def abandon() -> None:
            for pending in held:
                self.process.call(inputs.Abandon(call.seq), pending)

        if self.pacer is None:
            return self.ask(begin, abandon)
        self.pacer.before(call)
        try:
            result = self.ask(begin, abandon)
        except RuntimeError:
            self.pacer.before_raising()
            raise
        self.pacer.after(call, result)
        return result

    def ask(
        self, begin: Callable[[Request], None], on_interrupt: Callable[[], None] | None = None
    ) -> Any:
        """Run `begin` on the core's thread, and wait without the GIL until the request is over."""
        if self.closed:
            raise RuntimeError("the NPU runtime has been shut down, since the process is exiting")
        if threading.current_thread() is self.thread:
            raise RuntimeError("a finalizer that the garbage collector ran cannot use the NPU")
        request = Request()
        self.loop.submit(lambda: self._begin(request, begin))
        try:
            request.over.acquire()
        except BaseException:  # from a signal handler
            self.loop.submit(lambda: self._withdraw(request, on_interrupt))
            raise
        if request.error is None:
            return request.value
        try:
            raise request.error.with_traceback(None)
        finally:
            request.error = None  # a cycle through this frame would keep tensors alive

    def do(self, action: Callable[[], T]) -> T:
        def begin(request: Request) -> None:
            request.value = action()

        value: T = self.ask(begin)
        return value

    def note_limit(self, limit: str, decided: str) -> None:
        """Log what a field of `RealTimeLimits` has decided. Only the core's thread may call it."""
        self._send(wire.Reached(limit, decided))

    def take_finished(self) -> list[Request]:
        finished = [each for each in self._open if each.is_over is None or each.is_over()]
        for request in finished:
            request.is_over = None
            self._open.remove(request)
        return finished

    @property
    def is_waited_in(self) -> bool:
        """By the thread that was the last to issue an op, since another may be going on."""
        return any(each.is_a_wait and each.ops == self.ops for each in self._open)

    @property
    def ops(self) -> int:
        return sum(self.process.injector.counts.values())

    @property
    def waited_in_since(self) -> float | None:
        """When the oldest open request began, on the real clock."""
        return self._open[0].began if self._open else None

    def _run(self) -> None:
        keep_real_time()
        self.loop.run_forever()

    def _begin(self, request: Request, begin: Callable[[Request], None]) -> None:
        request.began = time.monotonic()
        self._open.append(request)
        try:
            begin(request)
        except Exception as error:
            request.error = error
        request.ops = self.ops

    def _withdraw(self, request: Request, on_interrupt: Callable[[], None] | None) -> None:
        if request in self._open:
            self._open.remove(request)
            if on_interrupt is not None:
                on_interrupt()
