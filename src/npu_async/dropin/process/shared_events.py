"""Events that several processes record and wait for."""

import functools
import threading
import time
from typing import NamedTuple

from npu_async.device.ops import Op
from npu_async.dropin.clock.library import keep_real_time
from npu_async.dropin.native.load import native
from npu_async.dropin.process.bridge import Bridge
from npu_async.dropin.process.own_threads import own_thread
from npu_async.dropin.process.shared_memory import Slots
from npu_async.events import inputs
from npu_async.runtime.storage_calls import when_reached

_POLL_SECONDS = 0.001


class SharedEvent(NamedTuple):
    """Two numbers in shared memory: how many records were made, and the latest one reached."""

    slots: Slots
    index: int  # type: ignore[assignment]

    @property
    def recorded(self) -> int:
        return int(self.slots.values[self.index])

    def count_record(self) -> int:
        """Count a new record, and return its number."""
        self.slots.values[self.index] += 1
        return self.recorded

    def has_reached(self, record: int) -> bool:
        return bool(self.slots.values[self.index + 1] >= record)

    def reach(self, record: int) -> None:
        """Tell every process that a stream has reached this record."""
        if not self.has_reached(record):
            self.slots.values[self.index + 1] = record


class _Watched(NamedTuple):
    """One record of a shared event, and the op that stands for it in this process's core."""

    event: SharedEvent
    record: int
    op_id: int
    op: Op


class SharedEvents:
    """Records shared events and waits for them. The program's threads call it."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._watched: list[_Watched] = []
        self._lock = threading.Lock()

    def record(self, event: SharedEvent, device: int, stream: int) -> None:
        bridge = self._bridge
        marker = bridge.call(inputs.RecordEvent(native.new_handle(), device=device, stream=stream))
        reach = functools.partial(event.reach, event.count_record())
        bridge.do(lambda: when_reached(bridge.process, marker, reach))

    def wait(self, event: SharedEvent, device: int, stream: int) -> None:
        """Make a stream wait for the event's latest record."""
        if watched := self._watch(event, device):
            call = inputs.WaitEvent(target=watched.op_id, device=device, stream=stream)
            self._bridge.call(call, watched.op)

    def synchronize(self, event: SharedEvent, device: int) -> None:
        """Make the host wait for the event's latest record."""
        if watched := self._watch(event, device):
            call = inputs.SynchronizeEvent(target=watched.op_id, device=device)
            self._bridge.call(call, watched.op)

    def _watch(self, event: SharedEvent, device: int) -> _Watched | None:
        """Start to watch the event's latest record, or return None if that has been reached."""
        record = event.recorded
        if event.has_reached(record):
            return None
        call = inputs.WatchEvent(native.new_handle(), device=device)
        watched = _Watched(event, record, call.op, self._bridge.call(call))
        with self._lock:
            if not self._watched:
                own_thread("events", self._poll).start()
            self._watched.append(watched)
        return watched

    def _poll(self) -> None:
        """Read the watched events until none is left, since their writers send no message."""
        keep_real_time()
        while True:
            time.sleep(_POLL_SECONDS)
            with self._lock:
                polled, self._watched = self._watched, []
                for watched in polled:
                    if watched.event.has_reached(watched.record):
                        self._bridge.loop.submit(functools.partial(self._tell_reached, watched.op))
                    elif not watched.op.done:
                        self._watched.append(watched)
                if not self._watched:
                    return

    def _tell_reached(self, foreign: Op) -> None:
        """Complete the op that stands for a record. This runs on the core's thread."""
        process, watch = self._bridge.process, foreign.request
        assert isinstance(watch, inputs.WatchEvent)
        if process.ended is None:
            process.call(inputs.EventReached(target=watch.op, device=watch.device), foreign)
