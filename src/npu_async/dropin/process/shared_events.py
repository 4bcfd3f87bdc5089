"""Events that several processes record and wait for."""

import functools
import threading
import time
from typing import NamedTuple

from npu_async.device.ops import Op
from npu_async.dropin.clock.library import keep_real_time
from npu_async.dropin.native.load import native
from npu_async.dropin.process.bridge import Bridge
from npu_async.dropin.process.shared_memory import Slots
from npu_async.events import inputs
from npu_async.runtime.storage_calls import when_reached

_POLL_SECONDS = 0.001


class SharedEvent(NamedTuple):
    slots: Slots
    index: int  # type: ignore[assignment]

    @property
    def recorded(self) -> int:
        return int(self.slots.values[self.index])

    def count_record(self) -> int:
        self.slots.values[self.index] += 1
        return self.recorded

    def has_reached(self, record: int) -> bool:
        return bool(self.slots.values[self.index + 1] >= record)

    def reach(self, record: int) -> None:
        if not self.has_reached(record):
            self.slots.values[self.index + 1] = record


class SharedEvents:
    """The program's threads call it."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._watched: list[tuple[SharedEvent, int, Op]] = []
        self._lock = threading.Lock()

    def record(self, event: SharedEvent, device: int, stream: int) -> None:
        bridge = self._bridge
        marker = bridge.call(inputs.RecordEvent(native.new_handle(), device=device, stream=stream))
        reach = functools.partial(event.reach, event.count_record())
        bridge.do(lambda: when_reached(bridge.process, marker, reach))

    def wait(self, event: SharedEvent, device: int, stream: int) -> None:
        if watched := self._watch(event, device):
            call = inputs.WaitEvent(target=watched[0], device=device, stream=stream)
            self._bridge.call(call, watched[1])

    def synchronize(self, event: SharedEvent, device: int) -> None:
        if watched := self._watch(event, device):
            call = inputs.SynchronizeEvent(target=watched[0], device=device)
            self._bridge.call(call, watched[1])

    def _watch(self, event: SharedEvent, device: int) -> tuple[int, Op] | None:
        """The core's stand-in for its latest record, unless that has been reached."""
        record = event.recorded
        if event.has_reached(record):
            return None
        call = inputs.WatchEvent(native.new_handle(), device=device)
        foreign = self._bridge.call(call)
        with self._lock:
            if not self._watched:
                threading.Thread(target=self._poll, name="npu_async events", daemon=True).start()
            self._watched.append((event, record, foreign))
        return call.op, foreign

    def _poll(self) -> None:
        keep_real_time()
        while True:
            time.sleep(_POLL_SECONDS)
            with self._lock:
                watched, self._watched = self._watched, []
                for event, record, foreign in watched:
                    if event.has_reached(record):
                        self._bridge.loop.submit(functools.partial(self._tell, foreign))
                    elif not foreign.done:
                        self._watched.append((event, record, foreign))
                if not self._watched:
                    return

    def _tell(self, foreign: Op) -> None:
        process, watch = self._bridge.process, foreign.request
        assert isinstance(watch, inputs.WatchEvent)
        if process.ended is None:
            process.call(inputs.EventReached(target=watch.op, device=watch.device), foreign)
