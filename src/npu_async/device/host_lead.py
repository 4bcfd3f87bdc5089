"""Says when a script's host would find that its streams have caught up."""

from collections import deque

from npu_async.engine.actor import Signal

# This is a choice. On hardware it depends on how fast the host and the device are.
_WAITS_AHEAD = 4


class HostLead:
    """Stands for the events that the allocator records when a block of two streams is freed.

    A script's ops run on the wall clock, so the state of its streams differs from run to run. The
    host is instead taken to be a few waits between streams ahead, until it waits itself.
    """

    def __init__(self) -> None:
        self._waits = 0
        self._markers: deque[tuple[int, Signal]] = deque()  # with the waits before each

    def marker(self) -> Signal:
        """Return a signal that is set when the streams have done all that they have now."""
        if not self._markers or self._markers[-1][0] != self._waits:
            self._markers.append((self._waits, Signal()))
        return self._markers[-1][1]

    def note_stream_wait(self) -> None:
        """Note that a stream has been told to wait for an event or a work."""
        self._waits += 1
        if self._markers and self._waits - self._markers[0][0] > _WAITS_AHEAD:
            self._markers.popleft()[1].set()

    def note_host_wait(self) -> None:
        """Note that the host waits for the device, a stream or an event."""
        while self._markers:
            self._markers.popleft()[1].set()
