"""Gives the core's casts and copies the native backend's storages."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from npu_async.device.formats import Descriptor, Format, default_format
from npu_async.dropin.native import rules
from npu_async.dropin.native.load import native
from npu_async.dropin.native.values import BlockDescriptor
from npu_async.dropin.process.state import state
from npu_async.errors import Failure
from npu_async.events import inputs
from npu_async.runtime.storages import Held, Storages

_UNDESCRIBED = Descriptor((0,), (1,), torch.int8, Format.ND)  # until a tensor uses the storage


def _to_native(descriptor: Descriptor) -> BlockDescriptor:
    sizes, strides, dtype, format = descriptor
    return BlockDescriptor(sizes, strides, dtype, format, format.is_internal)


def _descriptor_of(storage: UntypedStorage) -> Descriptor:
    """Return the descriptor that the native side keeps with a storage's block."""
    kept = native.describe_storage(storage)
    if kept is None:
        return _UNDESCRIBED
    has_format = kept.format != Format.UNDEFINED
    format = Format(kept.format) if has_format else default_format(len(kept.sizes))
    return Descriptor(kept.sizes, kept.strides, kept.dtype, format)


class NativeStorages(Storages):
    """Allocates, labels and copies a script's storages."""

    def allow_internal_format(self, allowed: bool) -> None:
        self.allows_internal_format = allowed
        native.allow_internal_formats(allowed)

    def call(self, call: inputs.Call) -> Any:
        return state.session().call(call)

    def to_exception(self, failure: Failure) -> Exception:
        return rules.to_exception(failure)

    def warn_once(self, text: str) -> None:
        rules.warn_once(text)

    def find(self, storage: UntypedStorage) -> Held | None:
        if storage.device.type != "npu":
            return None
        descriptor = _descriptor_of(storage).covering(storage.nbytes())
        return Held(native.block_of_storage(storage) or 0, storage.device.index, descriptor)

    def held(self, tensor: Tensor) -> Held:
        """Return where a storage is. One that has been resized has its tensor's dtype again."""
        held, storage = super().held(tensor), tensor.untyped_storage()
        if storage.nbytes() and native.describe_storage(storage) is None:
            flat = _UNDESCRIBED._replace(dtype=tensor.dtype).covering(storage.nbytes())
            return held._replace(descriptor=flat)
        return held

    def relabel(self, storage: UntypedStorage, descriptor: Descriptor) -> None:
        native.relabel(storage, _to_native(descriptor))

    def allocate(self, descriptor: Descriptor, device: int) -> UntypedStorage:
        nbytes, padding = descriptor.nbytes, descriptor.nbytes - descriptor.data_bytes
        return native.new_storage(device, _to_native(descriptor), nbytes, padding)

    def point_into(self, tensor: Tensor, lender: Tensor, offset: int) -> None:
        """Make the tensor's storage a part of the lender's, from `offset` of its elements on."""
        native.point_into(
            tensor.untyped_storage(), lender.untyped_storage(), offset * tensor.itemsize
        )

    def launch_copy(self, destination: Tensor, source: Tensor) -> None:
        destination.copy_(source)


storages = NativeStorages()
