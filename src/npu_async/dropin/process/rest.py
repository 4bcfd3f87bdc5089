"""A process's waits for the whole job to be at rest."""

import time

from npu_async.dropin.job import wire
from npu_async.dropin.process.bridge import Bridge


class Rest:
    """On the core's thread, but for `note_poll`."""

    def __init__(self, bridge: Bridge) -> None:
        self.fired: list[int] = []
        self._bridge, self._process = bridge, bridge.process
        self._asked: dict[object, tuple[float, float]] = {}  # for how long, and since when
        self._granted: set[object] = set()
        self._polled_at = -1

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
