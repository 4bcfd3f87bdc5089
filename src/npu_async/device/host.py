"""The host side of a process: runs its calls, and holds them back while its thread would block.

A call is a generator that yields a `Wait` wherever the real call would block. There are three
ways to run one:

- `issue` is for calls that return at once, such as a launch. If one blocks after all (the first
  collective connects), the program has already moved on, so the calls after it are held back
  instead, and an error is raised by the next of them.
- `block` is for calls that the program awaits. They take their turn behind issued calls.
- `control` is for calls that a recovery thread makes. Nothing holds them back but each other,
  unless their own thread has a call that is being held.

A real process has real threads, which wait for their own calls. There `issue` holds back nothing.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, Literal

from msgspec import Struct

from npu_async.device.driver_error import Noticed
from npu_async.device.ops import Op
from npu_async.engine.actor import Actor, Signal
from npu_async.engine.engine import HOST_LAG, Engine, Timer, wake
from npu_async.engine.queues import EMPTY, appended
from npu_async.errors import Failure, repeatable_text
from npu_async.events.base import Event
from npu_async.events.derived import HostRaised, HostReturned
from npu_async.events.rank_log import RankLog


class Wait(Struct):
    """What a blocked call waits for.

    It ends with the signal or at `until`, and if it is `polling`, also at any `nudge`.
    """

    what: Callable[[], str]
    signal: Signal | None = None
    until: int | None = None
    polling: bool = False


Steps = Generator[Wait, None, Any]


class Pending(Struct, eq=False):
    """A call that may not have returned yet."""

    request: Event
    steps: Steps
    mode: Literal["issue", "block", "control"]
    op: Op | None = None
    wait: Wait | None = None
    timer: Timer | None = None
    future: asyncio.Future[None] | None = None
    done: bool = False
    took_late_error: bool = False
    value: Any = None
    error: Exception | None = None

    async def finished(self, loop: asyncio.AbstractEventLoop) -> None:
        """Wait until the call has returned or raised. It always yields to the loop once."""
        if self.done:
            await asyncio.sleep(0)
        else:
            self.future = asyncio.Future(loop=loop)
            await self.future

    def result(self) -> Any:
        """Return the call's value, or raise its error."""
        error, self.error = self.error, None
        if error is None:
            return self.value
        try:
            raise error
        finally:
            del error  # a cycle through this frame would keep the caller's tensors alive


class Interrupt(Struct):
    """A message that has the host's task run `action`, such as ending a delay."""

    action: Callable[[], None]


class _Resume(Struct):
    call: Pending
    wait: Wait


class Host(Actor):
    """Runs one process's calls. `Process.call` gives it those, and other tasks send it messages."""

    lag = HOST_LAG

    def __init__(self, engine: Engine, log: RankLog, compact_errors: bool, threaded: bool) -> None:
        super().__init__(engine, f"rank {log.rank} host")
        self.log = log
        self.threaded = threaded
        self.rank_id = log.rank  # in error texts
        self.noticed = Noticed()
        self._compact_errors = compact_errors
        self._backlog: deque[Pending] = EMPTY
        self._blocked: dict[Pending, None] = {}
        self._parked: list[Pending] = []  # ready to go on, but not allowed to yet
        self._holder: Pending | None = None
        self._exclusive: Event | None = None
        self._delays = 0
        self._late_error: Exception | None = None
        self.last_held: Pending | None = None  # the latest issued call that did not go through
        self.last_raised = -1  # the `seq` of the latest error

    def issue(self, request: Event, steps: Steps, op: Op | None = None) -> None:
        """Start a call that returns at once. If it blocks after all, later calls are held back."""
        call = Pending(request, steps, "block" if self.threaded else "issue", op)
        self._take_turn(call)
        if call.error is not None:
            self._late_error = None
            raise self._take_error(call)
        if not call.done:
            self.last_held = call

    def block(self, request: Event, steps: Steps) -> Pending:
        """Start a call that the program awaits, once the calls before it have gone through."""
        call = Pending(request, steps, "block")
        self._take_turn(call)
        return call

    def control(self, request: Event, steps: Steps, in_turn: bool) -> Pending:
        """Start a recovery call: at once, or with `in_turn` behind the calls that are held back."""
        call = Pending(request, steps, "control")
        if in_turn:
            self._take_turn(call)
        else:
            self._resume(call)
        return call

    def abandon(self, call: Pending) -> None:
        """Cancel a call that the program has stopped waiting for. A recovery call goes on."""
        if call.took_late_error and call.error is not None:
            self.raise_later(self._take_error(call))
        elif not call.done and call.mode == "block":
            self._cancel(call, None)

    def raise_late_error(self) -> None:
        """Raise the error of an earlier call that had already returned, if there is one."""
        error, self._late_error = self._late_error, None
        if error is not None:
            raise error

    @property
    def is_behind(self) -> bool:
        """Whether calls that have returned to the program are still being held back."""
        return self._holder is not None or any(call.mode == "issue" for call in self._backlog)

    @property
    def is_clear(self) -> bool:
        """Whether a call would go straight through."""
        return self._is_free() and not self._backlog and self._late_error is None

    def wakes_before(self, when: int) -> bool:
        """Return whether a blocked call has a timeout that ends before that time."""
        waits = (call.wait for call in self._blocked if call.wait is not None)
        return any(wait.until is not None and wait.until < when for wait in waits)

    def sleep(self, duration: int, what: str) -> Wait:
        """Return a wait of that duration, which a report on a stuck run calls `what`."""
        return Wait(lambda: what, until=self.engine.now() + duration)

    def hold_gil(self, request: Event) -> None:
        """Let no other call go on until this one has returned."""
        self._exclusive = request

    def delay(self, duration: int) -> None:
        """Hold back all calls but those of recovery for that long."""
        self._delays += 1
        self.send_after(duration, Interrupt(self._end_delay))

    def nudge(self) -> None:
        """Have each blocked call that polls look again."""
        for call in self._blocked:
            if call.wait is not None and call.wait.polling:
                self.send(_Resume(call, call.wait))

    def raise_later(self, error: Exception) -> None:
        """Keep an error for the program's next call to raise, unless one is kept already."""
        self._late_error = self._late_error or error

    def to_exception(self, failure: Failure) -> Exception:
        """Return the exception for a failure, with this process's device and rank in its text."""
        return failure.as_raised(self.log.device, self.rank_id, self._compact_errors)

    def raised(self, failure: Failure, request: Event) -> Exception:
        """Log a failure, and give the exception that the program is to see."""
        error = self.to_exception(failure)
        event = HostRaised(
            request.event.removeprefix("call."),
            repeatable_text(error),
            failure.reason,
            failure.absent,
            failure.memory,
            failure.holder,
        )
        if failure.cause is None:
            self.log.emit(event, request)
        else:
            self.last_raised = self.log.begin_outage(event, failure.cause).seq
        return error

    def shut_down(self, error: Callable[[], Exception]) -> None:
        """Fail every unfinished call with a new `error()`, and take no more messages."""
        for call in (*self._blocked, *self._parked, *self._backlog):
            if not call.done:
                self._cancel(call, error())
        self._parked.clear()
        self._backlog.clear()
        self.close()

    def waits(self) -> list[str]:
        """Describe what each blocked call waits for."""
        return [
            f"{call.request.event.removeprefix('call.')} waits for {call.wait.what()}"
            for call in self._blocked
            if call.wait is not None
        ]

    def handle(self, message: object) -> None:
        """Resume a call or run an interrupt, and then go on with the calls that were held back."""
        match message:
            case _Resume(call, wait) if call.wait is wait:
                call.wait = None
                if call.timer is not None:
                    self.engine.cancel(call.timer)
                self._resume(call)
            case Interrupt(action) if not self._closed:
                action()
        if self._parked:
            parked, self._parked = self._parked, []
            for call in parked:
                self._resume(call)
        while self._backlog and self._is_free():
            self._start(self._backlog.popleft())
            self._backlog = self._backlog or EMPTY

    def _cancel(self, call: Pending, error: Exception | None) -> None:
        self.engine.cancel(call.timer)
        call.steps.close()
        call.wait = None
        self._finish(call, error)

    def _end_delay(self) -> None:
        self._delays -= 1

    def _is_free(self) -> bool:
        """Return whether no blocked call and no delay holds back the next call."""
        return self._holder is None and self._exclusive is None and not self._delays

    def _take_turn(self, call: Pending) -> None:
        """Run a new call, or queue it if others are being held back."""
        if self._backlog or not self._is_free():
            self._backlog = appended(self._backlog, call)
        elif self._late_error is None:
            self._step(call)
        else:
            self._start(call)

    def _start(self, call: Pending) -> None:
        """Begin a call whose turn has come, or end it with an earlier call's error."""
        if call.done or self._late_error is None:
            self._resume(call)
        elif call.mode == "issue":
            self._finish(call, self._late_error)  # the exception would have skipped this call
        else:
            self._give_late_error(call)

    def _resume(self, call: Pending) -> None:
        """Go on with a call, or park it while another holds the GIL or a delay lasts."""
        if call.done:
            return
        held_out = self._exclusive is not None and self._exclusive is not call.request
        if held_out or (self._delays and call.mode != "control"):
            self._parked.append(call)
        elif call.mode == "block" and self._late_error is not None:
            self._give_late_error(call)
        else:
            self._step(call)

    def _give_late_error(self, call: Pending) -> None:
        """End a call with the error of an earlier one."""
        error, self._late_error = self._late_error, None
        call.took_late_error = True
        self._finish(call, error)

    def _step(self, call: Pending) -> None:
        """Run a call until it returns, raises or blocks."""
        try:
            wait = next(call.steps)
            while wait.signal is not None and wait.signal.done:
                wait = next(call.steps)
        except StopIteration as returned:
            call.value = returned.value
            if call.value is not None:
                self.log.emit(HostReturned(call.value), call.request)
            self._finish(call, None)
        except Failure as failure:
            self._finish(call, self.raised(failure, call.request))
        else:
            call.wait = wait
            self._blocked[call] = None
            if call.mode == "issue":
                self._holder = call
            resume = _Resume(call, wait)
            if wait.signal is not None:
                wait.signal.subscribe(self, resume)
            call.timer = None if wait.until is None else self.send_at(wait.until, resume)

    def _finish(self, call: Pending, error: Exception | None) -> None:
        """Mark a call as over, let go of what it held back, and wake whoever awaits it."""
        call.done = True
        call.error = error
        self._blocked.pop(call, None)
        if self._holder is call:
            self._holder = None
        if self._exclusive is call.request:
            self._exclusive = None
        if error is not None and call.mode == "issue":
            self.raise_later(error)
        op = call.op
        if error is not None and op is not None and op.worker is None and not op.done:
            op.end("withdrawn", self.engine.now())
        if call.future is not None:
            wake(call.future)

    @staticmethod
    def _take_error(call: Pending) -> Exception:
        error, call.error = call.error, None
        assert error is not None
        return error
