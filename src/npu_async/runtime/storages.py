"""Casts and copies of whole storages, for both front doors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from npu_async.device import formats
from npu_async.device.formats import Descriptor, Format
from npu_async.errors import Failure, host_tensor_failure
from npu_async.events import inputs
from npu_async.ops import overruns


class Held(NamedTuple):
    """A storage on a device."""

    block: int
    device: int
    descriptor: Descriptor


def viewed_like(tensor: Tensor, storage: UntypedStorage) -> Tensor:
    """Return a view of `storage` with the dtype, shape, strides and offset of `tensor`."""
    view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


def leading_bytes(storage: UntypedStorage, count: int) -> Tensor:
    """Return a view of a storage's first `count` bytes."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (count,), (1,))


def check_can_be_sent(tensor: Tensor) -> None:
    """Raise if autograd ties a tensor to this process."""
    if tensor.requires_grad and not tensor.is_leaf:
        raise RuntimeError(
            "Cowardly refusing to serialize non-leaf tensor which requires_grad: autograd cannot "
            "cross between processes. Send tensor.detach() instead."
        )


def may_hold_tensors(value: object) -> bool:
    try:
        return bool(torch._jit_internal._extract_tensors(value))
    except Exception:  # it cannot be pickled, and so cannot be searched
        return True


class _Cast(torch.autograd.Function):
    """Moves a tensor to another storage, and lets its gradient pass unchanged."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, storage: UntypedStorage) -> Tensor:
        return viewed_like(tensor, storage)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Storages(ABC):
    """Casts and copies storages. A front door supplies the methods that move and label memory."""

    allows_internal_format = False

    @abstractmethod
    def call(self, call: inputs.Call) -> Any:
        """Pass a call to the core, and return its result."""

    @abstractmethod
    def to_exception(self, failure: Failure) -> Exception:
        """Return the exception that the program sees for a failure."""

    @abstractmethod
    def warn_once(self, text: str) -> None:
        """Warn the program, unless it has had the same warning."""

    @abstractmethod
    def find(self, storage: UntypedStorage) -> Held | None:
        """Return where a storage is on a device, or None if it is in host memory."""

    @abstractmethod
    def relabel(self, storage: UntypedStorage, descriptor: Descriptor) -> None:
        """Give a storage another descriptor, and leave its bytes as they are."""

    @abstractmethod
    def allocate(self, descriptor: Descriptor, device: int) -> UntypedStorage:
        """Return a new storage on a device."""

    @abstractmethod
    def launch_copy(self, destination: Tensor, source: Tensor) -> None:
        """Queue a copy on the current stream."""

    def held(self, tensor: Tensor) -> Held:
        """Return where a tensor's storage is on a device, or raise if it is on the host."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
        held = self.find(tensor.untyped_storage())
        if held is None:
            raise self.to_exception(host_tensor_failure())
        if not held.descriptor.nbytes:  # it has no block, and so nowhere to keep a format
            return held._replace(descriptor=Descriptor.of(tensor))
        return held

    def storage_numel(self, tensor: Tensor) -> int:
        """Return the number of elements in a tensor's storage, padding included."""
        descriptor = self.held(tensor).descriptor
        return tensor.untyped_storage().nbytes() // descriptor.dtype.itemsize

    def empty(
        self, sizes: Sequence[int], dtype: torch.dtype | None, device: int, format: object
    ) -> Tensor:
        """Return a new tensor in the format that the device gives when asked for `format`."""
        like = torch.empty(tuple(sizes), dtype=dtype, device="meta")
        try:
            chosen = formats.format_for_new(formats.find_format(format), like.shape, like.dtype)
        except Failure as failure:
            raise self.to_exception(failure) from None
        return viewed_like(like, self.allocate(Descriptor.of(like)._replace(format=chosen), device))

    def cast(self, tensor: Tensor, format: object) -> Tensor:
        """Return a tensor in another format, given by id, by name or by a tensor that has it."""
        storage = self._cast_storage(tensor, format)
        function: Any = _Cast
        return tensor if storage is None else function.apply(tensor, storage)

    def cast_in_place(self, tensor: Tensor, format: object) -> Tensor:
        if (storage := self._cast_storage(tensor, format)) is not None:
            tensor.data = viewed_like(tensor, storage)
        return tensor

    def duplicate(self, storage: UntypedStorage) -> UntypedStorage:
        """Return a copy of a device's storage, for a deep copy."""
        held = self.find(storage)
        assert held is not None
        self.call(self.about(inputs.CopyStorage, held))
        return self._copy(storage, held, self.kept_format(held.descriptor))

    def kept_format(self, descriptor: Descriptor) -> Format:
        """Return the format that a copy gets: the same, unless internal ones are not allowed."""
        sizes, _, dtype, format = descriptor
        if self.allows_internal_format or not format.is_internal:
            return format
        self.warn_once(formats.NOT_ALLOWED)
        return formats.format_for_new(format.base, sizes, dtype)

    @staticmethod
    def about(kind: type[inputs.WholeStorage], held: Held) -> inputs.WholeStorage:
        """Return a call of this kind on the whole of a storage."""
        descriptor = held.descriptor
        return kind(held.block, descriptor.data_bytes, descriptor.format.name, device=held.device)

    def _cast_storage(self, tensor: Tensor, format: object) -> UntypedStorage | None:
        """Return a copy of a tensor's storage in that format, or None if its own will do."""
        held, storage = self.held(tensor), tensor.untyped_storage()
        sizes, _, dtype, source = held.descriptor
        if overruns.overruns(tensor):
            raise self.to_exception(overruns.refusal("npu_format_cast", tensor))
        if isinstance(format, Tensor):
            format = self.held(format).descriptor.format
        try:
            wanted = formats.find_format(format)
        except Failure as failure:
            raise self.to_exception(failure) from None
        allowed = self.allows_internal_format
        dtype_name = str(dtype).removeprefix("torch.")
        call = inputs.FormatCast(
            held.block, dtype_name, sizes, source.name, wanted.name, allowed, device=held.device
        )
        result = Format(self.call(call))
        if not storage.nbytes():
            return None
        if formats.only_relabels(source, wanted):
            self.relabel(storage, held.descriptor._replace(format=result))
            return None
        if wanted.is_internal and not allowed:
            self.warn_once(formats.NOT_ALLOWED)
        return self._copy(storage, held, result)

    def _copy(self, storage: UntypedStorage, held: Held, format: Format) -> UntypedStorage:
        """Allocate a storage in that format, and queue a copy of the data to it."""
        fresh = self.allocate(held.descriptor._replace(format=format), held.device)
        if count := held.descriptor.data_bytes:
            self.launch_copy(leading_bytes(fresh, count), leading_bytes(storage, count))
        return fresh
