"""Starts a side stream late, as a busy device may, so that a missing wait gives stale data."""

import asyncio
from collections import Counter

from npu_async.dropin.process.bridge import Bridge
from npu_async.dropin.process.stream_hold import StreamHold
from npu_async.events import inputs
from npu_async.settings.limits import MILLISECOND

_LONGEST = 200 * MILLISECOND
_MOST_OPS = 32  # in one hold, since a queued op costs twice its time
_MOST_HOLDS = 8  # of one stream. A missing wait is missing from the first steps too
# Any other call may wait for a held op, and so ends every hold.
_NOT_WAITING = {
    inputs.Launch,
    inputs.Allocate,
    inputs.Free,
    inputs.Access,
    inputs.FirstUse,
    inputs.NewStream,
    inputs.RecordEvent,
    inputs.RecordStream,
}
Place = tuple[int, int]  # a device and a stream


class SlowStreams:
    """A stream is held at its first op, and at its first after each wait. On the core's thread."""

    def __init__(self, bridge: Bridge) -> None:
        self._loop, self._process = bridge.loop, bridge.process
        self._holds: dict[Place, tuple[StreamHold, asyncio.TimerHandle]] = {}
        self._times_held: Counter[Place] = Counter()
        self._running: set[Place] = set()  # those that have been held since their last wait
        self._ops = 0
        bridge.before_call = self._before_call

    def is_due(self, place: Place) -> bool:
        return place[1] != 0 and place not in self._running

    def holds(self, place: Place) -> bool:
        """Whether the stream's next op has to be queued."""
        if self.is_due(place):
            self._hold(place)
        if place in self._holds:
            self._ops += 1
            if self._ops > _MOST_OPS:
                self.release()
        return place in self._holds

    def _hold(self, place: Place) -> None:
        timer = self._loop.call_at_ns(self._loop.now_ns + _LONGEST, self.release)
        self._holds[place] = StreamHold(self._process, *place), timer
        self._times_held[place] += 1
        self._running.add(place)

    def _before_call(self, call: inputs.Call) -> None:
        if self._holds and type(call) not in _NOT_WAITING:
            self.release()
        if type(call) is inputs.WaitEvent:
            place = call.device or 0, call.stream or 0
            if self._times_held[place] < _MOST_HOLDS:
                self._running.discard(place)

    def release(self) -> None:
        holds, self._holds, self._ops = self._holds, {}, 0
        for hold, timer in holds.values():
            timer.cancel()
            hold.release()
