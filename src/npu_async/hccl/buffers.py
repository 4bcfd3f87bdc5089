"""One rank's tensors in a call, as the flat memory that HCCL reads and writes."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npu_async.events.base import TensorMeta

# torch_npu copies these calls' tensors to and from flat buffers; HCCL takes the others' memory.
_COPYING_CALLS = ("all_gather", "reduce_scatter", "all_to_all", "scatter", "gather")


@dataclass(slots=True)
class Buffers:
    """Holds one rank's tensors. An in-place call has no outputs, and a barrier has nothing.

    A tensor's position counts over the inputs and then the outputs.
    """

    call: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    factor: float | Tensor = 1.0  # of a PREMUL_SUM
    is_here: bool = True  # or else it has copies of another process's inputs, and no outputs
    # The flight recorder's frames of the caller, if that is on another thread than the core.
    frames: list[dict[str, Any]] | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.inputs, *self.outputs))

    def tensor_at(self, position: int) -> Tensor:
        return (*self.inputs, *self.outputs)[position]

    def as_moved(self) -> list[Tensor]:
        """Return its tensors by position, each with its elements in the order that they move."""
        tensors = [*self.inputs, *self.outputs]
        return tensors if self.call in _COPYING_CALLS else list(map(in_memory_order, tensors))

    def packed(self, position: int) -> Tensor:
        """Return an input as a flat tensor of bytes, which another process reads as the same."""
        tensor = self.inputs[position]
        flat = tensor.data.reshape(-1) if self.call in _COPYING_CALLS else in_memory_order(tensor)
        return as_bytes(flat)

    def packed_bytes(self, position: int) -> bytes:
        """Return a copy of what `packed` gives."""
        tensor = self.inputs[position]
        if _is_plain(tensor):
            return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
        return self.packed(position).numpy().tobytes()

    def overwrite(self, position: int, data: bytearray) -> None:
        """Fill a tensor from bytes that are laid out as `packed` gives them."""
        tensor = self.tensor_at(position)
        if _is_plain(tensor) and len(data) == tensor.nbytes:
            ctypes.memmove(tensor.data_ptr(), bytes(data), len(data))
            return
        target = tensor.data if self.call in _COPYING_CALLS else in_memory_order(tensor)
        with torch.inference_mode():
            target.copy_(tensor_over(data, tensor.dtype).view(target.shape))

    def read(self) -> Tensor:
        """Return the flat buffer that HCCL reads."""
        if self.call in _COPYING_CALLS:
            return torch.cat([tensor.data.reshape(-1) for tensor in self.inputs])
        return in_memory_order(self.inputs[0])

    def write(self, flat: Tensor, shares: Sequence[int] = ()) -> None:
        """Fill the outputs from HCCL's flat buffer, where padding may make a share too long."""
        if not self.is_here:
            return
        if self.call not in _COPYING_CALLS:
            in_memory_order(self.outputs[0]).copy_(flat)
            return
        parts = flat.split(list(shares or [len(flat)]))
        for part, tensor in zip(parts, self.outputs, strict=True):
            tensor.data.copy_(part[: tensor.numel()].view(tensor.shape))


def in_memory_order(tensor: Tensor) -> Tensor:
    """Return a flat view of the elements as they lie. Like HCCL, it is invisible to autograd."""
    data = tensor.data
    return data if data.dim() == 1 else data.as_strided((data.numel(),), (1,))


def as_bytes(flat: Tensor) -> Tensor:
    """Return the bytes of a flat tensor."""
    # One element counts as contiguous whatever its stride, which a view of bytes would refuse.
    return flat.contiguous().as_strided((len(flat),), (1,)).view(torch.uint8)


def tensor_over(data: bytearray, dtype: torch.dtype) -> Tensor:
    """Return a flat tensor that shares the memory of `data`."""
    return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)


def dtype_of(meta: TensorMeta) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, meta.dtype)
    return dtype


def _is_plain(tensor: Tensor) -> bool:
    """Return whether its bytes can be copied with no torch op, which would hand the GIL over."""
    return (
        tensor.is_contiguous() and tensor.nbytes > 0 and not (tensor.is_conj() or tensor.is_neg())
    )
