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


class Held(NamedTuple):
    """A storage on a device."""

    block: int
    device: int
    descriptor: Descriptor


def viewed_like(tensor: Tensor, storage: UntypedStorage) -> Tensor:
    """The same view, of another storage."""
    view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


def leading_bytes(storage: UntypedStorage, count: int) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (count,), (1,))


def check_can_be_sent(tensor: Tensor) -> None:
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
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, storage: UntypedStorage) -> Tensor:
        return viewed_like(tensor, storage)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Storages(ABC):
    """A front door supplies the abstract methods, which only move and label memory."""

    allows_internal_format = False

    @abstractmethod
    def call(self, call: inputs.Call) -> Any: ...

    @abstractmethod
    def to_exception(self, failure: Failure) -> Exception: ...

    @abstractmethod
    def warn_once(self, text: str) -> None: ...

    @abstractmethod
    def find(self, storage: UntypedStorage) -> Held | None:
        """None if it is in host memory."""

    @abstractmethod
    def relabel(self, storage: UntypedStorage, descriptor: Descriptor) -> None: ...

    @abstractmethod
    def allocate(self, descriptor: Descriptor, device: int) -> UntypedStorage: ...

    @abstractmethod
    def launch_copy(self, destination: Tensor, source: Tensor) -> None: ...

    def held(self, tensor: Tensor) -> Held:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
        held = self.find(tensor.untyped_storage())
        if held is None:
            raise self.to_exception(host_tensor_failure())
        if not held.descriptor.nbytes:  # it has no block, and so nowhere to keep a format
            return held._replace(descriptor=Descriptor.of(tensor))
        return held

    def storage_numel(self, tensor: Tensor) -> int:
        descriptor = self.held(tensor).descriptor
        return descriptor.nbytes // descriptor.dtype.itemsize

    def empty(
        self, sizes: Sequence[int], dtype: torch.dtype | None, device: int, format: object
    ) -> Tensor:
        like = torch.empty(tuple(sizes), dtype=dtype, device="meta")
        try:
            chosen = formats.format_for_new(formats.find_format(format), like.shape, like.dtype)
        except Failure as failure:
            raise self.to_exception(failure) from None
        return viewed_like(like, self.allocate(Descriptor.of(like)._replace(format=chosen), device))

    def cast(self, tensor: Tensor, format: object) -> Tensor:
        """`format` is an id, a name or a tensor that has it."""
        storage = self._cast_storage(tensor, format)
        function: Any = _Cast
        return tensor if storage is None else function.apply(tensor, storage)

    def cast_in_place(self, tensor: Tensor, format: object) -> Tensor:
        if (storage := self._cast_storage(tensor, format)) is not None:
            tensor.data = viewed_like(tensor, storage)
        return tensor

    def duplicate(self, storage: UntypedStorage) -> UntypedStorage:
        """For a deep copy."""
        held = self.find(storage)
        assert held is not None
        self.call(self.about(inputs.CopyStorage, held))
        return self._copy(storage, held, self.kept_format(held.descriptor))

    def kept_format(self, descriptor: Descriptor) -> Format:
        sizes, _, dtype, format = descriptor
        if self.allows_internal_format or not format.is_internal:
            return format
        self.warn_once(formats.NOT_ALLOWED)
        return formats.format_for_new(format.base, sizes, dtype)

    @staticmethod
    def about(kind: type[inputs.WholeStorage], held: Held) -> inputs.WholeStorage:
        descriptor = held.descriptor
        return kind(held.block, descriptor.data_bytes, descriptor.format.name, device=held.device)

    def _cast_storage(self, tensor: Tensor, format: object) -> UntypedStorage | None:
        """None if the tensor's own will do."""
        held, storage = self.held(tensor), tensor.untyped_storage()
        sizes, _, dtype, source = held.descriptor
        if isinstance(format, Tensor):
            format = self.held(format).descriptor.format
        try:
            wanted = formats.find_format(format)
        except Failure as failure:
            raise self.to_exception(failure) from None
        allowed = self.allows_internal_format
        call = inputs.FormatCast(
            held.block, str(dtype)[6:], sizes, source.name, wanted.name, allowed, device=held.device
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
        fresh = self.allocate(held.descriptor._replace(format=format), held.device)
        if count := held.descriptor.data_bytes:
            self.launch_copy(leading_bytes(fresh, count), leading_bytes(storage, count))
        return fresh
