"""Keeps a Triton kernel's raw pointers within its tensors, beyond which is the host's own heap."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from npu_async.device.block_sizes import ROUNDING
from npu_async.dropin.native.load import native
from npu_async.dropin.notes import note


class Memory:
    """The addresses that one launch may use."""

    def __init__(self, kernel: str) -> None:
        self._kernel = kernel
        self._spans: list[tuple[int, int]] = []

    def bound_to(self, arguments: Sequence[Any], may_reach_others: bool) -> None:
        """Allow the storages of these arguments. A table of addresses may name any live block."""
        storages = [value.untyped_storage() for value in arguments if isinstance(value, Tensor)]
        self._spans = [(storage.data_ptr(), storage.nbytes()) for storage in storages]
        if may_reach_others:
            self._spans += native.live_spans()

    def to_read(self, addresses: Any, mask: Any, itemsize: int) -> Any:
        """Return the mask less what is out of bounds, where hardware reads whatever lies there."""
        allowed = self._allowed(addresses, mask, itemsize)
        if allowed is not mask:
            note(f"the Triton kernel {self._kernel} reads outside its tensors, and is given zeros")
        return allowed

    def to_write(self, addresses: Any, mask: Any, itemsize: int) -> Any:
        """Return the mask less what falls in a block's padding. Raise for what is further out."""
        allowed = self._allowed(addresses, mask, itemsize)
        if allowed is not mask:
            blocks = [(start, ROUNDING.size_of(nbytes)) for start, nbytes in self._spans]
            if (mask & ~allowed & ~_is_within(blocks, addresses, itemsize)).any():
                raise RuntimeError(
                    f"the Triton kernel {self._kernel} writes outside its tensors, which on "
                    "hardware damages other memory or fails the device"
                )
            note(f"the Triton kernel {self._kernel} writes past a tensor's end, into its padding")
        return allowed

    def _allowed(self, addresses: Any, mask: Any, itemsize: int) -> Any:
        """Return the mask itself if all that it selects is within bounds, and else a new one."""
        used = addresses[mask]
        if not used.size:
            return mask
        first, end = int(used.min()), int(used.max()) + itemsize
        if any(start <= first and end <= start + nbytes for start, nbytes in self._spans):
            return mask
        is_allowed = _is_within(self._spans, addresses, itemsize)
        return mask if is_allowed[mask].all() else mask & is_allowed


def _is_within(spans: list[tuple[int, int]], addresses: Any, itemsize: int) -> Any:
    is_within = np.zeros(addresses.shape, bool)
    for start, nbytes in spans:
        is_within |= (addresses >= start) & (addresses < start + max(nbytes - itemsize + 1, 0))
    return is_within
