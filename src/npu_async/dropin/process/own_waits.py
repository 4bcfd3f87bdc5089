"""Logs the sleeps and timed waits of the threads that recover, in a job that runs by shapes.

The log's clock cannot tell such a wait from a slow machine, but its argument is exact.
"""

import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from npu_async import patches
from npu_async.dropin.process.bridge import Pacer
from npu_async.dropin.process.core_thread import CoreThread
from npu_async.events import inputs
from npu_async.events.source import innermost_line, is_the_emulators
from npu_async.settings.limits import SECOND


class _Ended(NamedTuple):
    """The latest wait of one line that has run its whole length."""

    length_ns: int
    repeats: int
    t_ns: int  # on the program's clock


class _OfThisThread(threading.local):
    def __init__(self) -> None:
        self.waits: dict[str | None, _Ended] = {}  # by line


class _Sleep:
    """Stands in for `time.sleep`. Like a built-in function, it is no method if a class holds it."""

    def __init__(self, sleep: Callable[[float], None], note: Callable[[float], None]) -> None:
        functools.update_wrapper(self, sleep)
        self._sleep, self._note = sleep, note

    def __call__(self, seconds: float, /) -> None:
        self._sleep(seconds)
        self._note(seconds)

    def __reduce__(self) -> str:
        return "sleep"


class OwnWaits:
    """Notes each thread's waits, and logs them with the next step of a recovery.

    It is a `Pacer` that passes every call on to another. A wait is never logged as it ends, since a
    job whose monitor polls would then never be at rest.
    """

    def __init__(self, core: CoreThread, pacer: Pacer) -> None:
        self._core, self._pacer = core, pacer
        self._thread = _OfThisThread()
        self._recovering: dict[int, dict[str | None, _Ended]] = {}  # the waits of these threads
        patches.wrap("time:sleep", lambda sleep: _Sleep(sleep, self._note), everywhere=True)
        patches.wrap("threading:Event.wait", self._noting_timeouts)

    def before(self, call: inputs.Call) -> None:
        if isinstance(call, inputs.RecoveryCall):
            self._recovering[threading.get_ident()] = self._thread.waits
            self._log_waits()
        elif isinstance(call, inputs.ProgramEnd):
            self._log_waits()
        elif isinstance(call, inputs.Collective):
            if self._core.process.log.recovering:
                self._log_waits()
            self._recovering.pop(threading.get_ident(), None)  # It trains again.
        self._pacer.before(call)

    def after(self, call: inputs.Call, result: Any) -> None:
        self._pacer.after(call, result)

    def before_raising(self) -> None:
        """Count a thread's waits from its first error on. Those before were part of training."""
        if threading.get_ident() not in self._recovering:
            self._thread.waits.clear()
            self._recovering[threading.get_ident()] = self._thread.waits
        self._pacer.before_raising()

    def _noting_timeouts(self, wait: Callable[..., bool]) -> Callable[..., bool]:
        @functools.wraps(wait)
        def wait_and_note(event: threading.Event, timeout: Any = None) -> bool:
            is_set = wait(event, timeout)
            if not is_set:
                self._note(timeout)
            return is_set

        return wait_and_note

    def _note(self, seconds: float) -> None:
        """Note a wait that has just run out, unless it was the emulator's own."""
        if seconds > 0 and not is_the_emulators(sys._getframe(2).f_code.co_filename):
            waits, line = self._thread.waits, innermost_line()
            repeats = 1 + (last.repeats if (last := waits.get(line)) else 0)
            waits[line] = _Ended(round(seconds * SECOND), repeats, time.monotonic_ns())

    def _log_waits(self) -> None:
        for waits in tuple(self._recovering.values()):
            for line in tuple(waits):
                if (ended := waits.pop(line, None)) is not None:
                    ago_ns = time.monotonic_ns() - ended.t_ns
                    wait = inputs.OwnWait(ended.length_ns, ended.repeats, ago_ns, source=line)
                    self._core.do(functools.partial(self._core.process.call, wait))
