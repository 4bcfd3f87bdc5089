"""Follows the processes of a plan, to say when the job may be ended and who gave no figures."""

from npu_async.events import inputs
from npu_async.events.base import Event, RunStart
from npu_async.events.derived import RankDied
from npu_async.events.memory import MemoryPeaks
from npu_async.settings.fold import Fold

# A rank and an attempt. Processes that have no rank all count as rank 0, in successive attempts.
ProcessId = tuple[int, int]


class Progress:
    """Is fed a job's events, and keeps each process's report."""

    def __init__(self) -> None:
        self.has_run_enough = False
        self.reports: dict[ProcessId, MemoryPeaks] = {}
        self._started: set[ProcessId] = set()
        self._dead: set[ProcessId] = set()
        self._world_size = 0
        self._fold: Fold | None = None
        self._stepped: set[int] = set()  # the ranks of which a process has made its steps
        self._stepped_with_peers: set[int] = set()

    def feed(self, event: Event) -> None:
        """Take the log's next event."""
        process = event.rank or 0, event.attempt or 0
        match event:
            case RunStart():
                self._world_size, self._fold = event.settings.ranks, event.settings.fold
            case inputs.ProcessStart():
                if event.was is not None:
                    self._started.discard(event.was)
                self._started.add(process)
            case RankDied():
                self._dead.add(process)
                self.has_run_enough |= self._is_everyone_done()
            case MemoryPeaks():
                self._note_report(process, event)
                self.has_run_enough |= self._is_everyone_done()

    def silent(self) -> list[ProcessId]:
        """Return the processes that have used a device and made no report."""
        return sorted(self._started - self.reports.keys())

    def missing_ranks(self) -> set[int]:
        """Return the ranks of the silent processes for which no other process can speak.

        One that was given its rank speaks for that rank's helpers and earlier attempts.
        """
        spoken_for = {rank for (rank, _), report in self.reports.items() if report.world_size}
        return {rank for rank, _ in self.silent()} - spoken_for

    def _note_report(self, process: ProcessId, report: MemoryPeaks) -> None:
        self.reports[process] = report
        self._world_size = max(self._world_size, report.world_size)
        if not report.has_ended:
            self._stepped.add(report.rank or 0)
            if report.world_size > 1:
                self._stepped_with_peers.add(report.rank or 0)

    def _is_everyone_done(self) -> bool:
        """Return whether each rank has made its steps, and no process may still be making its own.

        A job whose rank has ended by itself is left to end, as that may fail. Beside a rank of a
        distributed job, another process is its parent or its helper, and will never step.
        """
        running_ranks = self._world_size if self._fold is None else len(self._fold.real)
        if len(self._stepped) < max(1, running_ranks):
            return False
        if any(rank not in self._stepped for rank, _ in self._started):
            return False
        running = (process for process in self.silent() if process not in self._dead)
        return all(rank in self._stepped_with_peers for rank, _ in running)
