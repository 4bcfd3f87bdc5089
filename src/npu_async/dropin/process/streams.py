"""Serves streams and events. The native side knows an event only by its handle."""

from typing import NamedTuple

from npu_async.device.downloads import Downloads
from npu_async.device.graph import CapturedEvent
from npu_async.device.ops import Op
from npu_async.device.stream import Stream
from npu_async.dropin.native import rules
from npu_async.dropin.native.load import native
from npu_async.dropin.process.accesses import find_every_line
from npu_async.dropin.process.bridge import Bridge
from npu_async.events import graphs, inputs
from npu_async.hccl.work import Work
from npu_async.runtime.process import Process


class Awaited(NamedTuple):
    """An op that a handle stands for: an event's latest record, or one of a work's collectives."""

    id: int
    op: Op
    device: int


def find_stream(process: Process, device: int, stream: int) -> Stream | None:
    """Return a stream if it exists. Unlike `Process.stream`, any thread may call this."""
    opened = process.devices.get(device)
    return None if opened is None else opened.streams.get(stream)


def takes_tasks(process: Process, device: int, stream: int) -> bool:
    found = find_stream(process, device, stream)
    return found is not None and found.takes_tasks


def wait_on_stream(
    bridge: Bridge, kind: type[inputs.CallOnOp], target: Awaited, device: int, stream: int
) -> None:
    """Make a stream wait for an op by a call of that kind, unless either is within a capture."""
    if isinstance(target.op, CapturedEvent) or takes_tasks(bridge.process, device, stream):
        kind = graphs.CaptureWait
    bridge.call(kind(target=target.id, device=device, stream=stream), target.op)


class Streams:
    """Implements `StreamHooks`. The program's threads call it."""

    def __init__(self, bridge: Bridge, downloads: Downloads) -> None:
        self.awaited: dict[int, list[Awaited]] = {}  # by the handle of an event or a work
        self._bridge, self._call, self._process = bridge, bridge.call, bridge.process
        self._downloads = downloads

    def forget(self, handle: int) -> None:
        """Let go of the ops of an event or a work that the program has dropped.

        This runs on the core's thread.
        """
        for target in self.awaited.pop(handle, ()):
            memory = target.op.memory if isinstance(target.op, Work) else None
            if memory is not None and memory.holds_blocks and self._process.ended is None:
                call = inputs.DropWork(target=target.id, device=target.device)
                self._process.call(call, target.op)

    def new_stream(self, device: int, priority: int) -> int:
        return self.draw_stream(device, "high" if priority < 0 else "normal")

    def draw_stream(self, device: int, pool: str) -> int:
        """Return the id of the next stream of one of the device's pools."""
        find_every_line()
        return int(self._call(inputs.NewStream(pool, device=device)))

    def query_stream(self, device: int, stream: int) -> bool:
        if is_over := bool(self._call(inputs.QueryStream(device=device, stream=stream))):
            self._downloads.deliver_arrived()
        return is_over

    def synchronize_stream(self, device: int, stream: int) -> None:
        rules.report_sync()
        self._call(inputs.Synchronize(device=device, stream=stream))
        self._downloads.deliver_arrived()

    def synchronize_device(self, device: int) -> None:
        self._call(inputs.Synchronize(device=device))
        self._downloads.deliver_arrived()

    def record_event(self, handle: int, device: int, stream: int, work: int) -> None:
        """Record the event on the stream, or make it stand for `work` unless that is 0."""
        if work:
            self.awaited[handle] = self.awaited[work]
        else:
            is_captured = takes_tasks(self._process, device, stream)
            kind = graphs.CaptureRecord if is_captured else inputs.RecordEvent
            call = kind(native.new_handle(), device=device, stream=stream)
            self.awaited[handle] = [Awaited(call.op, self._call(call), device)]

    def wait_event(self, handle: int, device: int, stream: int) -> None:
        """Make the stream wait for the event."""
        for target in self.awaited[handle]:
            wait_on_stream(self._bridge, inputs.WaitEvent, target, device, stream)

    def query_event(self, handle: int) -> bool:
        is_over = all(
            self._call(inputs.QueryEvent(target=target.id, device=target.device), target.op)
            for target in self.awaited[handle]
        )
        if is_over:
            self._downloads.deliver_arrived()
        return is_over

    def synchronize_event(self, handle: int, timed: bool = False) -> None:
        for target in self.awaited[handle]:
            self._call(
                inputs.SynchronizeEvent(timed, target=target.id, device=target.device), target.op
            )
        self._downloads.deliver_arrived()

    def event_time(self, handle: int) -> int:
        """Wait for the event, and return when it was reached, in nanoseconds."""
        self.synchronize_event(handle, timed=True)
        return self.awaited[handle][-1].op.ended_ns
