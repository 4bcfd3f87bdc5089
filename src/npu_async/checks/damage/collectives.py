"""Carries marks through a collective, as `hccl/transfer.py` does bytes, by arithmetic on ranges."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from npu_async.checks.damage.messages import CallMarks, Carried
from npu_async.checks.damage.ranges import NOTHING, Ranges
from npu_async.checks.damage.ways import shortest
from npu_async.events.inputs import Collective
from npu_async.hccl.lowering import Plan, Primitive, numel

_CLEAN = Carried([], ())


class _Side(NamedTuple):
    """One rank's part in one primitive. Its tensors are given by their positions in the call."""

    plan: Plan
    lengths: list[int]
    marks: list[Ranges]
    inputs: Sequence[int]
    outputs: Sequence[int]

    def read(self) -> Ranges:
        """Return the marks of its inputs, laid end to end."""
        lengths = [self.lengths[position] for position in self.inputs]
        return _joined([self.marks[position] for position in self.inputs], lengths)

    def write(self, flat: Ranges, shares: Sequence[int] = ()) -> None:
        """Give one output all of a flat buffer, or several a share each, which may have padding."""
        parts = _split(flat, shares) if len(self.outputs) > 1 else [flat]
        for position, part in zip(self.outputs, parts, strict=True):
            self.marks[position] = part & Ranges.between(0, self.lengths[position])

    def overwrite_input(self, marks: Ranges) -> None:
        if self.inputs:  # A barrier has none, and may meet an all-reduce.
            position = self.inputs[0]
            self.marks[position] = marks & Ranges.between(0, self.lengths[position])


def spread(
    calls: Sequence[Collective],
    plans: Sequence[Plan],
    marks: Sequence[CallMarks],
    message: tuple[int, int] | None,
) -> list[CallMarks]:
    """Return each rank's marks after the transfer that `transfer.move` makes of the same calls."""
    if message is not None:
        sent, received = message
        return [{}, {received: marks[0].get(sent, _CLEAN)}]
    way = shortest(
        carried.way
        for call, own in zip(calls, marks, strict=True)
        for position, carried in own.items()
        if position < len(call.inputs)
    )
    sides = list(map(_side_of, calls, plans, marks))
    primitives = plans[0].primitives
    for index, primitive in enumerate(primitives):
        parts = sides if len(primitives) == 1 else [_one_call(side, index) for side in sides]
        _MOVES[primitive.kind](primitive, parts)
    return [
        {position: Carried(own.edges.tolist(), way) for position, own in enumerate(side.marks)}
        for side in sides
    ]


def _side_of(call: Collective, plan: Plan, marks: CallMarks) -> _Side:
    lengths = list(map(numel, (*call.inputs, *call.outputs)))
    positions, count = range(len(lengths)), len(call.inputs)
    ranges = [Ranges.of(marks.get(position, _CLEAN).edges) for position in positions]
    return _Side(plan, lengths, ranges, positions[:count], positions[count:])


def _one_call(side: _Side, index: int) -> _Side:
    """Return the tensors of one call of a coalesced batch."""
    only = slice(index, index + 1)
    return side._replace(inputs=side.inputs[only], outputs=side.outputs[only])


def _union(parts: Iterable[Ranges]) -> Ranges:
    return functools.reduce(operator.or_, parts, NOTHING)


def _joined(parts: Sequence[Ranges], lengths: Sequence[int]) -> Ranges:
    """Return the marks of a flat buffer in which these parts lie end to end."""
    starts = itertools.accumulate(lengths, initial=0)
    return _union(part.shifted(start) for part, start in zip(parts, starts, strict=False))


def _split(flat: Ranges, lengths: Sequence[int]) -> list[Ranges]:
    """Return the marks of each part of a flat buffer."""
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [(flat & Ranges.between(start, end)).shifted(-start) for start, end in bounds]


def _shares(primitive: Primitive, sides: Sequence[_Side]) -> Sequence[int]:
    return primitive.shares or [primitive.numel] * len(sides)


def _deal_out(flat: Ranges, primitive: Primitive, sides: Sequence[_Side]) -> None:
    for share, side in zip(_split(flat, _shares(primitive, sides)), sides, strict=True):
        side.write(share)


def _allreduce(primitive: Primitive, sides: Sequence[_Side]) -> None:
    total = _union(side.read() for side in sides)
    for side in sides:
        side.overwrite_input(total)


def _reduce(primitive: Primitive, sides: Sequence[_Side]) -> None:
    sides[primitive.root or 0].overwrite_input(_union(side.read() for side in sides))


def _broadcast(primitive: Primitive, sides: Sequence[_Side]) -> None:
    source = sides[primitive.root or 0].read()
    for side in sides:
        side.overwrite_input(source)


def _allgather(primitive: Primitive, sides: Sequence[_Side]) -> None:
    shares = _shares(primitive, sides)
    gathered = _joined([side.read() for side in sides], shares)
    for side in sides:
        side.write(gathered, shares)


def _reduce_scatter(primitive: Primitive, sides: Sequence[_Side]) -> None:
    _deal_out(_union(side.read() for side in sides), primitive, sides)


def _scatter(primitive: Primitive, sides: Sequence[_Side]) -> None:
    _deal_out(sides[primitive.root or 0].read(), primitive, sides)


def _gather(primitive: Primitive, sides: Sequence[_Side]) -> None:
    root = sides[primitive.root or 0]
    lengths = [side.plan.sends[0] for side in sides]
    root.write(_joined([side.read() for side in sides], lengths), root.plan.receives)


def _alltoall(primitive: Primitive, sides: Sequence[_Side]) -> None:
    sent = [_split(side.read(), side.plan.sends) for side in sides]
    for index, side in enumerate(sides):
        lengths = [sender.plan.sends[index] for sender in sides]
        side.write(_joined([row[index] for row in sent], lengths), side.plan.receives)


_MOVES: dict[str, Callable[[Primitive, Sequence[_Side]], None]] = {
    "allreduce": _allreduce,
    "reduce": _reduce,
    "broadcast": _broadcast,
    "allgather": _allgather,
    "reduce_scatter": _reduce_scatter,
    "scatter": _scatter,
    "gather": _gather,
    "alltoall": _alltoall,
}
