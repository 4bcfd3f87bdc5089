"""Moves and reduces the data of calls that have been matched."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from npu_async.events.inputs import Collective
from npu_async.hccl.lowering import Plan, Primitive, numel

_COMBINE: dict[str | None, Callable[..., Tensor]] = {
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


_WHOLE = slice(None)
# torch_npu copies these calls' tensors to and from flat buffers; HCCL takes the others' memory.
_COPYING_CALLS = ("all_gather", "reduce_scatter", "all_to_all", "scatter", "gather")


@dataclass(slots=True)
class Buffers:
    """One rank's tensors. An in-place call has no outputs, and a barrier has nothing."""

    call: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    factor: float | Tensor = 1.0  # of a PREMUL_SUM
    is_here: bool = True  # or else it has copies of another process's inputs, and no outputs

    def nth_tensor(self, index: int) -> Tensor:
        """Counting over the inputs, then the outputs."""
        return (*self.inputs, *self.outputs)[index]

    def as_moved(self) -> list[Tensor]:
        """The inputs and then the outputs, each with its elements in the order that they move."""
        tensors = [*self.inputs, *self.outputs]
        return tensors if self.call in _COPYING_CALLS else list(map(_memory, tensors))

    def packed(self, index: int) -> Tensor:
        """An input's bytes, for another process. Flat, they read the same as it does."""
        tensor = self.inputs[index]
        flat = tensor.data.reshape(-1) if self.call in _COPYING_CALLS else _memory(tensor)
        return as_bytes(flat)

    def packed_bytes(self, index: int) -> bytes:
        tensor = self.inputs[index]
        if _is_plain(tensor):
            return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
        return self.packed(index).numpy().tobytes()

    def overwrite(self, index: int, data: bytearray) -> None:
        """The inverse of `packed`, counting as `nth_tensor` does."""
        tensor = self.nth_tensor(index)
        if _is_plain(tensor) and len(data) == tensor.nbytes:
            ctypes.memmove(tensor.data_ptr(), bytes(data), len(data))
            return
        target = tensor.data if self.call in _COPYING_CALLS else _memory(tensor)
        with torch.inference_mode():
            target.copy_(over(data, tensor.dtype).view(target.shape))

    def read(self) -> Tensor:
        if self.call in _COPYING_CALLS:
            return torch.cat([tensor.data.reshape(-1) for tensor in self.inputs])
        return _memory(self.inputs[0])

    def write(self, flat: Tensor, shares: Sequence[int] = ()) -> None:
        """A share may be longer than its tensor, by padding."""
        if not self.is_here:
            return
        if self.call not in _COPYING_CALLS:
            _memory(self.outputs[0]).copy_(flat)
            return
        for share, tensor in zip(
            flat.split(list(shares or [len(flat)])), self.outputs, strict=True
        ):
            tensor.data.copy_(share[: tensor.numel()].view(tensor.shape))


def as_bytes(flat: Tensor) -> Tensor:
    """One element counts as contiguous whatever its stride, which a view of bytes would refuse."""
    return flat.contiguous().as_strided((len(flat),), (1,)).view(torch.uint8)


def _is_plain(tensor: Tensor) -> bool:
    """Then its bytes can be copied with no torch op, each of which would hand the GIL over."""
    return (
        tensor.is_contiguous() and tensor.nbytes > 0 and not (tensor.is_conj() or tensor.is_neg())
    )


def over(data: bytearray, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)


def _memory(tensor: Tensor) -> Tensor:
    """The elements in the order that they lie in. Like HCCL, this is invisible to autograd."""
    data = tensor.data
    return data if data.dim() == 1 else data.as_strided((data.numel(),), (1,))


def _term(primitive: Primitive, rank: Buffers, length: int, part: slice) -> Tensor:
    term = rank.read() if rank.inputs else torch.zeros(1, dtype=torch.float32)
    if length and len(term) != length:
        term = torch.nn.functional.pad(term, (0, length - len(term)))
    if primitive.reduce_op != "premul_sum":
        return term if part is _WHOLE else term[part]
    factor = float(rank.factor)  # as other processes get it; a tensor could change the dtype
    if rank.call == "reduce_scatter_tensor" and rank.is_here:
        return term.mul_(factor)[part]
    return term[part] * factor


def reduced(
    primitive: Primitive,
    ranks: Sequence[Buffers],
    *,
    length: int = 0,
    part: slice = _WHOLE,
    out: Tensor | None = None,
    in_place: bool = False,
) -> Tensor:
    """Always in rank order, so that floating-point results repeat. `in_place` is in the first."""
    first, *terms = (_term(primitive, rank, length, part) for rank in ranks)
    combine = _COMBINE.get(primitive.reduce_op, torch.add)
    if out is not None and terms:
        total = combine(first, terms.pop(0), out=out)
    else:
        total = first.to(getattr(torch, primitive.dtype), copy=not in_place)
    for term in terms:
        combine(total, term, out=total)
    return _divided(total, len(ranks)) if primitive.reduce_op == "avg" else total


def _divided(total: Tensor, count: int) -> Tensor:
    return total.div_(count, rounding_mode=None if total.is_floating_point() else "trunc")


def _allreduce(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    total = reduced(primitive, ranks, in_place=ranks[0].is_here)
    if results := [_memory(rank.inputs[0]) for rank in ranks if rank.is_here and rank.inputs]:
        torch._foreach_copy_(results, [total] * len(results))  # it skips a copy onto itself


def _reduce(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    if (root := ranks[primitive.root or 0]).is_here:
        _memory(root.inputs[0]).copy_(reduced(primitive, ranks))
    for rank in ranks:
        if rank.is_here and rank is not root and primitive.reduce_op == "avg":  # as torch_npu does
            _divided(_memory(rank.inputs[0]), len(ranks))


def _broadcast(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    source = _memory(ranks[primitive.root or 0].inputs[0])
    for rank in ranks:
        if rank.is_here:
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
    """A list is laid end to end whatever its length, and cut or padded to fit."""
    shares = primitive.shares or (primitive.numel,) * len(ranks)
    here = [index for index, rank in enumerate(ranks) if rank.is_here]
    if len(here) > 1:
        _deal_out(reduced(primitive, ranks, length=sum(shares)), primitive, ranks)
        return
    part = slice(sum(shares[: here[0]]), sum(shares[: here[0] + 1]))
    ranks[here[0]].write(reduced(primitive, ranks, length=sum(shares), part=part))


def _scatter(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    _deal_out(ranks[primitive.root or 0].read(), primitive, ranks)


def _gather(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    root = primitive.root or 0
    if ranks[root].is_here:
        ranks[root].write(torch.cat([rank.read() for rank in ranks]), plans[root].receives)


def _alltoall(primitive: Primitive, ranks: Sequence[Buffers], plans: Sequence[Plan]) -> None:
    sent = [rank.read().split(list(plan.sends)) for rank, plan in zip(ranks, plans, strict=True)]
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


def move(plans: Sequence[Plan], ranks: Sequence[Buffers], message: tuple[int, int] | None) -> None:
    """A collective, or with `message` one tensor from the first rank to the second."""
    with torch.inference_mode():  # the only mode in which every kind of tensor can be written
        if message is not None:
            sent, received = ranks[0].nth_tensor(message[0]), ranks[1].nth_tensor(message[1])
            _memory(received).copy_(_memory(sent))
            return
        primitives = plans[0].primitives
        for n, primitive in enumerate(primitives):
            parts = ranks if len(primitives) == 1 else [_nth(rank, n) for rank in ranks]
            _MOVES[primitive.kind](primitive, parts, plans)


def move_bytes(
    plans: Sequence[Plan], ranks: Sequence[tuple[Collective, float, Sequence[bytes]]]
) -> list[dict[int, bytearray]]:
    """From each rank's call, factor and packed inputs: its tensors that change, by position."""
    memory, buffers = [], []
    for call, factor, inputs in ranks:
        dtypes = [getattr(torch, meta.dtype) for meta in (*call.inputs, *call.outputs)]
        outputs = zip(call.outputs, dtypes[len(inputs) :], strict=True)
        lengths = (numel(meta) * dtype.itemsize for meta, dtype in outputs)
        memory.append([*map(bytearray, inputs), *map(bytearray, lengths)])
        tensors = list(map(over, memory[-1], dtypes))
        buffers.append(Buffers(call.name, tensors[: len(inputs)], tensors[len(inputs) :], factor))
    move(plans, buffers, None)
    return [
        {n: data for n, data in enumerate(own) if n >= len(inputs) or data != inputs[n]}
        for own, (_, _, inputs) in zip(memory, ranks, strict=True)
    ]


def _nth(rank: Buffers, n: int) -> Buffers:
    """One call of a coalesced batch."""
    return replace(rank, inputs=rank.inputs[n : n + 1], outputs=rank.outputs[n : n + 1])


def flows(primitive: Primitive, source: int, target: int) -> bool:
    """Whether the inputs of one of a collective's ranks bear on another's results."""
    if source == target:
        return False
    if primitive.kind in ("broadcast", "scatter"):
        return source == primitive.root
    return target == primitive.root if primitive.kind in ("reduce", "gather") else True
