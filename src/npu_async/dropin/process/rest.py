"""Keeps a process's waits for the whole job to be at rest."""

import time
from typing import NamedTuple

from npu_async.dropin.job import wire
from npu_async.dropin.process.core_thread import CoreThread


class _Question(NamedTuple):
    """For how long someone wants the job to have been at rest, and when they asked."""

    seconds: float
    since: float


class Rest:
    """Knows who waits for the job to be at rest. All but `note_poll` runs on the core's thread."""

    def __init__(self, core: CoreThread) -> None:
        self.fired: list[int] = []  # the faults that had fired when the job was last at rest
        self._core, self._process = core, core.process
        self._asked: dict[object, _Question] = {}  # by who has asked
        self._granted: set[object] = set()
        self._polled_at = -1

    @property
    def wanted(self) -> float | None:
        """The shortest rest of the job that someone here waits for, in seconds."""
        waiting = (asked.seconds for who, asked in self._asked.items() if who not in self._granted)
        return min(waiting, default=None)

    @property
    def program_waits(self) -> bool:
        """Whether the program is blocked in a call, or polls an op that is not over."""
        devices = self._process.devices.values()
        polls = self._polled_at == self._core.ops and any(
            device.queue.unfinished() for device in devices
        )
        return polls or self._core.is_waited_in

    def note_poll(self) -> None:
        """Note that the program has asked about an op, and found it unfinished."""
        self._polled_at = self._core.ops

    def ask(self, who: object, seconds: float) -> None:
        """Begin to wait for the job to be at rest for so long, unless `who` waits already."""
        self._asked.setdefault(who, _Question(seconds, time.monotonic()))

    def withdraw(self, who: object) -> None:
        """End a wait, be it granted or not."""
        self._asked.pop(who, None)
        self._granted.discard(who)

    def has_waited(self, who: object) -> bool:
        """Return whether the job has been at rest for as long as `who` asked."""
        return who in self._granted

    def hear(self, rest: wire.AtRest) -> None:
        """Grant the waits that the rest which the coordinator reports is long enough for."""
        self.fired, now = rest.fired, time.monotonic()
        for who, asked in self._asked.items():
            if asked.seconds <= min(rest.seconds, now - asked.since):
                self._granted.add(who)
