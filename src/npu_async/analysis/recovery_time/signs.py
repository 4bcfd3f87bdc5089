"""Which events of a process show that it has met a failure, and whether a timer was the cause."""

from typing import NamedTuple

from npu_async.analysis.explain.timers import is_timeout
from npu_async.events import derived, inputs
from npu_async.events.base import Event


class Sign(NamedTuple):
    """An event by which a program, or its launcher, can know of a failure."""

    event: Event
    timeout: Event | None  # the timer's own event, if one has led to this
    is_from_the_runtime: bool  # or else the program has acted for a reason that the log lacks


class Signs:
    """Is shown the events that are not routine, of a log or of a play, and picks out the signs."""

    def __init__(self) -> None:
        self._troubles: dict[int | None, Event] = {}  # by `seq`

    def of(self, event: Event) -> Sign | None:
        """Take the next event, and return its sign if it is one."""
        cause = self._troubles.get(event.cause)
        self._troubles[event.seq] = event
        timeout = event if is_timeout(event) else None
        # A watchdog's timeout tells the program nothing, unless it ends a wait or the process.
        if isinstance(cause, derived.WatchdogTimeout):
            timeout = cause
        match event:
            case derived.HostRaised(reason="out-of-memory"):
                return None  # The device goes on, and so may the program.
            case derived.HostRaised() if cause is not None or timeout is not None:
                return Sign(event, timeout, is_from_the_runtime=True)
            case derived.DeviceFailed() | derived.RankDied(reason="watchdog"):
                return Sign(event, timeout, is_from_the_runtime=True)
            case inputs.StopDevice() | derived.RankDied(reason="lost"):
                return Sign(event, None, is_from_the_runtime=False)
        return None
