"""Whether a process can do nothing more by itself, and its waits for the whole job to be so."""

import time

from npu_async.device.device import Device
from npu_async.dropin.job import wire
from npu_async.dropin.process.bridge import Bridge
from npu_async.settings.limits import MILLISECOND

_IDLE_SECONDS = 0.3  # for a program that waits outside the emulator, where that cannot be seen
_SOON = 20 * MILLISECOND


class Rest:
    """On the core's thread, but for `note_poll`."""

    def __init__(self, bridge: Bridge) -> None:
        self.fired: list[int] = []
        self._bridge, self._process = bridge, bridge.process
        self._asked: dict[object, tuple[float, float]] = {}  # for how long, and since when
        self._granted: set[object] = set()
        self._polled_at = -1
        self._progress = (0, time.monotonic())

    @property
    def wanted(self) -> float | None:
        """The shortest rest of the job that someone here waits for, in seconds."""
        waiting = (seconds for who, (seconds, _) in self._asked.items() if who not in self._granted)
        return min(waiting, default=None)

    @property
    def program_waits(self) -> bool:
        devices = self._process.devices.values()
        polls = self._polled_at == self._bridge.ops and any(
            each.queue.unfinished() for each in devices
        )
        return polls or self._bridge.is_waited_in

    @property
    def is_at_rest(self) -> bool:
        process, now = self._process, time.monotonic()
        if process.host.wakes_before(self._bridge.loop.now_ns + _SOON):
            return False
        is_blocked = self.program_waits or any(map(self._is_out, process.devices.values()))
        if is_blocked or self._bridge.ops != self._progress[0]:
            self._progress = (self._bridge.ops, now)
        return is_blocked or now - max(self._progress[1], self._bridge.last_busy()) > _IDLE_SECONDS

    def note_poll(self) -> None:
        self._polled_at = self._bridge.ops

    def ask(self, who: object, seconds: float | None) -> None:
        """None withdraws the question."""
        if seconds is None:
            self._asked.pop(who, None)
            self._granted.discard(who)
        else:
            self._asked.setdefault(who, (seconds, time.monotonic()))

    def has_waited(self, who: object) -> bool:
        return who in self._granted

    def hear(self, rest: wire.AtRest) -> None:
        self.fired, now = rest.fired, time.monotonic()
        for who, (seconds, since) in self._asked.items():
            if seconds <= min(rest.seconds, now - since):
                self._granted.add(who)

    def _is_out(self, device: Device) -> bool:
        """Whether it takes no more ops, and the program knows."""
        error = device.error
        is_seen = error is not None and error.event.seq < self._process.host.last_raised
        return is_seen or device.stopped is not None
