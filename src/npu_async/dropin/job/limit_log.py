"""Logs each time that a limit in real time has decided something in the job."""

from npu_async.events.derived import LimitReached
from npu_async.events.journal import Journal
from npu_async.events.rank_log import RankLog
from npu_async.settings.real_time import RealTimeLimits


class LimitLog:
    """Logs a limit that was reached together with its value in this job."""

    def __init__(self, limits: RealTimeLimits, journal: Journal) -> None:
        self._limits = limits
        self._journal = journal

    def note(self, limit: str, decided: str, log: RankLog | None = None) -> None:
        """Log what the limit, a field of `RealTimeLimits`, has decided, for a process or all."""
        seconds = getattr(self._limits, limit)
        reached = LimitReached(limit, seconds, decided)
        if log is not None:
            reached.rank, reached.world = log.rank, log.world
        self._journal.emit(reached)
