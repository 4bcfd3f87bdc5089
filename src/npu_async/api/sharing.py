"""Sharing a tensor between the ranks of one server."""

import weakref
from typing import Any, final

import torch
from torch import Tensor

from npu_async.api.arguments import ByReference
from npu_async.api.port import Exported, Port, Residence
from npu_async.api.storages import RankStorages
from npu_async.api.stream import Event
from npu_async.device.sharing import FREED, OTHER_SERVER, PRODUCER_GONE, Share, bad_handle
from npu_async.events import inputs
from npu_async.runtime.storages import check_can_be_sent, viewed_like


@final
class ShareHandle(ByReference):
    """From `Device.share`. It holds its producer's memory until it is opened and dropped."""

    _ready: Event | None = None

    def __init__(self, port: Port, tensor: Tensor, block: int) -> None:
        self._port = port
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
        return f"<ShareHandle of rank {self._port.process.log.rank}, block {self._block}>"


def share(storages: RankStorages, tensor: Tensor) -> ShareHandle:
    port, held = storages.port, storages.held(tensor)
    check_can_be_sent(tensor)
    storage, handle = tensor.untyped_storage(), ShareHandle(port, tensor, held.block)
    residence = port.own_residence(storage)

    def export() -> Share:
        assert residence is not None
        exported = handle._exported = residence.exported or _move_out(residence, storage)
        return Share(
            lambda: handle._count <= 0, lambda: None, lambda: setattr(exported, "memory", None)
        )

    if storage.nbytes():
        format, stream = held.descriptor.format.name, storages.stream.id
        call = inputs.ShareStorage(port.next_id(), held.block, format, stream=stream)
        handle._ready = Event(port, call.op, port.call(call, export), interprocess=True)
    return handle


def _move_out(residence: Residence, storage: Any) -> Exported:
    """The storage becomes one view among others, so that its end can still be seen."""
    memory: Any = torch.UntypedStorage(storage.nbytes())
    memory._swap_data_ptr_(storage)  # no byte moves, as NumPy arrays may point at them
    storage._swap_data_ptr_(memory[:])
    exported = residence.exported = Exported(memory)
    if tenant := residence.port.process.device.allocator.tenant(residence.block):
        tenant.storage = lambda: exported.memory
    return exported


def open_shared(storages: RankStorages, handle: ShareHandle) -> Tensor:
    port = storages.port
    port.check_reachable()
    if not isinstance(handle, ShareHandle):
        raise TypeError(f"expected what Device.share returns, not {type(handle).__name__}")
    producer, memory = handle._port, handle._exported.memory
    if not port.shares_a_server_with(producer):
        raise storages.spell(bad_handle(OTHER_SERVER))
    if producer.process.ended is not None or memory is None:
        raise storages.spell(bad_handle(PRODUCER_GONE if producer.process.ended else FREED))
    if handle._ready is None:
        tensor = viewed_like(handle._like, storages.upload(memory))
    else:
        storages.stream.wait_event(handle._ready)
        rank = producer.process.log.rank
        call = inputs.OpenShared(port.next_id(), memory.nbytes(), rank, handle._block)
        tenant, storage = port.call(call), memory[:]
        tensor = viewed_like(handle._like, storage)
        tenant.storage = port.settle(tensor, call.block).storage
        weakref.finalize(storage, _count_down, port, handle).atexit = False
    if handle._is_parameter:
        return torch.nn.Parameter(tensor, handle._requires_grad)
    return tensor.requires_grad_(handle._requires_grad)


def _count_down(consumer: Port, handle: ShareHandle) -> None:
    if consumer.process.ended is None or consumer.process.failure is not None:  # not if killed
        handle.release()
