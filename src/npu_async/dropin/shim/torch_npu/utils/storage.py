"""What torch_npu adds to PyTorch's storages, and the tensors of old checkpoints."""

import io
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, TypedStorage, UntypedStorage

from npu_async import patches
from npu_async.dropin.process.storages import storages
from npu_async.runtime.checkpoints import rebuild_old_layout
from npu_async.runtime.storages import leading_bytes
from torch_npu import _C
from torch_npu._not_emulated import stand_ins
from torch_npu.utils import serialization

__getattr__ = stand_ins(__name__)

_plain_cpu: Any = UntypedStorage.cpu
_plain_deepcopy: Any = TypedStorage._deepcopy


def _rebuild_npu_tensor(
    storage: TypedStorage,
    storage_offset: int,
    size: tuple[int, ...],
    stride: tuple[int, ...],
    requires_grad: bool,
    backward_hooks: Any,
    npu_storage_info: bool | int,
) -> Tensor:
    """Rebuild a tensor from the checkpoint of an old torch_npu, which names this function."""
    serialization._warn_legacy_serialization(
        "Warning: The current version of the file storing weights is old, and later releases may "
        "not read it. Save it again with a newer torch.",
        "oldfile",
    )
    tensor: Any = torch._utils._rebuild_tensor(storage, storage_offset, size, stride)
    stays_on_host = serialization._maps_to_cpu()
    if torch._guards.detect_fake_mode(None) is not None:
        tensor.fake_device = torch.device("cpu" if stays_on_host else "npu")
    elif not stays_on_host and not tensor.is_meta:
        tensor = rebuild_old_layout(storages, tensor, npu_storage_info, _to_npu)
    tensor.requires_grad = requires_grad  # only now, so that it is a leaf
    tensor._backward_hooks = backward_hooks
    result: Tensor = tensor
    return result


def _to_npu(tensor: Tensor) -> Tensor:
    return tensor if tensor.device.type == "npu" else tensor.to("npu")


def _cpu(self: UntypedStorage) -> Any:
    """Copy a storage to the host, without the padding of its format."""
    held = storages.find(self)
    if held is None:
        return _plain_cpu(self)
    return leading_bytes(self, held.descriptor.data_bytes).cpu().untyped_storage()


def _deepcopy(self: TypedStorage, memo: dict[Any, Any]) -> Any:
    """Copy a storage, on its NPU and in its format, once for each `memo`."""
    storage = self._untyped_storage
    if storage.device.type != "npu":
        return _plain_deepcopy(self, memo)
    copies = memo.setdefault("torch", {})
    if storage._cdata not in copies:
        copies[storage._cdata] = storages.duplicate(storage)
    return self._new_wrapped_storage(copies[storage._cdata])


def _share_npu_(self: UntypedStorage | TypedStorage) -> tuple[Any, ...]:
    return _C._share_npu_(self)


def _new_shared_npu(*items: Any) -> UntypedStorage:
    return _C._new_shared_npu(*items)


def _release_ipc_counter_npu(*items: Any) -> None:
    _C._release_ipc_counter_npu(*items)


def _typed_storage_release_ipc_counter_npu(*items: Any, device: object = "npu") -> None:
    _C._release_ipc_counter_npu(*items)


def _pickling_as_a_zip(plain: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap `__reduce__`, whose old file format cannot hold an NPU's storage, to use the new one."""

    def reduce(self: Any) -> Any:
        if _C._untyped(self).device.type != "npu":
            return plain(self)
        file = io.BytesIO()
        torch.save(self, file)
        return torch.storage._load_from_bytes, (file.getvalue(),)

    return reduce


def _shared_if_on_npu(plain: Callable[[UntypedStorage], bool]) -> Callable[[UntypedStorage], bool]:
    return lambda self: self.device.type == "npu" or plain(self)


def _add_storage_methods() -> None:
    """Patch torch's two classes of storage, and let `weights_only` load old checkpoints."""
    patches.wrap("torch:UntypedStorage.is_shared", _shared_if_on_npu)
    patches.assign("torch:UntypedStorage.cpu", _cpu)
    patches.assign("torch:TypedStorage._deepcopy", _deepcopy)
    for kind, release in (
        ("torch:UntypedStorage", _release_ipc_counter_npu),
        ("torch:TypedStorage", _typed_storage_release_ipc_counter_npu),
    ):
        patches.assign(f"{kind}._release_ipc_counter_npu", staticmethod(release))
        patches.assign(f"{kind}._share_npu_", _share_npu_)
        patches.assign(f"{kind}._new_shared_npu", staticmethod(_new_shared_npu))
        patches.wrap(f"{kind}.__reduce__", _pickling_as_a_zip)
    patches.call("torch.serialization:add_safe_globals", [_rebuild_npu_tensor])
