"""Decides whether each op runs at once or is queued, and counts optimizer steps."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from npu_async.device.ops import Op
from npu_async.device.stream import Stream
from npu_async.dropin.native.load import native
from npu_async.dropin.native.values import IssuedOp, StreamCount
from npu_async.dropin.process.bridge import Bridge, Request
from npu_async.dropin.process.landings import STEP, Landings
from npu_async.errors import Failure, reason_of, repeatable_text
from npu_async.events import inputs
from npu_async.runtime.free_run import free_launches, free_streams
from npu_async.settings.limits import SECOND
from npu_async.settings.real_time import LIMITS

_GRACE = int(LIMITS.launch_grace * SECOND)
# A queued op's outputs take real memory until it has run, where hardware would reuse blocks.
_MAX_QUEUED_BYTES = 1 << 30


class Launches:
    """`open_gate` and `count` run on the core's thread, and the rest on the program's."""

    def __init__(self, bridge: Bridge, landings: Landings | None) -> None:
        self._bridge = bridge
        self._process = bridge.process
        self._landings = landings
        self._given_up_on: dict[Stream, Op] = {}
        self._queued: deque[tuple[Op, int]] = deque()  # with the bytes of each one's outputs
        self._queued_bytes = 0
        self._lock = threading.Lock()

    def open_gate(self) -> None:
        process = self._process
        native.set_check_views(process.unsafe.can_refuse())
        if count := self._free_launches():
            devices = process.devices.items()
            free = [(index, stream) for index, each in devices for stream in free_streams(each)]
            native.open_gate(free, count)

    def count(self, passed: Iterable[StreamCount]) -> None:
        for count in passed:
            self._process.call(inputs.Launches(count.ops, device=count.device, stream=count.stream))

    def admit(self, op: IssuedOp, blocking: bool) -> bool:
        blocking = blocking or self._holds_too_much()
        if self._bridge.ask(lambda request: self._try(request, op)):
            return True
        if blocking:
            self._bridge.call(_as_call(op), lambda: None)
            wait = inputs.Synchronize(copy=op.name == "copy_", within_op=True)
            wait.device, wait.stream = op.device, op.stream
            self._bridge.call(wait)
        return blocking

    def queue(self, op: IssuedOp, body: Callable[[], str | None], new_bytes: int) -> None:
        call = _as_call(op)

        def fail(error: Exception, is_bad_index: bool) -> None:
            failed = inputs.KernelError(repeatable_text(error), is_bad_index, inside=call.op)
            failed.reason = reason_of(error)
            self._process.call(failed, error)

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
            self._queued.append((kernel, new_bytes))
            self._queued_bytes += new_bytes

    def step(self, device: int | None) -> None:
        """As a launch, so that a fault which it triggers acts in the stream's order."""
        device = self._process.log.device if device is None else device  # as with offloading
        if device in self._process.devices and not self._process.devices[device].is_healthy:
            return  # only the step's own ops may raise
        call = _as_call(IssuedOp(STEP, device, native.current_stream(device)))
        self._bridge.call(call, lambda: self._process.call(inputs.KernelStep(inside=call.op)))

    def check_safe(self, block: int) -> None:
        try:
            self._process.unsafe.check([block])
        except Failure as failure:
            raise self._process.host.to_exception(failure) from None

    def _free_launches(self, blocks: list[int] | None = None) -> int:
        count = free_launches(self._process, blocks)
        return count if self._landings is None else min(count, self._landings.free_launches())

    def _holds_too_much(self) -> bool:
        with self._lock:
            while self._queued and self._queued[0][0].done:
                self._queued_bytes -= self._queued.popleft()[1]
            return self._queued_bytes > _MAX_QUEUED_BYTES

    def _try(self, request: Request, op: IssuedOp) -> None:
        process, loop = self._process, self._bridge.loop
        device = process.device_at(op.device)
        stream = _find_stream(device.streams, op.stream)
        blocks = [tensor.block or 0 for tensor in op.tensors]
        deadline = loop.now_ns + _GRACE
        alarm: list[Any] = []

        def is_over() -> bool:
            may_run = device.is_healthy and self._free_launches(blocks) > 0
            ahead = stream.unfinished()
            if may_run and ahead is None:
                self.count([StreamCount(op.device, op.stream, ops=1)])
                request.value = True
            elif may_run and ahead is not None and self._is_worth_a_wait(stream):
                if loop.now_ns < deadline:
                    alarm[:] = alarm or [loop.call_at_ns(deadline, int)]
                    return False
                self._given_up_on[stream] = ahead
            for timer in alarm:
                timer.cancel()
            return True

        request.is_over = is_over

    def _is_worth_a_wait(self, stream: Stream) -> bool:
        given_up = self._given_up_on.get(stream)
        return (given_up is None or given_up.done) and not self._process.log.outages


def _find_stream(streams: dict[int, Stream], stream_id: int) -> Stream:
    if stream_id not in streams:
        raise RuntimeError(f"the device has no stream with the id {stream_id}")
    return streams[stream_id]


def _as_call(op: IssuedOp) -> inputs.Launch:
    handle, device, stream = native.new_handle(), op.device, op.stream
    return inputs.Launch(
        handle, op.name, op.tensors, 0, copies=op.destinations, device=device, stream=stream
    )
