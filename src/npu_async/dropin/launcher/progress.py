"""Says from time to time how far a job has come that runs by shapes and may take minutes."""

import time

from npu_async.dropin.job.merge import Merger
from npu_async.errors import say

_SECONDS_BETWEEN_LINES = 20


class ProgressLines:
    """Is polled by the launcher, and writes a line when one is due."""

    def __init__(self, merger: Merger) -> None:
        self._merger = merger
        self._began = self._last_line = time.monotonic()

    def write_if_due(self) -> None:
        now = time.monotonic()
        if now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            say(f"after {now - self._began:,.0f} s: {self._words()}")

    def _words(self) -> str:
        steps = list(self._merger.steps.values())
        if not steps:
            return "no rank has used a device yet"
        return (
            f"running ranks: {len(steps)}; HCCL calls: {self._merger.completed_works:,}; "
            f"optimizer steps: {min(steps)}"
        )
