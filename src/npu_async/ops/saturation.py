"""Saturation mode, in which an overflow gives the largest value, and what has no value gives 0."""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch._ops import OpOverload

from npu_async.ops.calls import OpCall, tensors_of
from npu_async.ops.fallbacks import falls_back
from npu_async.ops.kernel import listed
from npu_async.ops.row import FLOATS
from npu_async.ops.table import row_of

UNSCALE = "aten::_amp_foreach_non_finite_check_and_unscale_"
# These cannot overflow, although their rows do not say that they only move elements.
_EXACT = """
    abs amax amin clamp clamp_max clamp_min fill maximum minimum neg relu _npu_reshape_and_cache
""".split()
# These can, although their rows say so.
_ADDING = ("index_add", "scatter_add")


class Saturation:
    """Clamps what one process's devices compute, and keeps each one's overflow flag.

    Its methods take host tensors, and are called as a stream runs an op.
    """

    def __init__(self, is_known: Callable[[Tensor], bool]) -> None:
        """`is_known` says whether a tensor has values, which by shapes few have."""
        self._is_known = is_known
        self._overflowed: set[int] = set()

    def has_overflowed(self, device: int) -> bool:
        return device in self._overflowed

    def clear(self, device: int) -> None:
        self._overflowed.discard(device)

    def clamp(self, tensors: Iterable[Tensor], device: int) -> None:
        """Replace each infinity and NaN in computed tensors, and set the flag if there was one."""
        for tensor in tensors:
            is_plain = tensor.layout is torch.strided and not tensor.is_nested
            if not (is_plain and tensor.dtype in FLOATS and self._is_known(tensor)):
                continue
            with torch.inference_mode():
                if not tensor.isfinite().all():
                    self._overflowed.add(device)
                    tensor.data.nan_to_num_()

    def after_op(self, call: OpCall, results: object, device: int) -> None:
        """Clamp what an op has written and made, unless it has only moved values."""
        if _computes(call):
            formals = call.op._schema.arguments
            written = [tensor for at, tensor in call.tensors() if formals[at].is_write]
            self.clamp(written or tensors_of(listed(results)), device)

    def unscale(
        self, gradients: Sequence[Tensor], found_inf: Tensor, inv_scale: Tensor, device: int
    ) -> None:
        """Run the scaler's op, which has only the flag to go by, since no gradient is infinite."""
        if not gradients:
            return
        if self.has_overflowed(device):
            self.clear(device)
            found_inf.fill_(1)
            return
        for gradient in gradients:
            gradient.mul_(inv_scale.view(()))
        self.clamp(gradients, device)


def _computes(call: OpCall) -> bool:
    """Return whether the device does arithmetic in a call. A copy does only if it casts."""
    if row_of(call.op.name()).copies:
        return len({tensor.dtype for _, tensor in call.tensors()}) > 1
    given = call.by_name()
    adds_up = given.get("accumulate") is True or isinstance(given.get("reduce"), str)
    return adds_up or _always_computes(call.op)


@functools.cache
def _always_computes(op: OpOverload) -> bool:
    row, name = row_of(op.name()), op.overloadpacket.__name__.removesuffix("_")
    if falls_back(op) or row.chooses or name in _EXACT:
        return False
    return name in _ADDING or not row.moves
