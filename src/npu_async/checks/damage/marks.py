"""Which bytes of which storages are damaged, read and written by the elements of a tensor."""

import ctypes
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from npu_async.checks.contents import Contents
from npu_async.checks.damage.layouts import Layout
from npu_async.checks.damage.ranges import NOTHING, Ranges
from npu_async.checks.damage.snapshots import Memory, Snapshot
from npu_async.events.checks import Way


@dataclass(eq=False)
class Marked:
    """A storage that has damaged bytes."""

    storage: weakref.ref[torch.UntypedStorage]
    way: Way
    bytes: Ranges = NOTHING
    last_seen: Snapshot | None = None  # of memory that can be written with no op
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
    if tensor.is_contiguous():
        return start * tensor.itemsize, (start + tensor.numel()) * tensor.itemsize
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    length = 1 + sum((size - 1) * stride for size, stride in dimensions)
    return start * tensor.itemsize, (start + length) * tensor.itemsize


def memory_of(tensor: Tensor) -> Memory:
    """Return the bytes of a host tensor's whole storage, with no op that would be followed."""
    storage = tensor.untyped_storage()
    memory = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
    return numpy.ctypeslib.as_array(memory)


def everything_in(tensor: Tensor) -> Ranges:
    """Return the numbers of all of the tensor's elements."""
    return Ranges.between(0, tensor.numel())


class Marks:
    """Keeps the damaged bytes of each storage.

    Its tensors are in host memory, and their elements are numbered as `reshape(-1)` has them.
    """

    def __init__(self, on_freed: Callable[[Marked], None], contents: Contents) -> None:
        self.by_storage: dict[int, Marked] = {}  # by the address of torch's own object
        self._on_freed, self._contents = on_freed, contents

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
        places = (marked.bytes & Ranges.between(start, end)).as_elements(start, tensor.itemsize)
        if not places or tensor.is_contiguous():
            return places
        return Layout.of(tensor).elements_at(places)

    def write(self, tensor: Tensor, elements: Ranges, way: Way) -> Marked | None:
        """Mark these elements and clear the tensor's others. Return its storage, if marked."""
        marked = self.find(tensor)
        if marked is None and not (elements and has_bytes(tensor)):
            return None
        storage, (start, end) = tensor.untyped_storage(), span_of(tensor)
        if marked is None:
            reference = weakref.ref(storage, functools.partial(self._forget, storage._cdata))
            marked = self.by_storage[storage._cdata] = Marked(reference, way)
        overwritten, places = Ranges.between(start, end), elements
        if not tensor.is_contiguous():
            layout, former = Layout.of(tensor), marked.bytes.as_elements(start, tensor.itemsize)
            overwritten = layout.filled_among(former).as_bytes(start, tensor.itemsize)
            places = layout.places_of(elements)
        marked.bytes = (marked.bytes - overwritten) | places.as_bytes(start, tensor.itemsize)
        if not marked.bytes:
            del self.by_storage[storage._cdata]
            return None
        if elements:
            marked.way = way
        if (snapshot := self._snapshot_of(marked, tensor)) is not None:
            snapshot.renew(memory_of(tensor), start, end)
        return marked

    def expose(self, marked: Marked, tensor: Tensor) -> None:
        """Watch the tensor's storage from now on for bytes that change with no op."""
        if marked.last_seen is None and self._contents.is_known(tensor):
            marked.last_seen = Snapshot(memory_of(tensor))

    def _forget(self, storage: int, _: object) -> None:
        """Drop the marks of a storage that has been freed."""
        if (marked := self.by_storage.pop(storage, None)) is not None:
            self._on_freed(marked)

    def _snapshot_of(self, marked: Marked, tensor: Tensor) -> Snapshot | None:
        """Return the snapshot of a storage, if its bytes can still be compared with that."""
        snapshot = marked.last_seen
        if snapshot is None or snapshot.nbytes != tensor.untyped_storage().nbytes():
            return None
        if not self._contents.is_known(tensor):
            marked.last_seen = None
        return marked.last_seen

    def _forget_overwritten(self, marked: Marked, tensor: Tensor) -> None:
        """Clear the bytes that have changed with no op: they hold new data, as from gloo."""
        if (snapshot := self._snapshot_of(marked, tensor)) is None:
            return
        start, end = span_of(tensor)
        if changed := snapshot.changes(memory_of(tensor), start, end):
            # A whole range goes, as the bytes in it that kept their values were already right.
            damaged = marked.bytes & Ranges.between(start, end)
            marked.bytes -= damaged.touching(changed)
            snapshot.renew(memory_of(tensor), start, end)
