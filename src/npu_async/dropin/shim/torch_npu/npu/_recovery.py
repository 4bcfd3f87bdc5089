"""Stopping and restarting a device, and the marks on tensors that a fault may have damaged."""

import logging

import torch

from npu_async.dropin.process.state import state
from npu_async.events.inputs import RestartDevice, StopDevice
from torch_npu import _C
from torch_npu.utils._error_code import ErrCode, _except_handler, pta_error  # noqa: F401

WATCHDOG_STATUS_RUN = 1
WATCHDOG_STATUS_STOP = 2
logger = logging.getLogger("torch_npu.recovery")


def _storage(value: object) -> torch.UntypedStorage | torch.TypedStorage:
    """Return the value if it is a storage, and else raise as torch_npu does."""
    if not isinstance(value, torch.UntypedStorage | torch.TypedStorage):
        text = f"param type should be TypedStorage or UntypedStorage, could not be {type(value)}"
        raise RuntimeError(text + pta_error(ErrCode.TYPE))
    return value


def _storage_of(value: object) -> torch.UntypedStorage:
    """Return a tensor's storage, and for any other value raise as torch_npu does."""
    if not isinstance(value, torch.Tensor):
        text = f"param type should be Tensor, could not be {type(value)}"
        raise RuntimeError(text + pta_error(ErrCode.TYPE))
    return value.untyped_storage()


def check_npu_storage_is_safe(storage_obj: object) -> bool:
    return _C._check_npu_data_ptr(_storage(storage_obj))


def check_npu_tensor_is_safe(tensor_obj: object) -> bool:
    return _C._check_npu_data_ptr(_storage_of(tensor_obj))


def update_npu_storage_to_safe(storage_obj: object) -> None:
    _C._update_npu_data_ptr(_storage(storage_obj))


def update_npu_tensor_to_safe(tensor_obj: object) -> None:
    _C._update_npu_data_ptr(_storage_of(tensor_obj))


mark_all_npu_tensor_unsafe = _C._mark_all_npu_data_ptr_unsafe
set_npu_tensor_unsafe_check_flag = _C._set_npu_data_unsafe_flag
get_npu_tensor_unsafe_check_flag = _C._get_npu_data_unsafe_flag
_recovery_all_npu_stream = _C._recovery_all_npu_stream


def stop_device(device_id: int) -> int:
    """Drop the device's queued ops, and make its blocked and later calls raise `FORCE STOP`."""
    call = StopDevice(device=_C._checked_id(device_id))
    logger.info("stopping device %d", device_id)
    return int(state.session().call(call))


def restart_device(
    device_id: int, rebuild_all_resources: bool = False, disable_tensor_unsafe_check: bool = False
) -> None:
    """Let a stopped device take ops again."""
    flags = bool(rebuild_all_resources), bool(disable_tensor_unsafe_check)
    call = RestartDevice(*flags, device=_C._checked_id(device_id))
    logger.info("restarting device %d", device_id)
    state.session().call(call)
