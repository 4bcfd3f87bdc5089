"""The private native calls that recovery frameworks and storages use."""

import torch

from npu_async.dropin import environment
from npu_async.dropin.native.load import native
from npu_async.dropin.process.state import state
from npu_async.events import inputs
from torch_npu._C import _distributed_c10d as _distributed_c10d
from torch_npu._C import _mstx as _mstx
from torch_npu._C._storage import Storage as _Storage
from torch_npu._C._storage import _new_shared_npu as _new_shared_npu
from torch_npu._C._storage import _release_ipc_counter_npu as _release_ipc_counter_npu
from torch_npu._C._storage import _share_npu_ as _share_npu_
from torch_npu._C._storage import _tensor_construct_from_storage as _tensor_construct_from_storage
from torch_npu._C._storage import _untyped as _untyped
from torch_npu._not_emulated import stand_ins

__getattr__ = stand_ins(__name__)
_storage_Use_Count = native.storage_use_count


def _checked_id(device: int) -> int:
    """Return the id of a device that exists. Upstream checks no range, and its driver refuses."""
    if type(device) is not int:
        raise TypeError(f"the device id must be an int, not {type(device).__name__}")
    state.check_device(device if device >= 0 else state.device_count())
    return device


def _block_of(storage: _Storage) -> int | None:
    block: int | None = native.block_of_storage(_untyped(storage))
    return block


def _npu_stopDevice(device: int) -> int:
    call = inputs.StopDevice(device_only=True, device=_checked_id(device))
    return int(state.session().call(call))


def _npu_restart_device(device: int) -> None:
    call = inputs.RestartDevice(False, False, device_only=True, device=_checked_id(device))
    state.session().call(call)


def _npu_check_uce_in_memory(device: int) -> int:
    call = inputs.CheckUce(device=_checked_id(device))
    return int(state.session().call(call))


def _npu_get_uce_addr() -> list[dict[str, int]]:
    """Return the addresses and sizes of the memory that has had an uncorrectable error."""
    return state.session().memory.uce_addresses()


def _recovery_all_npu_stream(device: int) -> None:
    """Rebuild all of the device's streams."""
    call = inputs.RebuildStreams(device=_checked_id(device))
    state.session().call(call)


def _check_npu_data_ptr(storage: _Storage) -> bool:
    """Return whether the storage is free of the mark that makes it unsafe after a fault."""
    block = _block_of(storage)
    return not block or state.session().memory.is_safe(block)


def _update_npu_data_ptr(storage: _Storage) -> None:
    """Clear the storage's unsafe mark."""
    if block := _block_of(storage):
        state.session().call(inputs.MarkSafe(block))


def _mark_all_npu_data_ptr_unsafe(device: int) -> None:
    call = inputs.MarkAllUnsafe(device=_checked_id(device))
    state.session().call(call)


def _set_npu_data_unsafe_flag(flag: bool) -> None:
    state.session().call(inputs.SetUnsafeCheck(bool(flag)))


def _get_npu_data_unsafe_flag() -> bool:
    return state.started is not None and state.started.process.unsafe.check_enabled


def _npu_get_soc_version() -> int:
    return environment.chip().soc_version


def _npu_getDeviceCount() -> int:
    return state.device_count()


def _npu_getDevice() -> int:
    return int(native.current_device())


def _npu_setDevice(device: int) -> None:
    torch._C._accelerator_setDeviceIndex(device)
    state.note_chosen_device(device)


def _npu_setStream(stream_id: int, device_index: int, device_type: int) -> None:
    stream = torch.Stream(stream_id=stream_id, device_index=device_index, device_type=device_type)
    torch._C._accelerator_setStream(stream)


def _npu_getCurrentRawStream(device: int) -> int:
    return int(vars(torch)["npu"].current_stream(device).npu_stream)


_npu_getCurrentRawStreamNoWait = _npu_getCurrentRawStream


def _npu_hostEmptyCache() -> None:
    native.empty_pinned_cache()


def _weak_ref_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return an alias of the tensor that does not keep its memory allocated."""
    return native.weak_alias(tensor)


class _NPUTaskGroupHandle:
    """Names a graph's task group."""

    def __init__(self) -> None:
        self._number = native.new_handle()
