"""Says from time to time how far a job has come that runs by shapes and may take minutes."""

import time
from collections.abc import Callable

from npu_async.dropin.job.merge import Merger
from npu_async.errors import say

_SECONDS_BETWEEN_LINES = 20


class ProgressClock:
    """Writes a line whenever enough time has passed since the last."""

    def __init__(self) -> None:
        self._began = self._last_line = time.monotonic()

    def write_if_due(self, words: Callable[[], str]) -> None:
        now = time.monotonic()
        if now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            say(f"after {now - self._began:,.0f} s: {words()}")


class ProgressLines:
    """Is polled by the launcher, and says how far the rank is that has come least far."""

    def __init__(self, merger: Merger) -> None:
        self._merger, self._clock = merger, ProgressClock()

    def write_if_due(self) -> None:
        self._clock.write_if_due(self._words)

    def _words(self) -> str:
        places = list(self._merger.places.values())
        if not places:
            return "no rank has used a device yet"
        steps, passes = min(places)
        return (
            f"running ranks: {len(places)}; HCCL calls: {self._merger.completed_works:,}; "
            f"optimizer steps: {steps}"
        ) + (f"; backward passes of step {steps + 1}: {passes:,}" if passes else "")
