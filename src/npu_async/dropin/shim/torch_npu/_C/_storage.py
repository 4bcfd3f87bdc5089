"""The native calls on storages."""

from typing import Any

import torch
from torch import Tensor, TypedStorage, UntypedStorage

from npu_async.dropin.native.rules import to_exception
from npu_async.dropin.process.state import state
from npu_async.dropin.process.storages import storages
from npu_async.errors import ErrCode, Failure
from npu_async.runtime.storages import Held

Storage = UntypedStorage | TypedStorage


def _untyped(storage: Storage) -> UntypedStorage:
    return storage._untyped_storage if isinstance(storage, TypedStorage) else storage


def _held(storage: Storage, call: str) -> Held:
    """Return the core's record of an NPU's storage, or raise as upstream's `call` does."""
    if not isinstance(storage, Storage):
        raise TypeError(f"{call} needs a storage, not {type(storage).__name__}")
    held = storages.find(_untyped(storage))
    if held is None:
        raise to_exception(Failure(f"{call}: only available on NPU.", ErrCode.PARAM))
    return held


def _check(call: str, items: tuple[Any, ...], kinds: tuple[type, ...]) -> None:
    """Raise as upstream's `call` does unless the items have these types."""
    if len(items) != len(kinds):
        raise to_exception(Failure(f"tuple of {len(kinds)} items expected", ErrCode.PARAM))
    if not all(map(isinstance, items, kinds)):
        wanted = ", ".join(kind.__name__ for kind in kinds)
        given = ", ".join(type(item).__name__ for item in items)
        raise TypeError(f"{call} expects ({wanted}), but got ({given})")


def _tensor_construct_from_storage(storage: Storage) -> Tensor:
    """Return a tensor over the whole storage, with the shape that its descriptor has."""
    sizes, strides, dtype, _ = _held(storage, "_tensor_construct_from_storage").descriptor
    whole = _untyped(storage)
    return torch.empty(0, dtype=dtype, device=whole.device).set_(whole, 0, sizes, strides)


def _share_npu_(storage: Storage) -> tuple[Any, ...]:
    """Share a storage, and return the items by which another process opens it."""
    held = _held(storage, "_share_npu_")
    return state.session().ipc.share(_untyped(storage), held)


def _new_shared_npu(*items: Any) -> UntypedStorage:
    """Open a storage that another process has shared."""
    _check("_new_shared_npu", items, (int, bytes, int, int, bytes, int, bytes, bool))
    device, handle, nbytes, offset, counters, slot, event, has_event = items
    ipc = state.session().ipc
    return ipc.open(device, handle, nbytes, offset, counters, slot, event if has_event else None)


def _release_ipc_counter_npu(*items: Any) -> None:
    """Tell the process that has shared a storage that one user is done with it."""
    from npu_async.dropin.process.ipc import release_counter

    _check("_release_ipc_counter_npu", items, (bytes, int))
    release_counter(*items)
