"""What torch_npu adds to `torch.save` and `torch.load`."""

import contextlib
import pickle
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, UntypedStorage

from npu_async import patches
from npu_async.dropin import environment
from npu_async.dropin.process.storages import storages
from npu_async.dropin.saving.numpy_files import patch_numpy_files
from npu_async.dropin.saving.safetensors_files import patch_safetensors
from npu_async.dropin.saving.torch_files import patch_torch_files
from npu_async.runtime import checkpoints
from npu_async.runtime.storages import Held
from torch_npu._not_emulated import stand_ins
from torch_npu.utils._error_code import ErrCode, pta_error

__getattr__ = stand_ins(__name__)

__all__ = ["load", "save", "save_async"]
ALWAYS_WARN_LEGACY_SERIALIZATION = False
RE_MAP_CPU = False
load, save = torch.load, torch.save  # the additions are in what these call

_torch: Any = torch.serialization
_plain = {
    name: getattr(_torch, name) for name in ("_save", "_legacy_save", "_load", "_legacy_load")
}
_loading = threading.local()
_warned: set[str] = set()


def _get_always_warn_legacy_serialization() -> bool:
    return ALWAYS_WARN_LEGACY_SERIALIZATION


def _set_always_warn_legacy_serialization(always_warn: bool) -> None:
    global ALWAYS_WARN_LEGACY_SERIALIZATION
    ALWAYS_WARN_LEGACY_SERIALIZATION = always_warn


def _warn_legacy_serialization(message: str, kind: str) -> None:
    """Print a warning, by default only the first of its kind."""
    if ALWAYS_WARN_LEGACY_SERIALIZATION or kind not in _warned:
        _warned.add(kind)
        if environment.warnings_are_shown():
            print(message)


def _maps_to_cpu() -> bool:
    """Return whether the load on this thread maps to the CPU, or else the last load did.

    Within a load its own setting counts, whatever other threads or nested loads have set.
    """
    own: bool | None = getattr(_loading, "maps_to_cpu", None)
    return RE_MAP_CPU if own is None else own


@contextlib.contextmanager
def _mapping_to(map_location: object) -> Iterator[None]:
    """Note for the length of a load whether its `map_location` names the CPU."""
    global RE_MAP_CPU
    outer = getattr(_loading, "maps_to_cpu", None)
    is_named = isinstance(map_location, str | torch.device)
    RE_MAP_CPU = _loading.maps_to_cpu = is_named and "cpu" in str(map_location)
    try:
        yield
    finally:
        _loading.maps_to_cpu = outer


def _load(file: Any, map_location: Any, *args: Any, **kwargs: Any) -> Any:
    with _mapping_to(map_location):
        return _plain["_load"](file, map_location, *args, **kwargs)


def _legacy_load(file: Any, map_location: Any, pickle_module: Any, **kwargs: Any) -> Any:
    """Load the old file format. Like torch_npu, load to the CPU first and then move."""
    with _mapping_to(map_location):
        if pickle_module is _torch._weights_only_unpickler:
            return _plain["_legacy_load"](file, map_location, pickle_module, **kwargs)
        _warn_legacy_serialization(
            "Warning: since the loaded file is not a zipfile, map_location should be a string "
            "or a torch.device.",
            "load",
        )
        if not isinstance(map_location, str | torch.device):
            return _plain["_legacy_load"](file, map_location, pickle_module, **kwargs)
        value = _plain["_legacy_load"](file, "cpu", pickle_module, **kwargs)
        return value if _maps_to_cpu() else _moved(value, map_location)


def _moved(value: Any, device: str | torch.device) -> Any:
    """Return the value with all of its tensors on the device."""
    if isinstance(value, Tensor):
        return value.to(device)
    if isinstance(value, dict):
        value.update({key: _moved(item, device) for key, item in value.items()})
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(_moved(item, device) for item in value)
    return value


def _save(value: object, file: Any, pickle_module: Any, *args: Any, **kwargs: Any) -> None:
    """Write a zip file, in which a storage of an internal format has no padding."""

    def without_padding(storage: UntypedStorage, held: Held) -> Any:
        return storage.cpu() if held.descriptor.format.is_internal else storage

    with checkpoints.saving_pickler(storages, pickle_module, without_padding) as pickler:
        _plain["_save"](value, file, pickler, *args, **kwargs)


def _legacy_save(value: object, file: Any, pickle_module: Any, *args: Any, **kwargs: Any) -> None:
    """Write the old file format, with a warning, unless there is an NPU storage."""

    def refuse(*_: object) -> NoReturn:
        text = "The old file format cannot hold an NPUStorageImpl; save a zip file or CPU tensors."
        raise RuntimeError(text + pta_error(ErrCode.NOT_SUPPORT))

    _warn_legacy_serialization(
        'Warning: torch.save with "_use_new_zipfile_serialization = False" is not recommended for '
        "NPU tensors. Move them to the CPU first.",
        "save",
    )
    with checkpoints.saving_pickler(storages, pickle_module, refuse) as pickler:
        _plain["_legacy_save"](value, file, pickler, *args, **kwargs)


def save_async(
    obj: object,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = _torch.DEFAULT_PROTOCOL,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    model: torch.nn.Module | None = None,
) -> None:
    """Save on a thread and a stream of its own. `model`'s next forward pass waits for it."""
    if not _use_new_zipfile_serialization:
        text = 'save_async cannot be used with "_use_new_zipfile_serialization = False"'
        raise RuntimeError(text + pta_error(ErrCode.PARAM))
    stream = torch.Stream("npu")
    stream.wait_stream(torch.accelerator.current_stream())

    def write() -> None:
        with stream:
            torch.save(obj, f, pickle_module, pickle_protocol, True, _disable_byteorder_record)

    thread = threading.Thread(target=write)
    thread.start()
    if model is not None:
        _wait_before_use(model, thread)


def _wait_before_use(model: torch.nn.Module, thread: threading.Thread) -> None:
    """Make the model's next forward pass wait for the thread."""

    def wait(module: torch.nn.Module, _: object) -> None:
        if module is model:
            thread.join()
            hook.remove()

    # Not a hook on the model itself, which may be what is being pickled.
    hook = patches.call("torch.nn.modules.module:register_module_forward_pre_hook", wait)


def _add_serialization_methods() -> None:
    """Patch torch's saving and loading, so that a checkpoint keeps each tensor's format."""
    utils: Any = torch._utils
    get_metadata, set_metadata = utils.get_tensor_metadata, utils.set_tensor_metadata

    def get_with_descriptor(tensor: Tensor) -> Any:
        return get_metadata(tensor) | checkpoints.metadata_of(storages, tensor)

    def set_with_descriptor(tensor: Tensor, metadata: checkpoints.Metadata) -> None:
        set_metadata(tensor, metadata)
        checkpoints.restore(storages, tensor, metadata)

    patches.assign("torch._utils:get_tensor_metadata", get_with_descriptor)
    patches.assign("torch._utils:set_tensor_metadata", set_with_descriptor)
    if environment.is_shapes_only():
        patch_torch_files(_plain)
        patch_safetensors()
        patch_numpy_files()
    for function in (_save, _legacy_save, _load, _legacy_load):
        patches.assign(f"torch.serialization:{function.__name__}", function)
