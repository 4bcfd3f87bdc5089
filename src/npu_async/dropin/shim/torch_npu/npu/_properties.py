"""What a device says of itself."""

import os
import uuid
import warnings

from npu_async.dropin import environment
from npu_async.dropin.process.state import state
from torch_npu.npu.utils import Device, _get_device_index
from torch_npu.utils._error_code import ErrCode, pta_error

__all__ = [
    "can_device_access_peer",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "mem_get_info",
    "utilization",
]


class _NPUDeviceProperties:
    """Describes a device. The fields that only CUDA has are None, as upstream."""

    major = minor = is_multi_gpu_board = is_integrated = warp_size = gcnArchName = None
    max_threads_per_multi_processor = regs_per_multiprocessor = None

    def __init__(self, index: int) -> None:
        chip = environment.chip()
        self.name = chip.name
        self.total_memory = chip.total_memory
        self.cube_core_num = chip.cube_cores
        self.vector_core_num = self.multi_processor_count = 2 * chip.cube_cores
        self.L2_cache_size = chip.l2_cache
        self.uuid = uuid.uuid5(
            uuid.NAMESPACE_OID, f"npu {state.devices.current().physical_ids[index]}"
        )

    def __repr__(self) -> str:
        return (
            f"_NPUDeviceProperties(name='{self.name}', total_memory={self.total_memory >> 20}MB, "
            f"cube_core_num={self.cube_core_num}, vector_core_num={self.vector_core_num}, "
            f"uuid={self.uuid}, L2_cache_size={self.L2_cache_size >> 20}MB)"
        )


def _valid_index(device: Device, what: str = "device") -> int:
    """Return the index of a device that exists, without starting the runtime."""
    index = _get_device_index(device, optional=True)
    if not 0 <= index < state.device_count():
        raise AssertionError(f"Invalid {what} id{pta_error(ErrCode.VALUE)}")
    return index


def get_device_name(device_name: Device = None) -> str:
    _valid_index(device_name)
    return environment.chip().name


def get_device_properties(device_name: Device = None) -> _NPUDeviceProperties:
    index = _valid_index(device_name)
    state.lazy_init()
    return _NPUDeviceProperties(index)


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Return the device's free and total bytes."""
    index = _valid_index(device)
    memory = state.session().memory
    return memory.free_memory(index), memory.total_memory(index)


def utilization(device: Device = None) -> int:
    return state.session().memory.utilization(_valid_index(device))


def can_device_access_peer(device_id: Device, peer_device_id: Device) -> bool:
    return _valid_index(device_id) != _valid_index(peer_device_id, "peer device")


def get_device_capability(device: Device = None) -> tuple[int, int] | None:
    major, dot, minor = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", "").partition(".")
    if dot and major.isdecimal() and minor.isdecimal():
        return int(major), int(minor)
    warnings.warn("An NPU has no capability; TORCH_NPU_DEVICE_CAPABILITY sets one.", stacklevel=2)
    return None
