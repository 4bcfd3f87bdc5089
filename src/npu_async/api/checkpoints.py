"""Saving and loading with the async API, whose tensors torch takes for the CPU's."""

import contextlib
import functools
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.types import FileLike

from npu_async import patches
from npu_async.api.storages import RankStorages
from npu_async.device.formats import Descriptor, Format
from npu_async.runtime import checkpoints
from npu_async.runtime.storages import Held, viewed_like


def _replacing(name: str, wrapper: Callable[..., Any]) -> contextlib.ExitStack:
    """Return a context in which `wrapper` gets each call of a function of `torch._utils`.

    torch has no hook for a CPU tensor's metadata. No other rank runs meanwhile.
    """
    return patches.wrap(f"torch._utils:{name}", lambda plain: functools.partial(wrapper, plain))


def save(storages: RankStorages, value: object, file: FileLike) -> None:
    """Write a checkpoint in which the rank's device tensors are saved as an NPU's."""

    def without_padding(storage: UntypedStorage, held: Held) -> UntypedStorage:
        count = held.descriptor.data_bytes
        part: UntypedStorage = storage[:count] if count else UntypedStorage()
        return part

    def get_metadata(original: Any, tensor: Tensor) -> Any:
        return original(tensor) | checkpoints.metadata_of(storages, tensor)

    with (
        _replacing("get_tensor_metadata", get_metadata),
        checkpoints.saving_pickler(storages, pickle, without_padding) as pickler,
    ):
        torch.save(value, file, pickler)


def load(storages: RankStorages, file: FileLike, weights_only: bool) -> Any:
    """Read a checkpoint, and put what was saved from any NPU on the rank's device."""

    def place(storage: Any, location: str) -> Any:
        """Upload a storage that was saved from an NPU. None leaves any other to torch."""
        return storages.upload(storage) if location.startswith("npu") else None

    def set_metadata(original: Any, tensor: Tensor, metadata: checkpoints.Metadata) -> None:
        original(tensor, metadata)
        checkpoints.restore(storages, tensor, metadata)

    def to_device(tensor: Tensor) -> Tensor:
        storage = storages.upload(tensor.untyped_storage())
        storages.relabel(storage, Descriptor.of(tensor))
        return viewed_like(tensor, storage)

    def rebuild(*args: Any) -> Tensor:
        """Stand in for `_rebuild_npu_tensor`, which torch_npu's older checkpoints name."""
        *view, requires_grad, _, info = args
        tensor = torch._utils._rebuild_tensor(*view)
        tensor = checkpoints.rebuild_old_layout(storages, tensor, info, to_device)
        return tensor.requires_grad_(requires_grad)

    known: dict[str, Any] = {
        "torch_npu.utils.storage._rebuild_npu_tensor": rebuild,
        "torch_npu.npu._format.Format": _format,
    }

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if name == "Format" and f"{module}.{name}" in known:
                return Format  # some versions of Python pickle a member by its name
            return known.get(f"{module}.{name}") or super().find_class(module, name)

    module = SimpleNamespace(Unpickler=Unpickler, load=pickle.load, __name__="pickle")
    stand_ins = [(stand_in, name) for name, stand_in in known.items()]
    with (
        _replacing("set_tensor_metadata", set_metadata),
        patches.call("torch.serialization:safe_globals", stand_ins),
    ):
        return torch.load(file, place, None if weights_only else module, weights_only=weights_only)


def _format(number: int) -> int:
    """Stand in for torch_npu's `Format` in a checkpoint, and keep its number."""
    return number
