"""Logs how the job's processes failed, and where they stood when the run was cut short."""

import math
import time
from collections.abc import Iterable

from npu_async.dropin.job import wire
from npu_async.dropin.job.members import Member, Members
from npu_async.events.derived import FailedEarly, ProcessRaised, RankFailed, Stacks
from npu_async.events.journal import Journal


class Failures:
    """Logs what launchers and processes say of failures, on the coordinator's thread."""

    def __init__(self, journal: Journal, members: Members) -> None:
        self._journal, self._members = journal, members
        self._has_failed_early = False

    def note_exit(self, exited: wire.Exited) -> None:
        """Log a rank's exit if it failed. It failed early if that process never used a device."""
        rank, now = exited.rank, time.monotonic()
        self._members.exited[rank] = now
        is_early = self._members.welcomed.get(rank, -math.inf) < now - exited.lived_seconds
        if exited.status:
            kind = FailedEarly if is_early else RankFailed
            self._journal.emit(kind(exited.status, rank=rank))

    def note_exception(self, raised: wire.Raised) -> None:
        """Log an uncaught exception of a process that has not used a device."""
        rank, facts = self._rank_of(raised), (raised.error, raised.source, raised.gap)
        if rank is not None:
            self._has_failed_early = True
            self._journal.emit(FailedEarly(1, *facts, rank=rank))
        else:
            self._journal.emit(ProcessRaised(raised.process, *facts, rank=raised.rank))

    def note_stacks(self, members: Iterable[Member], processes: list[wire.ProcessStacks]) -> None:
        """Log the stacks of one node's ranks, be they `members` or yet to use a device."""
        by_pid = {member.pid: member for member in members}
        if any(process.rank is not None for process in processes):
            processes = [
                process
                for process in processes
                if process.rank is not None or process.pid in by_pid
            ]
        events = []
        for process in processes:
            if (member := by_pid.get(process.pid)) is not None:
                idle, log = round(time.monotonic() - member.last_call, 1), member.log
                events.append(Stacks(process.threads, idle, rank=log.rank, attempt=log.attempt))
            elif (rank := self._rank_of(process)) is not None:
                events.append(Stacks(process.threads, rank=rank))
        for event in sorted(events, key=lambda event: event.rank or 0):
            self._journal.emit(event)

    def _rank_of(self, process: wire.Raised | wire.ProcessStacks) -> int | None:
        """Return which rank a process is that has not used a device, or None if it is none."""
        members = self._members
        if not process.is_a_rank or any(member.log.rank == process.rank for member in members):
            return None
        has_other_ranks = members.welcomed or members.exited or self._has_failed_early
        if process.rank is None and not has_other_ranks:
            return 0
        return process.rank
