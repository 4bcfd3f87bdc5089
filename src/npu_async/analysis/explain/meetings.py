"""Compares the ranks' collectives as they start: who came last, and where their calls differ."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from npu_async.analysis.explain.ranks import Issued, Process, at
from npu_async.analysis.explain.result import Finding, duration, ranks_named
from npu_async.events.base import TensorMeta
from npu_async.events.inputs import Collective
from npu_async.settings.limits import SECOND

_MAX_DIFFERENCES = 64
_MAX_OPEN = 100_000


class Difference(NamedTuple):
    first: Issued
    second: Issued

    def lines(self) -> list[str]:
        sides = (f"  rank {op.call.rank}: {op.call.name}{at(op.call.source)}" for op in self)
        first = self.first
        return [f"the calls first differ at #{first.number} on group {first.call.group}:", *sides]


class Meetings:
    def __init__(self) -> None:
        self.longest_wait: tuple[int, Issued] | None = None  # for a rank that did come
        self._open: dict[tuple[str | None, int], list[object]] = {}
        self._differences: dict[tuple[object, ...], Difference] = {}
        self._callers: defaultdict[str | None, set[int]] = defaultdict(set)  # by source line

    def start(self, process: Process, op: Issued, number: int, now: int) -> None:
        call = op.call
        self._callers[call.source].add(process.rank)
        key = (call.group, number)
        meeting: list = self._open.get(key)  # type: ignore[type-arg,assignment]
        if meeting is None:
            if len(self._open) > _MAX_OPEN:  # the ranks' numbers have come apart in a recovery
                self._open.clear()
            meeting = self._open[key] = [op, len(process.groups.get(call.group, ()))]
        first = meeting[0]
        if (first.call.source, first.call.name) != (call.source, call.name):
            self._differ(first, op)
        meeting[1] -= 1
        if meeting[1] <= 0:
            del self._open[key]
            waited = now - first.started_ns
            if waited >= SECOND and waited > (self.longest_wait or (0,))[0]:
                self.longest_wait = waited, op

    def forget(self) -> None:
        """After a stop or a respawn, ranks match their calls afresh."""
        self._open.clear()

    def first_difference(self, group: str | None) -> Difference | None:
        """Ranks may rightly call from lines of their own. A line that both use shows a slip."""
        for difference in self._differences.values():
            first, second = (op.call for op in difference)
            is_shared = second.rank in self._callers[first.source] or (
                first.rank in self._callers[second.source]
            )
            if first.group == group and (first.name != second.name or is_shared):
                return difference
        return None

    def slowest_note(self) -> list[str]:
        if self.longest_wait is None:
            return []
        waited, op = self.longest_wait
        return [f"rank {op.call.rank} kept others waiting for {duration(waited)} in {op.title()}"]

    def _differ(self, first: Issued, second: Issued) -> None:
        places = sorted((op.call.name, op.call.source or "") for op in (first, second))
        if len(self._differences) < _MAX_DIFFERENCES and first.call.rank != second.call.rank:
            self._differences.setdefault((first.call.group, *places), Difference(first, second))


def _tensors(call: Collective) -> tuple[TensorMeta, ...]:
    return call.inputs if call.name not in ("scatter", "recv") else call.outputs


def _signature(call: Collective) -> str:
    parts = [
        f"{each.dtype}{list(each.shape)}{f' in {each.format}' if each.format else ''}"
        for each in _tensors(call)[:3]
    ]
    parts += [f"op={call.reduce_op}"] * bool(call.reduce_op)
    parts += [f"root={call.root}"] * (call.root is not None)
    return f"{call.name}({', '.join(parts)})"


def _kind(call: Collective) -> object:
    types = {(each.dtype, each.format) for each in _tensors(call)}
    return call.name, call.reduce_op, call.root, frozenset(types)


def _sizes(call: Collective) -> object:
    return tuple(math.prod(each.shape) for each in _tensors(call))


def _sides(ops: list[Issued], key: Callable[[Any], object]) -> list[list[Issued]]:
    """The smallest first."""
    sides: defaultdict[object, list[Issued]] = defaultdict(list)
    for op in ops:
        sides[key(op.call)].append(op)
    return sorted(sides.values(), key=len)


def mismatch(
    processes: Mapping[int, Process], witness: Process, group: str | None, meetings: Meetings
) -> Finding | None:
    """The culprits are those who differ from the majority, or all if there is none."""
    op = next((each for each in witness.started() if each.call.group == group), None)
    if op is None:
        return None
    met = []
    for rank in dict.fromkeys((witness.rank, *witness.partners(op))):
        started = processes[rank].started() if rank in processes else ()
        alike = (e for e in started if e.call.group == group and e.is_message == op.is_message)
        if (theirs := next(alike, None)) and isinstance(theirs.call, Collective):
            met.append(theirs)
    # Shapes may rightly differ, and in some calls sizes too, so those count last.
    sides = max((_sides(met, _kind), _sides(met, _sizes)), key=lambda found: len(found) > 1)
    has_majority = len(sides) > 1 and len(sides[-1]) > len(sides[-2])
    odd = [each for ops in sides[: -1 if has_majority else None] for each in ops]
    by_size = [(_signature(ops[0].call), ops) for ops in _sides(met, _signature)]  # type: ignore[arg-type]
    difference = None if op.is_message else meetings.first_difference(group)
    details = [
        f"{ranks_named(e.call.rank or 0 for e in ops)}: {signature}{at(ops[0].call.source)}"
        for signature, ops in by_size
    ]
    is_earlier = difference is not None and difference.first.number != op.number
    return Finding(
        "mismatch" if difference is None else "diverged",
        sorted(each.call.rank or 0 for each in odd),
        op.started_ns or 0,
        f"the ranks disagree in {op.title()}",
        details + (difference.lines() if difference and is_earlier else []),
        group,
        op.number,
        [source for _, ops in by_size if (source := ops[0].call.source)],
    )
