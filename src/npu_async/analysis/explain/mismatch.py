"""Finds the ranks whose call differs from the others' in one collective."""

import math
from collections import defaultdict
from collections.abc import Callable

from npu_async.analysis.explain.ranks import Process, Snapshot, at
from npu_async.analysis.explain.result import Finding
from npu_async.events.base import TensorMeta
from npu_async.events.inputs import Collective
from npu_async.events.ranks import ranks_named


def mismatch(job: Snapshot, witness: Process, group: str | None) -> Finding | None:
    """Return the finding for calls that disagree in the collective that `witness` is in.

    It blames those who differ from the majority, or all if there is none.
    """
    op = next((op for op in witness.started if op.call.group == group), None)
    if op is None:
        return None
    calls = []
    for rank in dict.fromkeys((witness.rank, *witness.partners(op))):
        for theirs in job.processes[rank].started if rank in job.processes else ():
            is_alike = theirs.call.group == group and theirs.is_message == op.is_message
            if is_alike and isinstance(theirs.call, Collective):
                calls.append(theirs.call)
                break
    # Shapes may rightly differ, and in some calls sizes too, so those count last.
    sides = _sides(calls, _kind)
    if len(sides) == 1:
        sides = _sides(calls, _sizes)
    has_majority = len(sides) > 1 and len(sides[-1]) > len(sides[-2])
    odd = sides[:-1] if has_majority else sides
    shown = _sides(calls, _signature)
    details = [
        f"{ranks_named(call.rank or 0 for call in side)}: {_signature(side[0])}{_place(side[0])}"
        for side in shown
    ]
    slip = None if op.is_message else job.slips.get(group)
    if slip is not None and slip.first.number != op.number:
        details += slip.lines()
    return Finding(
        "mismatch" if slip is None else "diverged",
        sorted(call.rank or 0 for side in odd for call in side),
        op.started_ns or 0,
        f"the ranks disagree in {op.title()}",
        details,
        group,
        op.number,
        [source for side in shown if (source := side[0].source)],
    )


def _sides(calls: list[Collective], key: Callable[[Collective], object]) -> list[list[Collective]]:
    """Sort the calls into those with the same key, the smallest side first."""
    sides: defaultdict[object, list[Collective]] = defaultdict(list)
    for call in calls:
        sides[key(call)].append(call)
    return sorted(sides.values(), key=len)


def _place(call: Collective) -> str:
    return at(call.source) + (f", from {call.called_from}" if call.called_from else "")


def _tensors(call: Collective) -> tuple[TensorMeta, ...]:
    """Return the tensors of a call that have to agree with the other ranks'."""
    return call.inputs if call.name not in ("scatter", "recv") else call.outputs


def _kind(call: Collective) -> object:
    """Return all that has to agree between the ranks' calls, but for their sizes."""
    types = {(tensor.dtype, tensor.format) for tensor in _tensors(call)}
    return call.name, call.reduce_op, call.root, frozenset(types)


def _sizes(call: Collective) -> object:
    return tuple(math.prod(tensor.shape) for tensor in _tensors(call))


def _signature(call: Collective) -> str:
    """Write a call with its first tensors, such as `all_reduce(float32[4], op=sum)`."""
    parts = [
        f"{tensor.dtype}{list(tensor.shape)}{f' in {tensor.format}' if tensor.format else ''}"
        for tensor in _tensors(call)[:3]
    ]
    if call.reduce_op:
        parts.append(f"op={call.reduce_op}")
    if call.root is not None:
        parts.append(f"root={call.root}")
    return f"{call.name}({', '.join(parts)})"
