"""Compares the ranks' collectives as they start: who came last, and where their calls differ."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from npu_async.analysis.explain.ranks import Issued, Slip
from npu_async.settings.limits import SECOND

_MAX_DIFFERENCES = 64
_MAX_OPEN = 100_000


class Latecomer(NamedTuple):
    """The last call to reach a collective."""

    op: Issued
    waited_ns: int  # by the first to come


@dataclass(slots=True)
class _Arrivals:
    first: Issued
    missing: int


class Meetings:
    """Matches the ranks' calls of each collective by their number in the group."""

    def __init__(self) -> None:
        self.slowest: Latecomer | None = None
        self._open: dict[tuple[str | None, int | None], _Arrivals] = {}
        self._differences: dict[tuple[object, ...], Slip] = {}
        self._callers: defaultdict[str | None, set[int]] = defaultdict(set)  # by source line

    def start(self, rank: int, op: Issued, group_size: int) -> None:
        """Note that a rank has come to a collective, and compare its call with the first one's."""
        call = op.call
        self._callers[call.source].add(rank)
        key = (call.group, op.number)
        arrivals = self._open.get(key)
        if arrivals is None:
            if len(self._open) > _MAX_OPEN:  # The ranks' numbers have come apart in a recovery.
                self._open.clear()
            arrivals = self._open[key] = _Arrivals(op, group_size)
        first = arrivals.first
        if first.call.source != call.source or first.call.name != call.name:
            self._note_difference(first, op)
        arrivals.missing -= 1
        if arrivals.missing <= 0:
            del self._open[key]
            waited = (op.started_ns or 0) - (first.started_ns or 0)
            if waited >= SECOND and (self.slowest is None or waited > self.slowest.waited_ns):
                self.slowest = Latecomer(op, waited)

    def forget(self) -> None:
        """Drop the open meetings, as after a stop or a respawn ranks match their calls afresh."""
        self._open.clear()

    def slips(self) -> dict[str | None, Slip]:
        """Return, for each group, the first collective in which calls met that do not belong.

        Ranks may call from lines of their own, but not if both use one of those lines.
        """
        slips: dict[str | None, Slip] = {}
        for slip in self._differences.values():
            first, second = slip.first.call, slip.second.call
            is_shared = second.rank in self._callers[first.source] or (
                first.rank in self._callers[second.source]
            )
            if first.name != second.name or is_shared:
                slips.setdefault(first.group, slip)
        return slips

    def _note_difference(self, first: Issued, second: Issued) -> None:
        """Remember two calls from different lines that met, unless such a pair is known."""
        places = sorted((op.call.name, op.call.source or "") for op in (first, second))
        if len(self._differences) < _MAX_DIFFERENCES and first.rank != second.rank:
            self._differences.setdefault((first.call.group, *places), Slip(first, second))
