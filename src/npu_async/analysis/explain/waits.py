"""The graph of who waits for whom at one moment."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from npu_async.analysis.explain.ranks import Issued, Process

_ANSWERS = {"send": "recv", "recv": "send"}


class Wait(NamedTuple):
    """The work that a rank waits in, and whom it waits for."""

    op: Issued
    absent: tuple[int, ...]  # the ranks that it needs, and that have not come


class WaitGraph(NamedTuple):
    """Who waits for whom, as far as the waits of some ranks lead."""

    waits: Mapping[int, Wait]  # by rank, the nearest first
    ends: tuple[int, ...]  # the ranks that were reached, and that wait for no one

    @property
    def ranks(self) -> tuple[int, ...]:
        return (*self.waits, *self.ends)

    def path_from(self, rank: int) -> list[int]:
        """Return this rank, the first one that it waits for, the first that that one does, and on.

        The path ends at a rank that waits for no one, or with a rank that it already has.
        """
        path, visited = [rank], set()
        while rank not in visited and rank in self.waits and self.waits[rank].absent:
            visited.add(rank)
            rank = self.waits[rank].absent[0]
            path.append(rank)
        return path

    def cycle(self) -> list[int]:
        """Return the ranks that wait for each other in a ring, each for the next, if any do."""
        if not self.waits:
            return []
        *path, last = self.path_from(next(iter(self.waits)))
        return path[path.index(last) :] if last in path else []


def wait_graph(processes: Mapping[int, Process], ranks: Iterable[int]) -> WaitGraph:
    """Follow the waits of these ranks through other ranks and groups, as far as they go."""
    waits: dict[int, Wait] = {}
    ends = []
    # A collective's ranks share its absentees, and finding them for each would take square time.
    absentees: dict[str | None, tuple[int, ...]] = {}
    queue = list(ranks)
    seen = set(queue)
    for rank in queue:
        process = processes.get(rank)
        op = next(iter(_waiting_in(process)), None)
        if op is not None and not op.is_message and op.call.group in absentees:
            waits[rank] = Wait(op, absentees[op.call.group])
        elif process is not None and (wait := _wait_of(processes, process, op)):
            waits[rank] = wait
            if op is not None and not op.is_message:
                absentees[op.call.group] = wait.absent
            queue += [other for other in wait.absent if other not in seen]
            seen.update(wait.absent)
        else:
            ends.append(rank)
    return WaitGraph(waits, tuple(ends))


def may_wait_for(process: Process, other: Process) -> bool:
    """Return whether `other` lacks a call that `process` has pending.

    A pending call alone is no proof: a signal takes the last events, and with them the call's end.
    """
    return any(
        op.is_message
        or process.collectives[op.call.group] > other.collectives.get(op.call.group, 0)
        for op in process.pending
        if other.rank in process.partners(op)
    )


def _waiting_in(process: Process | None) -> list[Issued]:
    """Return the works that a process has come to.

    A pair's first message counts before it starts, since it waits to connect.
    """
    if process is None or process.death is not None:
        return []
    return process.started or [op for op in process.pending[:1] if op.is_message]


def _wait_of(processes: Mapping[int, Process], process: Process, op: Issued | None) -> Wait | None:
    """Return what a process waits for in `op`, or None if no other rank holds it up."""
    if op is not None:
        partners = dict.fromkeys(process.partners(op))
        absent = tuple(rank for rank in partners if not _has_come(processes.get(rank), process, op))
        if absent or op.started_ns is not None:
            return Wait(op, absent)
    if process.death is None and (unseen := process.unseen_partners(processes)):
        return Wait(process.pending[0], tuple(unseen))  # Without them it cannot connect.
    return None


def _has_come(other: Process | None, caller: Process, op: Issued) -> bool:
    """Return whether `other` is in the work that answers the caller's `op`."""
    for theirs in _waiting_in(other):
        if op.started_ns is not None and theirs.started_ns is None:
            continue  # The pair has connected, so something else holds that one up.
        if theirs.call.group == op.call.group and theirs.is_message == op.is_message:
            fits = _ANSWERS.get(op.call.name) in (None, theirs.call.name)
            if not op.is_message or (fits and other and caller.rank in other.partners(theirs)):
                return True
    return False
