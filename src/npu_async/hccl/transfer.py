"""Moves and reduces the data of calls that have been matched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from npu_async.hccl.lowering import Plan, Primitive

_COMBINE: dict[str | None, Callable[..., Tensor]] = {
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


# torch_npu copies these calls' tensors to and from flat buffers; HCCL takes the others' memory.
_COPYING_CALLS = ("all_gather", "reduce_scatter", "all_to_all", "scatter", "gather")


@dataclass(slots=True)
class Buffers:
    """One rank's tensors. An in-place call has no outputs, and a barrier has nothing."""

    call: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    factor: float | Tensor = 1.0  # of a PREMUL_SUM

    def read(self) -> Tensor:
        if self.call in _COPYING_CALLS:
            return torch.cat([tensor.data.reshape(-1) for tensor in self.inputs])
        return _memory(self.inputs[0])

    def write(self, flat: Tensor, shares: Sequence[int] = ()) -> None:
        """A share may be longer than its tensor, by padding."""
        if self.call not in _COPYING_CALLS:
            _memory(self.outputs[0]).copy_(flat)
            return
        for share, tensor in zip(
            flat.split(list(shares or [len(flat)])), self.outputs, strict=True
        ):
            tensor.data.copy_(share[: tensor.numel()].view(tensor.shape))


def _memory(tensor: Tensor) -> Tensor:
    """The elements in the order that they lie in. Like HCCL, this is invisible to autograd."""
    data = tensor.data
    return data if data.dim() == 1 else data.as_strided((data.numel(),), (1,))


def _reduced(primitive: Primitive, ranks: Sequence[Buffers]) -> Tensor:
    """Always in rank order, so that floating-point results repeat."""
    terms = []
    for rank in ranks:
        term = rank.read() if rank.inputs else torch.zeros(1, dtype=torch.float32)
        if primitive.reduce_op == "premul_sum":
            term = (
                term.mul_(rank.factor)
                if rank.call == "reduce_scatter_tensor"
                else term * rank.factor
            )
        terms.append(term)
    total = terms[0].to(getattr(torch, primitive.dtype), copy=True)
    combine = _COMBINE.get(primitive.reduce_op, torch.add)
    for term in terms[1:]:
        combine(total, term, out=total)
    return total.div_(len(ranks)) if primitive.reduce_op == "avg" else total


def _allreduce(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    total = _reduced(primitive, ranks)
    for rank in ranks:
        for tensor in rank.inputs:
            _memory(tensor).copy_(total)


def _reduce(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    total = _reduced(primitive, ranks)
    for index, rank in enumerate(ranks):
        if index == primitive.root:
            _memory(rank.inputs[0]).copy_(total)
        elif primitive.reduce_op == "avg":  # torch_npu divides on every rank
            _memory(rank.inputs[0]).div_(len(ranks))


def _broadcast(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    source = _memory(ranks[primitive.root or 0].inputs[0])
    for rank in ranks:
        _memory(rank.inputs[0]).copy_(source)


def _allgather(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    shares = primitive.shares or (primitive.numel,) * len(ranks)
    gathered = ranks[0].inputs[0].new_zeros(sum(shares))
    for share, rank in zip(gathered.split(list(shares)), ranks, strict=True):
        share[: rank.inputs[0].numel()].copy_(rank.read())
    for rank in ranks:
        rank.write(gathered, shares)


def _deal_out(flat: Tensor, primitive: Primitive, ranks: Sequence[Buffers]) -> None:
    shares = primitive.shares or (primitive.numel,) * len(ranks)
    for share, rank in zip(flat.split(list(shares)), ranks, strict=True):
        rank.write(share)


def _reduce_scatter(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    _deal_out(_reduced(primitive, ranks), primitive, ranks)


def _scatter(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    _deal_out(ranks[primitive.root or 0].read(), primitive, ranks)


def _gather(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    root = primitive.root or 0
    gathered = torch.cat([rank.read() for rank in ranks])
    ranks[root].write(gathered, plans[root].receives)


def _alltoall(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    sent = [rank.read().split(list(plan.sends)) for rank, plan in zip(ranks, plans, strict=True)]
    # Read everything before writing anything: an output may be its rank's input.
    received = [torch.cat(column) for column in zip(*sent, strict=True)]
    for flat, rank, plan in zip(received, ranks, plans, strict=True):
        rank.write(flat, plan.receives)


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


def move_collective(plans: Sequence[Plan], ranks: Sequence[Buffers]) -> None:
    primitives = plans[0].primitives
    with torch.inference_mode():  # the only mode in which every kind of tensor can be written
        for n, primitive in enumerate(primitives):
            parts = ranks if len(primitives) == 1 else [_nth(rank, n) for rank in ranks]
            _MOVES[primitive.kind](primitive, parts, plans)


def _nth(rank: Buffers, n: int) -> Buffers:
    """One call of a coalesced batch."""
    return Buffers(rank.call, rank.inputs[n : n + 1], rank.outputs[n : n + 1], rank.factor)


def move_message(sender: Buffers, send: int, receiver: Buffers, receive: int) -> None:
    """`send` and `receive` count over a call's inputs, then its outputs."""
    destination = receiver.outputs[receive - len(receiver.inputs)]
    with torch.inference_mode():
        _memory(destination).copy_(_memory(sender.inputs[send]))
