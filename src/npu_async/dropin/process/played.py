"""Gives a transfer of a folded job its played sides, so that the data plane sees every rank."""

from collections.abc import Sequence

import msgspec

from npu_async.dropin.job import wire
from npu_async.dropin.shapes.storages import computing
from npu_async.hccl.buffers import as_bytes, dtype_of, tensor_over
from npu_async.hccl.lowering import Plan, lower
from npu_async.hccl.played import played_inputs
from npu_async.hccl.work import Work
from npu_async.hccl.work_update import Positions
from npu_async.ops.values import Values
from npu_async.settings.fold import Fold

_MOST_NUMBERED_BYTES = 1024  # A program's own number comes in no larger input.


def with_played_sides(met: wire.MatchedFolded, work: Work, fold: Fold) -> wire.Matched:
    """Return the transfer as if the played ranks had joined it too."""
    if met.message is not None:
        sender = msgspec.structs.replace(met.sides[0], stamp=0, source=wire.ANY_SOURCE)
        offers: list[wire.Offer] = [_unknown(work, met.message.received), None]
        message = Positions(0, met.message.received)
        return wire.Matched(met.op, met.number, [sender, None], offers, message)
    group = work.comm.ranks
    real = [group[part.group_rank] for part in met.sides]
    parts = dict(zip(real, met.sides, strict=True))
    offered = dict(zip(real, met.offers, strict=True))
    models = fold.models_in(group)
    sides: list[wire.Part | None] = [parts[model] for model in models]
    sides[work.group_rank] = None
    offers = _numbered(work, fold, offered) or [offered[model] for model in models]
    plans = {rank: plan_of(part, work) for rank, part in parts.items()}
    for place in _unplayable(work, group, models, plans):
        offers[place] = _unknown(work, 0)
    return wire.Matched(met.op, met.number, sides, offers)


def plan_of(part: wire.Part, own: Work) -> Plan:
    """Return the plan of one side of a work's transfer."""
    if part.call is own.call:
        return own.plan
    return lower(part.call, part.group_size, part.group_rank)


def _unknown(work: Work, position: int) -> wire.PartlyKnown:
    """Return the offer of one input with no values, of the type of a tensor of the work."""
    meta = (*work.call.inputs, *work.call.outputs)[position]
    state = wire.InputState(Values.ABSENT, is_zero=meta.is_integer)
    return wire.PartlyKnown([b""], [state])


def _unplayable(
    work: Work, group: Sequence[int], models: Sequence[int], plans: dict[int, Plan]
) -> list[int]:
    """Return the places of the played ranks whose model's input is not what this work expects."""
    plan, own = work.plan, work.group_rank
    primitive = plan.primitives[0]
    if primitive.kind in ("broadcast", "scatter"):
        root = primitive.root or 0
        return [] if group[root] == models[root] else [root]
    if primitive.kind in ("alltoall", "gather"):
        slot = own if primitive.kind == "alltoall" else 0
        given, expected = [plans[model].sends[slot] for model in models], plan.receives
    elif primitive.kind == "allgather" and primitive.shares:
        shares = dict(zip(group, primitive.shares, strict=True))
        given, expected = [shares[model] for model in models], primitive.shares
    else:
        return []
    return [place for place, count in enumerate(expected) if count != given[place]]


def _numbered(work: Work, fold: Fold, offered: dict[int, wire.Offer]) -> list[wire.Offer] | None:
    """Return every rank's offer, if the real ones have each given one short and known tensor."""
    if len(work.call.inputs) != 1 or len(offered) < 2:
        return None
    inputs = {}
    for rank, offer in offered.items():
        if not isinstance(offer, wire.Inline) or len(offer.inputs) != 1:
            return None
        if len(offer.inputs[0]) > _MOST_NUMBERED_BYTES:
            return None
        inputs[rank] = tensor_over(bytearray(offer.inputs[0]), dtype_of(work.call.inputs[0]))
    with computing():
        tensors = played_inputs(fold, work.comm.ranks, inputs)
        if tensors[work.group_rank] is inputs[work.log.rank]:
            return None
        return [wire.Inline([as_bytes(tensor).numpy().tobytes()]) for tensor in tensors]
