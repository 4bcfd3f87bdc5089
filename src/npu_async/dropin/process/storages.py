"""The native backend's storages, as the core's casts and copies need them."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from npu_async.device.formats import Descriptor, Format, default_format
from npu_async.dropin.native import rules
from npu_async.dropin.native.load import native
from npu_async.dropin.process.state import state
from npu_async.errors import Failure
from npu_async.events import inputs
from npu_async.runtime.storages import Held, Storages


def _fields(descriptor: Descriptor) -> tuple[Any, ...]:
    return *descriptor, descriptor.format.is_internal


class NativeStorages(Storages):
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
        described = native.describe_storage(storage)
        sizes, strides, dtype, number = described or ([0], [1], torch.int8, Format.ND)
        format = default_format(len(sizes)) if number == Format.UNDEFINED else Format(number)
        descriptor = Descriptor(tuple(sizes), tuple(strides), dtype, format)
        block = native.block_of_storage(storage)
        return Held(block, storage.device.index, descriptor.covering(storage.nbytes()))

    def relabel(self, storage: UntypedStorage, descriptor: Descriptor) -> None:
        native.relabel(storage, _fields(descriptor))

    def allocate(self, descriptor: Descriptor, device: int) -> UntypedStorage:
        nbytes, padding = descriptor.nbytes, descriptor.nbytes - descriptor.data_bytes
        storage: UntypedStorage = native.new_storage(device, _fields(descriptor), nbytes, padding)
        return storage

    def point_into(self, tensor: Tensor, lender: Tensor, offset: int) -> None:
        """Makes its storage a part of the lender's, from `offset` of its own elements on."""
        native.point_into(
            tensor.untyped_storage(), lender.untyped_storage(), offset * tensor.itemsize
        )

    def launch_copy(self, destination: Tensor, source: Tensor) -> None:
        destination.copy_(source)


storages = NativeStorages()
