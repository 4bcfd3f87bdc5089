"""Sharing a tensor between the ranks of one server."""

import weakref
from typing import Any, final

import torch
from torch import Tensor

from npu_async.api.arguments import ByReference
from npu_async.api.rank_client import Exported, RankClient, StorageRecord
from npu_async.api.storages import RankStorages
from npu_async.api.stream import Event
from npu_async.compat import split_off_bytes
from npu_async.device.sharing import FREED, OTHER_SERVER, PRODUCER_GONE, Share, bad_handle
from npu_async.events import inputs
from npu_async.runtime.storages import check_can_be_sent, viewed_like


@final
class ShareHandle(ByReference):
    """What `Device.share` returns.

    It holds its producer's memory until it is opened and dropped.
    """

    _ready: Event | None = None

    def __init__(self, client: RankClient, tensor: Tensor, block: int) -> None:
        self._client = client
        self._block = block
        self._like = viewed_like(
            tensor, torch.UntypedStorage(tensor.untyped_storage().nbytes(), device="meta")
        )
        self._requires_grad = tensor.requires_grad
        self._is_parameter = isinstance(tensor, torch.nn.Parameter)
        self._exported = Exported(torch.UntypedStorage())
        self._count = 1

    def release(self) -> None:
        """Give it up unopened, as `_release_ipc_counter_npu` does."""
        self._count -= 1

    def __repr__(self) -> str:
        return f"<ShareHandle of rank {self._client.process.log.rank}, block {self._block}>"


def share(storages: RankStorages, tensor: Tensor) -> ShareHandle:
    """Export a tensor's block, and return the handle with which another rank can open it."""
    client, held = storages.client, storages.held(tensor)
    check_can_be_sent(tensor)
    storage, handle = tensor.untyped_storage(), ShareHandle(client, tensor, held.block)
    record = client.own_storage_record(storage)

    def export() -> Share:
        """Move the bytes out, and return the core's means to ask after them and release them."""
        assert record is not None
        exported = handle._exported = record.exported or _move_out(record, storage)
        return Share(
            lambda: handle._count <= 0, lambda: None, lambda: setattr(exported, "memory", None)
        )

    if storage.nbytes():
        format, stream = held.descriptor.format.name, storages.stream.id
        call = inputs.ShareStorage(client.next_id(), held.block, format, stream=stream)
        handle._ready = Event(client, call.op, client.call(call, export), interprocess=True)
    return handle


def _move_out(record: StorageRecord, storage: Any) -> Exported:
    """Give a storage's bytes an owner of their own, which can outlive it.

    The storage becomes one view among others, so that its end can still be seen.
    """
    exported = record.exported = Exported(split_off_bytes(storage))
    if allocation := record.client.process.device.allocator.allocation(record.block):
        allocation.storage = lambda: exported.memory
    return exported


def open_shared(storages: RankStorages, handle: ShareHandle) -> Tensor:
    """Return a tensor over the memory of a handle, or raise if this rank cannot reach it."""
    client = storages.client
    client.check_reachable()
    if not isinstance(handle, ShareHandle):
        raise TypeError(f"expected what Device.share returns, not {type(handle).__name__}")
    producer, memory = handle._client, handle._exported.memory
    if not client.shares_a_server_with(producer):
        raise storages.to_exception(bad_handle(OTHER_SERVER))
    if producer.process.ended is not None or memory is None:
        raise storages.to_exception(bad_handle(PRODUCER_GONE if producer.process.ended else FREED))
    if handle._ready is None:
        tensor = viewed_like(handle._like, storages.upload(memory))
    else:
        storages.stream.wait_event(handle._ready)
        rank = producer.process.log.rank
        call = inputs.OpenShared(client.next_id(), memory.nbytes(), rank, handle._block)
        allocation, storage = client.call(call), memory[:]
        tensor = viewed_like(handle._like, storage)
        allocation.storage = client.settle(tensor, call.block).storage
        weakref.finalize(storage, _count_down, client, handle).atexit = False
    if handle._is_parameter:
        return torch.nn.Parameter(tensor, handle._requires_grad)
    return tensor.requires_grad_(handle._requires_grad)


def _count_down(consumer: RankClient, handle: ShareHandle) -> None:
    """Release a handle whose tensor the consumer has dropped.

    A killed consumer releases nothing.
    """
    if consumer.process.ended is None or consumer.process.failure is not None:  # not if killed
        handle.release()
