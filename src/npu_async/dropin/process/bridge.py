"""Lets the program's threads call a core that runs on a thread of its own."""

import threading
from collections.abc import Callable
from typing import Any, Protocol

from npu_async.device.host import Pending
from npu_async.dropin.process.core_thread import CoreThread, Request
from npu_async.errors import loggable, reason_of
from npu_async.events import inputs
from npu_async.events.source import calling_line
from npu_async.runtime.process import Process


def thread_name() -> str | None:
    """Return this thread's name if the program has started it, and otherwise None."""
    ident = threading.get_ident()
    if ident == threading.main_thread().ident:
        return None
    for thread in threading.enumerate():
        if thread.ident == ident and not thread.name.startswith("Dummy-"):
            return loggable(thread.name)
    return None


class Pacer(Protocol):
    """May block a program's thread before its call, after it, or before it gets an error."""

    def before(self, call: inputs.Call) -> None: ...
    def after(self, call: inputs.Call, result: Any) -> None: ...
    def before_raising(self) -> None: ...


class _CallRequest(Request):
    """Makes one call of the core, and is over when that call would return on hardware."""

    def __init__(
        self, process: Process, call: inputs.Call, payload: Any, before: Callable[[], None] | None
    ) -> None:
        super().__init__()
        self._process, self._call, self._payload, self._before = process, call, payload, before
        self._pending: Pending | None = None

    def begin(self) -> None:
        if self._before is not None:
            self._before()
        host = self._process.host
        host.last_held = None
        self.value = self._process.call(self._call, self._payload)
        # A call that does not block by its nature may still be held back, as by a full queue.
        self._pending = self.value if isinstance(self.value, Pending) else host.last_held

    def is_over(self) -> bool:
        pending = self._pending
        if pending is None:
            return True
        if pending.done:
            self.error, pending.error = pending.error, None
            if self.value is pending:
                self.value = pending.value
        return pending.done

    def abandon(self) -> None:
        if self._pending is not None:
            self._process.call(inputs.Abandon(self._call.seq), self._pending)


class Bridge:
    """Makes the calls of the program's threads. In a job with faults, a pacer times them.

    Only the core's thread may change `process`. The others may read it.
    """

    def __init__(
        self, core: CoreThread, pacer: Pacer | None, on_refusal: Callable[[int], None]
    ) -> None:
        """`on_refusal` is given the stream of each call that fails for want of device memory."""
        self._on_refusal = on_refusal
        self.process, self.loop, self.thread = core.process, core.loop, core.thread
        self.ask, self.do = core.ask, core.do
        self._core = core
        self._pacer = pacer
        self._names_threads = core.process.job.run.shapes_only  # for the prediction of its step

    @property
    def closed(self) -> bool:
        """Whether the process is exiting, so that the core takes no more calls."""
        return self._core.closed

    def call(
        self, call: inputs.Call, payload: Any = None, before: Callable[[], None] | None = None
    ) -> Any:
        """Make a call from one of the program's threads, and block for as long as it does.

        `before` runs on the core's thread just ahead of it, with nothing in between.
        """
        if call.has_source and call.source is None:
            call.source = calling_line()
        if self._names_threads:
            call.thread = thread_name()
        request = _CallRequest(self.process, call, payload, before)
        if self._pacer is not None:
            self._pacer.before(call)
        try:
            result = self.ask(request)
        except RuntimeError as error:
            if reason_of(error) == "out-of-memory":
                self._on_refusal(call.stream or 0)
            if self._pacer is not None:
                self._pacer.before_raising()
            raise
        if self._pacer is not None:
            self._pacer.after(call, result)
        return result
