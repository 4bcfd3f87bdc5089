"""Makes a fault's error, and the stop that follows, land at the same call on every run.

Each rank counts its ops from the fault's point as its own counts give it. The faulty rank's stream
is held until its host has issued enough of them, and then its host until the fault has struck.
Every other host is held after its own number of ops, unless it blocks before. The error is raised,
and a stop begins, only once the whole job is at rest. So whatever the program does about the fault
finds each rank at a place that real time has no part in.
"""

import threading
import time
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from npu_async.device.ops import Kernel, Op
from npu_async.dropin.process.bridge import Bridge, Request
from npu_async.dropin.process.rest import Rest
from npu_async.dropin.process.stream_hold import StreamHold
from npu_async.events import inputs
from npu_async.faults.landing import LATE, ops_until_landing, seeded_landing
from npu_async.faults.plan import Armed
from npu_async.hccl.work import Work
from npu_async.runtime.injector import HOST_KINDS
from npu_async.settings.real_time import LIMITS

STEP = "optimizer step"
_SILENT_KINDS = ("bitflip", "delay")  # no stop follows them
_QUERIES = (inputs.QueryEvent, inputs.QueryStream, inputs.QueryWork)


@dataclass(eq=False)
class _Landing:
    armed: Armed
    counts: str
    is_reached: bool = False
    point: int | None = None  # the number of the op that carries the fault, or would on this rank
    carrier: Op | None = None
    hold: StreamHold | None = None


class Landings:
    """The program's threads call the methods of a `Pacer`. The rest runs on the core's thread."""

    def __init__(self, bridge: Bridge, rest: Rest, fired: Container[int]) -> None:
        self._bridge, self._rest = bridge, rest
        self._process = process = bridge.process
        self._unrun_steps: list[Op] = []
        self._landings = [
            _Landing(armed, armed.fault.landing or seeded_landing(process.job.seed, armed.number))
            for waiting in process.job.plan.waiting.values()
            for armed in waiting
            if armed.number not in fired and armed.fault.at is None and armed.fault.call is None
        ]
        self._has_schedule = bool(self._landings)
        self._raised: set[int] = set()  # the device errors that the program has got, by event

    def before(self, call: inputs.Call) -> None:
        if type(call) is inputs.StopDevice:
            is_main = threading.current_thread() is threading.main_thread()
            self._bridge.ask(lambda request: self._before_stop(request, is_main))
        elif self._landings and call.is_an_op:
            self._bridge.ask(lambda request: self._before_op(request, call))

    def after(self, call: inputs.Call, result: Any) -> None:
        if type(call) in _QUERIES and not result:
            self._rest.note_poll()
        elif self._landings and call.is_an_op:
            self._bridge.ask(lambda request: self._after_op(request, result))

    def before_raising(self) -> None:
        if self._has_schedule and self._unraised_errors():
            self._bridge.ask(self._before_error)

    def free_launches(self) -> int:
        """How many may run before this has to see one."""
        counts = [LATE]
        for landing in self._in_play():
            if landing.point is not None:
                counts.append(0 if self._is_own(landing) else self._ops_left(landing))
            elif landing.armed.fault.op is not None and not landing.is_reached:
                counts.append(landing.armed.fault.op - 1 - self._process.injector.counts[Kernel])
        return max(0, min(counts))

    def on_settled(self) -> None:
        for landing in tuple(filter(self._is_own, self._landings)):
            if landing.hold and self._rest.has_waited(self) and not self._rest.program_waits:
                decided = f"{landing.armed.fault} struck before its host had issued enough ops"
                self._note("landing_hold", decided)
            if self._rest.program_waits or self._rest.has_waited(self):
                self._release(landing)
            is_failing = landing.armed.fault.kind == "link" and self._process.device.is_healthy
            if self._has_fired(landing) and not (is_failing and landing.carrier is None):
                self._finish(landing)
        is_holding = any(landing.hold for landing in self._landings)
        self._rest.ask(self, LIMITS.landing_hold if is_holding else None)

    def _in_play(self) -> list[_Landing]:
        return [
            each
            for each in self._landings
            if each.armed.fault.kind not in (HOST_KINDS if self._is_own(each) else _SILENT_KINDS)
        ]

    def _is_own(self, landing: _Landing) -> bool:
        return landing.armed.fault.rank == self._process.log.rank

    def _has_fired(self, landing: _Landing) -> bool:
        return landing.armed not in self._process.job.plan.waiting[landing.armed.fault.rank]

    def _ops_left(self, landing: _Landing) -> int:
        assert landing.point is not None
        wanted = ops_until_landing(landing.counts, self._process.log.rank, landing.armed.fault.rank)
        return landing.point + wanted - self._bridge.ops

    def _is_its_point(self, landing: _Landing, call: inputs.Call) -> bool:
        fault, injector = landing.armed.fault, self._process.injector
        is_collective = type(call) is inputs.Collective
        if fault.step is not None and getattr(call, "name", None) == STEP:
            self._unrun_steps = [each for each in self._unrun_steps if not each.has_run]
            landing.is_reached |= injector.steps + len(self._unrun_steps) + 1 >= fault.step
        elif count := fault.collective if is_collective else fault.op:
            landing.is_reached |= injector.counts[Work if is_collective else Kernel] + 1 >= count
        needs_collective = landing.armed.waits_for_collective or fault.kind == "link"
        return landing.is_reached and (is_collective or not needs_collective)

    def _before_op(self, request: Request, call: inputs.Call) -> None:
        is_healthy = self._process.device_at(call.device).is_healthy
        for landing in self._in_play() if is_healthy else ():
            if landing.point is None:
                if self._is_its_point(landing, call):
                    landing.point = self._bridge.ops + 1
                    if self._is_own(landing) and self._ops_left(landing) > 1:
                        landing.hold = StreamHold(self._process, call.device, call.stream)
            elif not self._is_own(landing) and self._ops_left(landing) <= 0:
                self._hold_host(request, landing, lambda: False, "no stop came")

    def _after_op(self, request: Request, op: Op) -> None:
        if op.name == STEP:
            self._unrun_steps.append(op)
        for landing in filter(self._is_own, self._in_play()):
            if landing.point is not None:
                landing.carrier = landing.carrier or op
                if self._ops_left(landing) <= 0:
                    self._release(landing)
                    self._await_strike(request, landing)

    def _await_strike(self, request: Request, landing: _Landing) -> None:
        carrier, is_link = landing.carrier, landing.armed.fault.kind == "link"
        assert carrier is not None

        def has_struck() -> bool:
            # A link fails the device only once the communicator has heard of both.
            return carrier.done or (self._has_fired(landing) and not is_link)

        self._hold_host(request, landing, has_struck, "its stream did not reach the fault")

    def _hold_host(
        self, request: Request, landing: _Landing, is_due: Callable[[], bool], why_not: str
    ) -> None:
        def is_over() -> bool:
            devices = self._process.devices.values()
            if is_due() or not all(device.is_healthy for device in devices):
                if self._is_own(landing) and not self._has_fired(landing):
                    landing.is_reached, landing.point, landing.carrier = False, None, None
            elif self._rest.has_waited(request):
                if not (self._is_own(landing) and self._has_fired(landing)):
                    decided = f"its host was not held for {landing.armed.fault}, as {why_not}"
                    self._note("landing_hold", decided)
                self._drop(landing)
            else:
                return False
            self._rest.ask(request, None)
            return True

        self._rest.ask(request, LIMITS.landing_hold)
        request.is_over = is_over

    def _unraised_errors(self) -> set[int]:
        devices = tuple(self._process.devices.values())
        errors = (each.error for each in devices if each.stopped is None)
        return {error.event.seq for error in errors if error is not None} - self._raised

    def _before_error(self, request: Request) -> None:
        self._await_rest(request, "error", lambda: self._raised.update(self._unraised_errors()))

    def _before_stop(self, request: Request, is_main_thread: bool) -> None:
        def finish_fired() -> None:
            for landing in tuple(self._landings):
                if landing.armed.number in self._rest.fired:
                    self._finish(landing)

        request.is_a_wait = is_main_thread  # or else the program runs on beside it
        self._await_rest(request, "stop", finish_fired)

    def _await_rest(self, request: Request, what: str, then: Callable[[], None]) -> None:
        def is_over() -> bool:
            is_at_rest = self._rest.has_waited(request)
            if not is_at_rest and time.monotonic() - request.began < LIMITS.landing_wait:
                return False
            if not is_at_rest:
                decided = f"a rank kept computing, so where the {what} lands depends on real time"
                self._note("landing_wait", decided)
            then()
            self._rest.ask(request, None)
            return True

        self._rest.ask(request, 0)
        request.is_over = is_over

    @staticmethod
    def _release(landing: _Landing) -> None:
        hold, landing.hold = landing.hold, None
        if hold is not None:
            hold.release()

    def _drop(self, landing: _Landing) -> None:
        self._release(landing)
        self._landings = [each for each in self._landings if each is not landing]

    def _finish(self, landing: _Landing) -> None:
        if landing in self._in_play() and self._process.ended is None:
            ops = None if landing.point is None else self._bridge.ops - landing.point
            self._process.call(inputs.Landed(landing.armed.number, ops))
        self._drop(landing)

    def _note(self, limit: str, decided: str) -> None:
        if self._process.ended is None:
            self._bridge.note_limit(limit, decided)
