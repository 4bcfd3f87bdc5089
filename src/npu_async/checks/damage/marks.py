"""Which bytes of which storages are damaged, read and written by the elements of a tensor."""

import ctypes
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy
import torch
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from torch import Tensor

from npu_async.checks.damage.ranges import NOTHING, Mask, Ranges
from npu_async.events.checks import Way


@dataclass(eq=False)
class Marked:
    """A storage that has damaged bytes."""

    storage: weakref.ref[torch.UntypedStorage]
    way: Way
    bytes: Ranges = NOTHING
    # A copy of memory that can be written with no op, as through NumPy, to show such writes.
    last_seen: NDArray[numpy.uint8] | None = None
    name: str | None = None  # if the model or the optimizer has one for it
    elements: int = 0  # of the last tensor that was written to it
    step: int = 0  # of the job, when it was last written
    steps_carried: int = 0  # for how many steps running it has passed among nameless tensors
    is_accumulated: bool = False  # it has been updated in place, in more than one step
    is_in_use: bool = False  # an op has touched it since the fault, and since the last restart


def has_bytes(tensor: Tensor) -> bool:
    """Return whether it is an ordinary tensor, whose elements lie in a storage of its own."""
    is_a_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_a_wrapper or torch.nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided:
        return False
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized or not tensor.numel():
        return False
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return False
    return span_of(tensor)[1] <= tensor.untyped_storage().nbytes()


def span_of(tensor: Tensor) -> tuple[int, int]:
    """Return the tensor's first byte in its storage, and one past its last."""
    start = int(tensor.storage_offset())
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    length = 1 + sum((size - 1) * stride for size, stride in dimensions)
    return start * tensor.itemsize, (start + length) * tensor.itemsize


def memory_of(tensor: Tensor) -> NDArray[numpy.uint8]:
    """Return the bytes of a host tensor's whole storage, with no op that would be followed."""
    storage = tensor.untyped_storage()
    memory = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
    return numpy.ctypeslib.as_array(memory)


def everything_in(tensor: Tensor) -> Ranges:
    """Return the numbers of all of the tensor's elements."""
    return Ranges.between(0, tensor.numel())


def _strided(flat: Mask, like: Tensor) -> Mask:
    """View a flat mask with a tensor's shape and strides."""
    return as_strided(flat, tuple(like.shape), like.stride())


class Marks:
    """Keeps the damaged bytes of each storage.

    Its tensors are in host memory, and their elements are numbered as `reshape(-1)` has them.
    """

    def __init__(self, on_freed: Callable[[Marked], None]) -> None:
        self.by_storage: dict[int, Marked] = {}  # by the address of torch's own object
        self._on_freed = on_freed

    def find(self, tensor: Tensor) -> Marked | None:
        """Return the record of the tensor's storage, if any of that is damaged."""
        if not self.by_storage or not has_bytes(tensor):
            return None
        return self.by_storage.get(tensor.untyped_storage()._cdata)

    def read(self, tensor: Tensor) -> Ranges:
        """Return the tensor's damaged elements."""
        marked = self.find(tensor)
        if marked is None:
            return NOTHING
        start, end = span_of(tensor)
        self._forget_overwritten(marked, tensor)
        elements = (marked.bytes & Ranges.between(start, end)).as_elements(start, tensor.itemsize)
        length = (end - start) // tensor.itemsize
        if not elements or tensor.is_contiguous():
            return elements
        if elements.is_all_of(length):
            return everything_in(tensor)
        return Ranges.where(_strided(elements.mask(length), tensor).ravel())

    def write(self, tensor: Tensor, elements: Ranges, way: Way) -> Marked | None:
        """Mark these elements and clear the tensor's others. Return its storage, if marked."""
        marked = self.find(tensor)
        if marked is None and not (elements and has_bytes(tensor)):
            return None
        storage, (start, end) = tensor.untyped_storage(), span_of(tensor)
        covered = everything_in(tensor)
        if not tensor.is_contiguous():
            length = (end - start) // tensor.itemsize
            covered, elements = (_in_memory(part, tensor, length) for part in (covered, elements))
        if marked is None:
            reference = weakref.ref(storage, functools.partial(self._forget, storage._cdata))
            marked = self.by_storage[storage._cdata] = Marked(reference, way)
        others = marked.bytes - covered.as_bytes(start, tensor.itemsize)
        marked.bytes = others | elements.as_bytes(start, tensor.itemsize)
        if not marked.bytes:
            del self.by_storage[storage._cdata]
            return None
        if elements:
            marked.way = way
        if marked.last_seen is not None and len(marked.last_seen) == storage.nbytes():
            marked.last_seen[start:end] = memory_of(tensor)[start:end]
        return marked

    def _forget(self, storage: int, _: object) -> None:
        """Drop the marks of a storage that has been freed."""
        if (marked := self.by_storage.pop(storage, None)) is not None:
            self._on_freed(marked)

    @staticmethod
    def _forget_overwritten(marked: Marked, tensor: Tensor) -> None:
        """Clear the bytes that have changed with no op: they hold new data, as from gloo."""
        if marked.last_seen is None or len(marked.last_seen) != tensor.untyped_storage().nbytes():
            return
        start, end = span_of(tensor)
        before, now = marked.last_seen[start:end], memory_of(tensor)[start:end]
        changed = Ranges.where(before != now)
        if changed:
            # A whole range goes, as the bytes in it that kept their values were already right.
            damaged = marked.bytes & Ranges.between(start, end)
            marked.bytes -= damaged.touching(changed.as_bytes(start, 1))
            before[:] = now


def _in_memory(elements: Ranges, tensor: Tensor, length: int) -> Ranges:
    """Renumber a view's elements by where they lie, counting from its first."""
    if not elements or (elements.is_all_of(tensor.numel()) and tensor.numel() >= length):
        return Ranges.between(0, length) if elements else NOTHING
    flat = numpy.zeros(length, bool)
    _strided(flat, tensor)[...] = elements.mask(tensor.numel()).reshape(tuple(tensor.shape))
    return Ranges.where(flat)
