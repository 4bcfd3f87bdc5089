"""A rank's storages: CPU memory that its device has allocated."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from npu_async.api.rank_client import RankClient
from npu_async.api.stream import Stream, current_stream_id
from npu_async.api.tracking import Tracker
from npu_async.device.formats import Descriptor
from npu_async.errors import Failure
from npu_async.events import inputs
from npu_async.runtime.storages import Held, Storages, leading_bytes

T = TypeVar("T")
_MAX_POISONED_BYTES = 1 << 26  # beyond this, touching every page would cost real memory


def poisoned(tensor: Tensor) -> Tensor:
    """Fill a new tensor with bytes that show if it is read unwritten, and return it."""
    if 0 < tensor.nbytes <= _MAX_POISONED_BYTES:
        tensor.view(-1).view(torch.uint8).fill_(1 if tensor.dtype is torch.bool else 0xFF)
    return tensor


class RankStorages(Storages):
    """Allocates, labels and copies storages for the casts and checkpoints of the async API."""

    def __init__(self, client: RankClient, tracker: Tracker) -> None:
        self.client = client
        self._tracker = tracker

    @property
    def stream(self) -> Stream:
        return Stream(self.client, self._tracker, current_stream_id(self.client))

    def call(self, call: inputs.Call) -> Any:
        return self.client.call(call)

    def to_exception(self, failure: Failure) -> Exception:
        return self.client.process.host.to_exception(failure)

    def warn_once(self, text: str) -> None:
        self.client.warn_once(text)

    def find(self, storage: UntypedStorage) -> Held | None:
        record = self.client.own_storage_record(storage)
        if record is None:
            return None
        descriptor = record.descriptor.covering(storage.nbytes())
        return Held(record.block, self.client.process.log.device, descriptor)

    def held(self, tensor: Tensor) -> Held:
        """Return a tensor's block and descriptor.

        A launch may have resized the tensor into the padding, which leaves it in a base format.
        """
        held, view = super().held(tensor), Descriptor.of(tensor)
        reach = view.data_bytes + tensor.storage_offset() * tensor.itemsize
        if view.data_bytes and reach > held.descriptor.data_bytes:
            self.relabel(tensor.untyped_storage(), view)
            return super().held(tensor)
        return held

    def relabel(self, storage: UntypedStorage, descriptor: Descriptor) -> None:
        record = self.client.own_storage_record(storage)
        assert record is not None
        record.descriptor = descriptor

    def allocate(self, descriptor: Descriptor, device: int) -> UntypedStorage:
        dtype = descriptor.dtype
        count = descriptor.nbytes // dtype.itemsize
        return self._allocate_with(descriptor, lambda: poisoned(torch.empty(count, dtype=dtype)))

    def launch_copy(self, destination: Tensor, source: Tensor) -> None:
        self.stream.launch(Tensor.copy_, destination, source)

    def upload(self, storage: UntypedStorage) -> UntypedStorage:
        """Return a copy on the device of a storage on the host."""
        data = leading_bytes(storage, storage.nbytes()).view(torch.int8)
        fresh = self.client.allocate(data.nbytes, 1, self.stream.id, data.clone, "copy")
        return fresh.untyped_storage()

    def deepcopy(self, value: T) -> T:
        """Copy a value, and put the copies of its device tensors on the device.

        torch copies the bytes. Its memo then tells which storages have come from which.
        """
        memo: dict[Any, Any] = {}
        result = copy.deepcopy(value, memo)
        originals = [item for item in memo.get(id(memo), ()) if isinstance(item, Tensor)]
        for original in originals:
            self._adopt_copy(original, memo[id(original)])
            if original.grad is not None and memo[id(original)].grad is not None:
                self._adopt_copy(original.grad, memo[id(original)].grad)
        return result

    def _adopt_copy(self, original: Tensor, made: Tensor) -> None:
        """Put a deep copy on the device, in its original's format, if the original is there."""
        if self.client.block_of(original) is None or self.client.block_of(made) is not None:
            return
        held, storage = self.held(original), made.untyped_storage()
        self.call(self.about(inputs.CopyStorage, held))
        descriptor = held.descriptor._replace(format=self.kept_format(held.descriptor))
        is_cloned = isinstance(made, torch.nn.Parameter)  # and so has a storage of its own size
        if is_cloned and Descriptor.of(made)[:3] != descriptor[:3]:
            descriptor = Descriptor.of(made)
        self._allocate_with(
            descriptor, lambda: leading_bytes(storage.resize_(descriptor.nbytes), 0)
        )

    def _allocate_with(self, descriptor: Descriptor, make: Any) -> UntypedStorage:
        """Allocate a block for a descriptor, and return the storage of the tensor from `make`."""
        nbytes, itemsize = descriptor.nbytes, descriptor.dtype.itemsize
        padding = nbytes - descriptor.data_bytes
        tensor = self.client.allocate(nbytes, itemsize, self.stream.id, make, padding=padding)
        self.relabel(tensor.untyped_storage(), descriptor)
        return tensor.untyped_storage()
