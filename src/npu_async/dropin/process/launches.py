"""Decides whether each op runs at once or is queued, and counts optimizer steps."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from npu_async.device.ops import Op
from npu_async.device.stream import Stream
from npu_async.dropin.native.load import native
from npu_async.dropin.native.values import IssuedOp, StreamCount
from npu_async.dropin.notes import note
from npu_async.dropin.process.bridge import Bridge
from npu_async.dropin.process.core_thread import Request
from npu_async.dropin.process.landings import Landings
from npu_async.dropin.process.streams import takes_tasks
from npu_async.errors import Failure
from npu_async.events import graphs, inputs
from npu_async.runtime.free_run import free_launches, free_streams
from npu_async.settings.limits import SECOND
from npu_async.settings.real_time import LIMITS

_GRACE = int(LIMITS.launch_grace * SECOND)
# A queued op's outputs take real memory until it has run, where hardware would reuse blocks.
_MAX_QUEUED_BYTES = 1 << 30


class _Queued(NamedTuple):
    """An op that was queued, and the bytes that its outputs hold until it has run."""

    op: Op
    nbytes: int


class Launches:
    """Implements `LaunchHooks`, and works the gate.

    `open_gate`, `count` and `free_launches` run on the core's thread, and the other methods on the
    program's.
    """

    def __init__(self, bridge: Bridge, landings: Landings | None) -> None:
        self._bridge = bridge
        self._process = bridge.process
        self._landings = landings
        self._given_up_on: dict[Stream, Op] = {}  # the op that a wait for each stream failed at
        self._queued: deque[_Queued] = deque()
        self._queued_bytes = 0
        self._lock = threading.Lock()

    def open_gate(self) -> None:
        """Tell the native side which streams are free, and how many ops may run on them."""
        process = self._process
        native.set_check_views(process.unsafe.can_refuse())
        if count := self.free_launches():
            devices = process.devices.values()
            free = [(device.index, stream) for device in devices for stream in free_streams(device)]
            native.open_gate(free, count)

    def count(self, passed: Iterable[StreamCount]) -> None:
        """Log the ops that have run without a call of their own into the core."""
        for count in passed:
            self._process.call(inputs.Launches(count.ops, device=count.device, stream=count.stream))

    def admit(self, op: IssuedOp, blocking: bool) -> bool:
        """Return whether the op may run now. For a blocking op, wait until it may."""
        if not blocking and op.graph is None and self._holds_too_much():
            note("the host waits for a stream, unlike on hardware, as queued ops hold over 1 GiB")
            blocking = True
        if self._bridge.ask(_Admission(self, op, self._bridge, self._given_up_on)):
            return True
        if blocking:
            self._bridge.call(_as_call(op), lambda: None)
            wait = inputs.Synchronize(copy=op.name == "copy_", within_op=True)
            wait.device, wait.stream = op.device, op.stream
            self._bridge.call(wait)
        return blocking

    def queue(self, op: IssuedOp, body: Callable[[], str | None], new_bytes: int) -> None:
        """Have the op's stream run `body`, and make an error in that an error of the kernel."""
        call = _as_call(op)

        def fail(error: Exception, is_bad_index: bool) -> None:
            self._process.call(inputs.kernel_error(error, is_bad_index, inside=call.op), error)

        def run() -> None:
            try:
                bad_index_text = body()
            except Exception as error:
                fail(error, is_bad_index=False)
                return
            if bad_index_text is not None:
                fail(IndexError(bad_index_text), is_bad_index=True)

        kernel = self._bridge.call(call, run)
        with self._lock:
            self._queued.append(_Queued(kernel, new_bytes))
            self._queued_bytes += new_bytes

    def run_in_order(self, op: IssuedOp, body: Callable[[], None]) -> None:
        """Run a function as a launch: now if its stream is free, and else when that gets to it."""
        if self.admit(op, blocking=False):
            body()
        else:
            self.queue(op, body, 0)

    def step(self, device: int | None) -> None:
        """Count an optimizer's step.

        The step is a launch, so that a fault which it triggers acts in the stream's order.
        """
        device = self._process.log.device if device is None else device  # as with offloading
        if device in self._process.devices and not self._process.devices[device].is_healthy:
            return  # only the step's own ops may raise
        stream = native.current_stream(device)
        if takes_tasks(self._process, device, stream):  # Each replay is then a step.
            self._bridge.call(graphs.CaptureLaunch(inputs.STEP, (), device=device, stream=stream))
        else:
            self.issue_step(IssuedOp(inputs.STEP, device, stream))

    def issue_step(self, op: IssuedOp) -> None:
        call = _as_call(op)
        self._bridge.call(call, lambda: self._process.call(inputs.KernelStep(inside=call.op)))

    def check_safe(self, block: int) -> None:
        """Raise if the block is marked as unsafe."""
        try:
            self._process.unsafe.check([block])
        except Failure as failure:
            raise self._process.host.to_exception(failure) from None

    def free_launches(self, blocks: list[int] | None = None) -> int:
        """Return how many ops may run before a fault, a landing or an unsafe mark must see one."""
        count = free_launches(self._process, blocks)
        return count if self._landings is None else min(count, self._landings.free_launches())

    def _holds_too_much(self) -> bool:
        """Return whether the outputs of queued ops take so much memory that the host must wait."""
        with self._lock:
            while self._queued and self._queued[0].op.done:
                self._queued_bytes -= self._queued.popleft().nbytes
            return self._queued_bytes > _MAX_QUEUED_BYTES


class _Admission(Request):
    """Asks whether one op may run at once, and waits a little for its stream if that may help."""

    def __init__(
        self, launches: Launches, op: IssuedOp, bridge: Bridge, given_up_on: dict[Stream, Op]
    ) -> None:
        super().__init__()
        self._launches, self._op, self._given_up_on = launches, op, given_up_on
        self._process, self._loop = bridge.process, bridge.loop
        self._blocks = [tensor.block or 0 for tensor in op.tensors]
        self._deadline = 0  # on the loop's clock, from when the request has begun
        self._alarm: asyncio.Handle | None = None

    def begin(self) -> None:
        self._deadline = self._loop.now_ns + _GRACE
        if self._op.stream not in self._process.device_at(self._op.device).streams:
            raise RuntimeError(f"the device has no stream with the id {self._op.stream}")

    def is_over(self) -> bool:
        op, device = self._op, self._process.devices[self._op.device]
        stream = device.streams[op.stream]
        may_run = device.is_healthy and self._launches.free_launches(self._blocks) > 0
        ahead = stream.unfinished()
        if may_run and ahead is None:
            self._launches.count([StreamCount(op.device, op.stream, ops=1)])
            self.value = True
        elif may_run and ahead is not None and self._is_worth_a_wait(stream):
            if self._loop.now_ns < self._deadline:
                self._wake_at_deadline()
                return False
            self._given_up_on[stream] = ahead
        if self._alarm is not None:
            self._alarm.cancel()
        return True

    def _is_worth_a_wait(self, stream: Stream) -> bool:
        """Return whether the stream may soon be free: no wait for it has failed, nor any rank."""
        if self._op.graph is not None:  # A task costs no more when it is queued.
            return False
        given_up = self._given_up_on.get(stream)
        return (given_up is None or given_up.done) and not self._process.log.outages

    def _wake_at_deadline(self) -> None:
        """Set a timer that does nothing, so that the loop settles and asks again in time."""
        if self._alarm is None:
            self._alarm = self._loop.call_at_ns(self._deadline, lambda: None)


def _as_call(op: IssuedOp) -> inputs.LaunchCall:
    """Return the input event for an op, under a new handle."""
    call = inputs.LaunchCall(native.new_handle(), op.name, op.tensors, 0, copies=op.destinations)
    call.device, call.stream, call.replay_of = op.device, op.stream, op.graph
    return call
