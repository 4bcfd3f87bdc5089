"""Carries marks through a collective, by running that very collective on masks."""

import dataclasses
from collections.abc import Sequence

import torch

from npu_async.checks.damage.messages import CallMarks, Carried
from npu_async.checks.damage.ranges import Ranges
from npu_async.checks.damage.ways import shortest
from npu_async.events.inputs import Collective
from npu_async.hccl import transfer
from npu_async.hccl.buffers import Buffers
from npu_async.hccl.lowering import Plan, numel

_CLEAN = Carried([], ())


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
    ways = [
        carried.way
        for call, own in zip(calls, marks, strict=True)
        for position, carried in own.items()
        if position < len(call.inputs)
    ]
    masks = [_masks(call, own) for call, own in zip(calls, marks, strict=True)]
    transfer.move([_on_masks(plan) for plan in plans], masks, None)
    way = shortest(ways)
    return [
        {
            position: Carried(Ranges.where(mask.numpy() != 0).edges.tolist(), way)
            for position, mask in enumerate((*own.inputs, *own.outputs))
        }
        for own in masks
    ]


def _masks(call: Collective, marks: CallMarks) -> Buffers:
    """Return buffers shaped as the call's tensors, with a one for each damaged element."""
    masks = [
        torch.from_numpy(Ranges.of(marks.get(position, _CLEAN).edges).mask(numel(meta))).byte()
        for position, meta in enumerate((*call.inputs, *call.outputs))
    ]
    return Buffers(call.name, masks[: len(call.inputs)], masks[len(call.inputs) :])


def _on_masks(plan: Plan) -> Plan:
    """Return the plan as it runs on masks, where a sum is damaged if any of its terms is."""
    primitives = (part._replace(dtype="uint8", reduce_op="max") for part in plan.primitives)
    return dataclasses.replace(plan, primitives=tuple(primitives))
