"""Logs how the job's processes failed, and where they stood when the run was cut short."""

import math
import time
from collections.abc import Iterable

from npu_async.dropin.job import wire
from npu_async.dropin.job.members import Member, World
from npu_async.dropin.job.worlds import Worlds
from npu_async.events.base import Event
from npu_async.events.derived import FailedEarly, ProcessRaised, RankFailed, Stacks
from npu_async.events.journal import Journal


class Failures:
    """Logs what launchers and processes say of failures, on the coordinator's thread."""

    def __init__(self, journal: Journal, worlds: Worlds) -> None:
        self._journal, self._worlds = journal, worlds
        self._has_failed_early = False

    def note_exit(self, exited: wire.Exited) -> None:
        """Log a rank's exit if it failed. It failed early if that process never used a device."""
        rank, now = exited.rank, time.monotonic()
        world = self._worlds.of_a_child(exited.origin)
        world.exited[rank] = now
        is_early = world.welcomed.get(rank, -math.inf) < now - exited.lived_seconds
        if exited.status:
            kind = FailedEarly if is_early else RankFailed
            self._journal.emit(kind(exited.status, rank=rank, world=world.number))

    def note_exception(self, raised: wire.Raised) -> None:
        """Log an uncaught exception of a process that has not used a device."""
        facts, origin = (raised.error, raised.source, raised.gap), raised.origin
        has_a_rank = raised.is_a_rank and raised.rank is not None
        world = self._worlds.of_a_rank(origin) if has_a_rank else self._worlds.of_a_helper(origin)
        if (rank := self._rank_of(raised, world)) is not None:
            self._has_failed_early = True
            role = self._worlds.enter(world, origin)
            event: Event = FailedEarly(1, *facts, role, rank=rank)
        else:
            event = ProcessRaised(raised.process, *facts, rank=raised.rank)
        event.world = world.number
        self._journal.emit(event)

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
                stacks = Stacks(process.threads, idle, rank=log.rank, attempt=log.attempt)
                stacks.world = log.world
                events.append(stacks)
            elif (rank := self._rank_of(process, self._worlds.first)) is not None:
                events.append(Stacks(process.threads, rank=rank))
        for event in sorted(events, key=lambda event: event.rank or 0):
            self._journal.emit(event)

    def _rank_of(self, process: wire.Raised | wire.ProcessStacks, world: World) -> int | None:
        """Return which rank a process is that has not used a device, or None if it is none."""
        is_taken = any(member.log.rank == process.rank for member in world.live_beside(None))
        if not process.is_a_rank or is_taken:
            return None
        has_other_ranks = any(other.welcomed or other.exited for other in self._worlds)
        if process.rank is None and not (has_other_ranks or self._has_failed_early):
            return 0
        return process.rank
