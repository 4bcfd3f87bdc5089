"""The values that stand in for unknown ones.

Every unknown element stands for one, or for zero. So a loss and a norm are 1, while a test for NaN
or infinity comes out false through whichever ops the program spells it.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_async.dropin.native.load import native
from npu_async.ops.calls import OpCall
from npu_async.ops.row import Spreads
from npu_async.ops.table import row_of
from npu_async.ops.values import Values


def is_absent(tensor: Tensor) -> bool:
    return native.values_of(tensor) == Values.ABSENT


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


def stand_for_zero(call: OpCall, dtypes: Sequence[torch.dtype]) -> list[bool]:
    """Return for each output, given its dtype, whether its elements stand for zero."""
    absent = [tensor for tensor in _read_by(call) if is_absent(tensor)]
    zeros = list(map(native.stands_for_zero, absent))
    if _is_elementwise(call.op):
        # Otherwise the difference of two unknown floats would make a loss of zero.
        may_vanish = any(zeros) or not _read_by(call)
        is_zero = not _on_one_element(call)
        return [is_zero and (may_vanish or not dtype.is_floating_point) for dtype in dtypes]
    # An integer that comes from floats alone is an index, and zero is always in bounds.
    counts_ones = any(
        not is_zero and not tensor.is_floating_point()
        for tensor, is_zero in zip(absent, zeros, strict=True)
    )
    reads_only_zeros = bool(zeros) and all(zeros)
    return [not counts_ones if is_integer(dtype) else reads_only_zeros for dtype in dtypes]


def choices(shape: Sequence[int], dim: int, candidates: int, skew: float) -> Tensor:
    """Return indices for a top-k or a sort along `dim`, which choose all candidates equally often.

    Each row begins one further on. With a skew, candidate 0 moves forward in each row, so that it
    is among the first k of so many times as many rows, for any k.
    """
    lengths = list(shape)
    chosen = lengths.pop(dim)
    rows = torch.arange(torch.Size(lengths).numel()).unsqueeze(1)
    columns = torch.arange(chosen)
    indices = (rows + columns) % candidates
    usual_place = -rows % candidates
    new_place = (usual_place / skew).long()
    indices = torch.where(columns == usual_place, (rows + new_place) % candidates, indices)
    if skew > 1 and candidates > 1:
        # The others take turns, or it would always be the same ones that make way.
        indices = 1 + (indices - 1 + rows // candidates) % (candidates - 1)
    indices = indices.masked_fill(columns == new_place, 0)
    return indices.view(*lengths, chosen).movedim(-1, dim)


@functools.cache
def _is_elementwise(op: OpOverload) -> bool:
    row = row_of(op.name())
    if torch.Tag.nondeterministic_seeded in op.tags:
        return False
    if row.overwrites or row.spreads is Spreads.ELEMENTWISE:
        return row.spreads is not Spreads.BY_LIST
    # torch leaves its tag off some overloads, and has it on others that only share their name.
    has_a_dimension = any(formal.name == "dim" for formal in op._schema.arguments)
    return torch.Tag.pointwise in op.tags and not has_a_dimension


def _read_by(call: OpCall) -> list[Tensor]:
    formals, overwrites = call.op._schema.arguments, row_of(call.op.name()).overwrites
    return [
        tensor
        for position, tensor in call.tensors()
        if not (formals[position].is_write and (formals[position].is_out or overwrites))
    ]


def _on_one_element(call: OpCall) -> bool:
    """Compute an elementwise op on its arguments' stand-ins, and return whether it gives non-zero.

    This also raises the CPU's errors for a dtype, which a meta kernel does not know.
    """

    def miniature(tensor: Tensor, keeps_zero: bool) -> Tensor:
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)  # which some kernels lack
        value = 0 if keeps_zero and native.stands_for_zero(tensor) else 1
        return torch.full(
            (1,) * tensor.dim(), value, dtype=torch.float32 if is_half else tensor.dtype
        )

    def compute(keeps_zero: bool) -> bool:
        shrink = functools.partial(miniature, keeps_zero=keeps_zero)
        args, kwargs = tree_map_only(Tensor, shrink, (call.args, call.kwargs))
        for formal in call.op._schema.arguments:
            if formal.is_out:
                kwargs[formal.name].resize_(0)
        return bool(tree_leaves(call.op(*args, **kwargs))[0].item())

    try:
        return compute(keeps_zero=True)
    except RuntimeError:  # It may have been a division by a stand-in.
        return compute(keeps_zero=False)
