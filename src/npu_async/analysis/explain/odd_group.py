"""Finds the ranks that wait on another group than their partners do."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from npu_async.analysis.explain.ranks import Issued, Process, at
from npu_async.analysis.explain.result import distinct
from npu_async.events.ranks import ranks_named


class OddGroup(NamedTuple):
    """The ranks that called on the wrong group, and the collective that waited for them."""

    ranks: list[int]
    expected: Issued
    details: list[str]
    sources: list[str]


def odd_group(processes: Mapping[int, Process], suspects: Iterable[int]) -> OddGroup | None:
    """Find the ranks that wait on another group than their partners do.

    Return None unless every rank that is needed is in a collective, and one side is clearly right.
    """
    calls: dict[int, Issued] = {}
    sides: defaultdict[str | None, list[int]] = defaultdict(list)
    queue = list(suspects)
    for rank in queue:
        process = processes.get(rank)
        if rank in calls:
            continue
        if process is None or process.death is not None or process.current is None:
            return None
        op = calls[rank] = process.current
        if op.call.group is None or op.is_message:
            return None
        if op.call.group not in sides:
            queue += process.partners(op)
        sides[op.call.group].append(rank)
    if len(sides) < 2:
        return None

    def weight(group: str | None) -> tuple[int, bool]:
        """Rank a group by how many wait on it, and then by whether it is still their newest."""
        own = (processes[rank] for rank in sides[group])
        return len(sides[group]), not all(_is_stale(process, group, sides) for process in own)

    right, second = sorted(sides, key=weight, reverse=True)[:2]
    expected = calls[sides[right][0]]
    members = processes[sides[right][0]].partners(expected)
    odd = [rank for rank in members if calls[rank].call.group != right]
    if weight(right) == weight(second) or not odd:
        return None
    shown = {group: calls[ranks[0]].call for group, ranks in sides.items()}
    details = [
        f"{ranks_named(sides[group])}: {call.name} on group {group}{at(call.source)}"
        for group, call in shown.items()
    ]
    sources = distinct(call.source for call in shown.values())
    return OddGroup(sorted(odd), expected, details, sources)


def _is_stale(process: Process, group: str | None, others: Iterable[str | None]) -> bool:
    """Return whether a process has since made a group of the same ranks, and never used it."""
    return any(
        other in process.groups
        and tuple(process.members(other)) == tuple(process.members(group))
        and process.groups[other].made_seq > process.first_used[group]
        and other not in process.first_used
        for other in others
    )
