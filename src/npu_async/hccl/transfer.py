"""The arithmetic of matched calls: which results follow from the ranks' inputs.

Every data plane computes with these functions, so all of them give the same bits.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from npu_async.hccl.buffers import Buffers, in_memory_order
from npu_async.hccl.lowering import Plan, Primitive

_COMBINE: dict[str | None, Callable[..., Tensor]] = {
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}
_WHOLE = slice(None)


def move(plans: Sequence[Plan], ranks: Sequence[Buffers], message: tuple[int, int] | None) -> None:
    """Write the results of a collective to the ranks that are here.

    With `message`, copy one tensor instead, between those positions in the first and second rank.
    """
    with torch.inference_mode():  # the only mode in which every kind of tensor can be written
        if message is not None:
            (sender, receiver), (sent, received) = ranks, message
            source = in_memory_order(sender.tensor_at(sent))
            in_memory_order(receiver.tensor_at(received)).copy_(source)
            return
        primitives = plans[0].primitives
        for index, primitive in enumerate(primitives):
            parts = ranks if len(primitives) == 1 else [_one_call(rank, index) for rank in ranks]
            _MOVES[primitive.kind](primitive, parts, plans)


def flows(primitive: Primitive, source: int, target: int) -> bool:
    """Return whether the inputs of one of a collective's ranks bear on another's results."""
    if source == target:
        return False
    if primitive.kind in ("broadcast", "scatter"):
        return source == primitive.root
    if primitive.kind in ("reduce", "gather"):
        return target == primitive.root
    return True


def reduced(
    primitive: Primitive,
    ranks: Sequence[Buffers],
    *,
    length: int = 0,
    part: slice = _WHOLE,
    out: Tensor | None = None,
    in_place: bool = False,
) -> Tensor:
    """Return `part` of the reduction of the ranks' inputs, each cut or padded to `length` if given.

    The terms are taken in rank order, so that floating-point results repeat. With `in_place` the
    first rank's input may hold the result.
    """
    first, *terms = (_term(primitive, rank, length, part) for rank in ranks)
    combine = _COMBINE.get(primitive.reduce_op, torch.add)
    if out is not None and terms:
        total = combine(first, terms.pop(0), out=out)
    else:
        total = first.to(getattr(torch, primitive.dtype), copy=not in_place)
    for term in terms:
        combine(total, term, out=total)
    return _divide(total, len(ranks)) if primitive.reduce_op == "avg" else total


def _one_call(rank: Buffers, index: int) -> Buffers:
    """Return the tensors of one call of a coalesced batch."""
    only = slice(index, index + 1)
    return replace(rank, inputs=rank.inputs[only], outputs=rank.outputs[only])


def _term(primitive: Primitive, rank: Buffers, length: int, part: slice) -> Tensor:
    """Return what one rank adds to a reduction. In a barrier that is a single zero."""
    term = rank.read() if rank.inputs else torch.zeros(1, dtype=torch.float32)
    if length and len(term) != length:
        term = torch.nn.functional.pad(term, (0, length - len(term)))
    if primitive.reduce_op != "premul_sum":
        return term if part is _WHOLE else term[part]
    # Other processes get the factor as a float, and a tensor could change the dtype.
    factor = float(rank.factor)
    if rank.call == "reduce_scatter_tensor" and rank.is_here:
        return term.mul_(factor)[part]
    return term[part] * factor


def _divide(total: Tensor, count: int) -> Tensor:
    """Divide in place, rounding integers toward zero."""
    return total.div_(count, rounding_mode=None if total.is_floating_point() else "trunc")


def _shares(primitive: Primitive, ranks: Sequence[Buffers]) -> list[int]:
    """Return how many elements of the flat buffer belong to each rank."""
    return list(primitive.shares) or [primitive.numel] * len(ranks)


def _distinct(ranks: Sequence[Buffers]) -> Iterable[Buffers]:
    return {id(rank): rank for rank in ranks}.values()


def _deal_out(flat: Tensor, primitive: Primitive, ranks: Sequence[Buffers]) -> None:
    """Write to each rank its own share of a flat buffer."""
    for share, rank in zip(flat.split(_shares(primitive, ranks)), ranks, strict=True):
        rank.write(share)


def _allreduce(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    total = reduced(primitive, ranks, in_place=ranks[0].is_here)
    results = [in_memory_order(rank.inputs[0]) for rank in ranks if rank.is_here and rank.inputs]
    if results:
        torch._foreach_copy_(results, [total] * len(results))  # it skips a copy onto itself


def _reduce(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    root = ranks[primitive.root or 0]
    if root.is_here:
        in_memory_order(root.inputs[0]).copy_(reduced(primitive, ranks))
    if primitive.reduce_op == "avg":  # torch_npu divides the other ranks' tensors too
        for rank in ranks:
            if rank.is_here and rank is not root:
                _divide(in_memory_order(rank.inputs[0]), len(ranks))


def _broadcast(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    source = in_memory_order(ranks[primitive.root or 0].inputs[0])
    for rank in ranks:
        if rank.is_here:
            in_memory_order(rank.inputs[0]).copy_(source)


def _allgather(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    shares = _shares(primitive, ranks)
    # Played ranks have their model's very buffers, which are read once.
    flats = {id(rank): rank.read() for rank in _distinct(ranks)}
    terms = [flats[id(rank)] for rank in ranks]
    gathered = terms[0].new_zeros(sum(shares))
    if [len(term) for term in terms] == shares and len({term.dtype for term in terms}) == 1:
        torch.cat(terms, out=gathered)
    else:
        for share, term in zip(gathered.split(shares), terms, strict=True):
            share[: len(term)].copy_(term)
    for rank in ranks:
        rank.write(gathered, shares)


def _reduce_scatter(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    """Reduce and deal out. A list of any length is laid end to end, and cut or padded to fit."""
    shares = _shares(primitive, ranks)
    here = [index for index, rank in enumerate(ranks) if rank.is_here]
    if len(here) > 1:
        _deal_out(reduced(primitive, ranks, length=sum(shares)), primitive, ranks)
        return
    [own] = here
    part = slice(sum(shares[:own]), sum(shares[: own + 1]))
    ranks[own].write(reduced(primitive, ranks, length=sum(shares), part=part))


def _scatter(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    _deal_out(ranks[primitive.root or 0].read(), primitive, ranks)


def _gather(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    root = primitive.root or 0
    if ranks[root].is_here:
        ranks[root].write(torch.cat([rank.read() for rank in ranks]), plans[root].receives)


def _alltoall(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    senders = {id(rank): (rank, plan) for rank, plan in zip(ranks, plans, strict=True)}
    parts = {key: rank.read().split(list(plan.sends)) for key, (rank, plan) in senders.items()}
    sent = [parts[id(rank)] for rank in ranks]
    # Read everything before writing anything: an output may be its rank's input.
    here = (index for index, rank in enumerate(ranks) if rank.is_here)
    received = {index: torch.cat([row[index] for row in sent]) for index in here}
    for index, flat in received.items():
        ranks[index].write(flat, plans[index].receives)


_MOVES = {
    "allreduce": _allreduce,
    "reduce": _reduce,
    "broadcast": _broadcast,
    "allgather": _allgather,
    "reduce_scatter": _reduce_scatter,
    "scatter": _scatter,
    "gather": _gather,
    "alltoall": _alltoall,
}
