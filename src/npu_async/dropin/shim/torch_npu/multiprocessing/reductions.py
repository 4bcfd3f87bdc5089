"""How multiprocessing's queues, pipes and spawn arguments carry NPU tensors and events."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing import reductions as plain
from torch.multiprocessing.reductions import StorageWeakRef, shared_cache, storage_from_cache

from npu_async import patches
from npu_async.dropin import environment
from npu_async.dropin.saving.queues import with_mark
from npu_async.runtime.storages import check_can_be_sent
from torch_npu.npu.streams import Event

__all__ = ["rebuild_npu_event", "rebuild_npu_tensor"]
_plain_reduce_tensor: Any = plain.reduce_tensor
_plain_reduce_storage: Any = plain.reduce_storage
_storage: Any = UntypedStorage


def rebuild_npu_event(device: Any, handle: bytes) -> Event:
    return Event.from_ipc_handle(device, handle)


def _npu_reduce_event(event: Event) -> tuple[Any, ...]:
    handle = event.ipc_handle()
    return rebuild_npu_event, (event.device, handle)


def rebuild_npu_tensor(
    tensor_cls: type,
    tensor_size: torch.Size,
    tensor_stride: tuple[int, ...],
    tensor_offset: int,
    storage_cls: type,
    dtype: torch.dtype,
    storage_device: int,
    storage_handle: bytes | None,
    storage_size_bytes: int,
    storage_offset_bytes: int,
    requires_grad: bool,
    ref_counter_handle: bytes,
    ref_counter_offset: int,
    event_handle: bytes,
    event_sync_required: bool,
) -> Tensor:
    """Open a tensor that another process has shared, over the same memory."""
    key = (storage_handle, storage_offset_bytes)
    counter = (ref_counter_handle, ref_counter_offset)
    if storage_handle is None or not storage_size_bytes:
        storage = UntypedStorage(0, device=torch.device("npu", storage_device))
    elif (storage := storage_from_cache(storage_cls, key)) is not None:
        _storage._release_ipc_counter_npu(*counter)  # its first share's is still held
    else:
        memory = (storage_device, storage_handle, storage_size_bytes, storage_offset_bytes)
        storage = _storage._new_shared_npu(*memory, *counter, event_handle, event_sync_required)
        shared_cache[key] = StorageWeakRef(storage)
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    tensor.set_(storage, tensor_offset, tensor_size, tensor_stride)
    if tensor_cls is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _npu_reduce_tensor(tensor: Tensor) -> Any:
    """Share a tensor's memory, and return how another process rebuilds the tensor."""
    if tensor.device.type != "npu":
        return _plain_reduce_tensor(tensor)
    check_can_be_sent(tensor)
    torch.utils.hooks.warn_if_has_hooks(tensor)
    storage: Any = tensor.untyped_storage()
    items = storage._share_npu_()
    view = (type(tensor), tensor.size(), tensor.stride(), tensor.storage_offset())
    kinds = (torch.TypedStorage, tensor.dtype)
    return rebuild_npu_tensor, (*view, *kinds, *items[:4], tensor.requires_grad, *items[4:])


def _npu_reduce_storage(storage: UntypedStorage) -> Any:
    if storage.device.type == "npu":
        raise RuntimeError("Cannot pickle NPU storage; try pickling a NPU tensor instead")
    reduced = _plain_reduce_storage(storage)
    return with_mark(storage, reduced) if environment.is_shapes_only() else reduced


def _add_reductions_methods() -> None:
    """Have multiprocessing send NPU tensors and events as handles."""
    patches.call("multiprocessing.reduction:register", Event, _npu_reduce_event)
    patches.assign("torch.multiprocessing.reductions:reduce_tensor", _npu_reduce_tensor)
    patches.assign("torch.multiprocessing.reductions:reduce_storage", _npu_reduce_storage)
    patches.call("torch.multiprocessing.reductions:init_reductions")
