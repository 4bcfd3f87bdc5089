"""Streams and events. The native side knows an event only by its handle."""

from typing import NamedTuple

from npu_async.device.ops import Op
from npu_async.dropin.native.load import native
from npu_async.dropin.process.session import Session
from npu_async.events import inputs


class Mark(NamedTuple):
    """What an event was last recorded as, or one of a work's calls."""

    id: int
    op: Op
    device: int


class Streams:
    def __init__(self, session: Session, marks: dict[int, list[Mark]]) -> None:
        self._session = session
        self._call = session.call
        self._marks = marks

    def new_stream(self, device: int, priority: int) -> int:
        return self.draw_stream(device, "high" if priority < 0 else "normal")

    def draw_stream(self, device: int, pool: str) -> int:
        return int(self._call(inputs.NewStream(pool, device=device)))

    def query_stream(self, device: int, stream: int) -> bool:
        return bool(self._call(inputs.QueryStream(device=device, stream=stream)))

    def has_work(self, device: int, stream: int) -> bool:
        """Unlike a query, it raises no error of the device. A race check has to assume so."""
        streams = self._session.process.devices[device].streams
        return self._session.checks_races or streams[stream].unfinished() is not None

    def synchronize_stream(self, device: int, stream: int) -> None:
        self._call(inputs.Synchronize(device=device, stream=stream))

    def synchronize_device(self, device: int) -> None:
        self._call(inputs.Synchronize(device=device))

    def record_event(self, handle: int, device: int, stream: int, work: int) -> None:
        if work:
            self._marks[handle] = self._marks[work]
            return
        call = inputs.RecordEvent(native.new_handle(), device=device, stream=stream)
        self._marks[handle] = [Mark(call.op, self._call(call), device)]

    def wait_event(self, handle: int, device: int, stream: int) -> None:
        for mark in self._marks[handle]:
            self._call(inputs.WaitEvent(target=mark.id, device=device, stream=stream), mark.op)

    def query_event(self, handle: int) -> bool:
        return all(
            self._call(inputs.QueryEvent(target=mark.id, device=mark.device), mark.op)
            for mark in self._marks[handle]
        )

    def synchronize_event(self, handle: int, timed: bool = False) -> None:
        for mark in self._marks[handle]:
            self._call(inputs.SynchronizeEvent(timed, target=mark.id, device=mark.device), mark.op)

    def event_time(self, handle: int) -> int:
        self.synchronize_event(handle, timed=True)
        return self._marks[handle][-1].op.ended_ns
