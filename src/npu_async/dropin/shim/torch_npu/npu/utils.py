"""The current device and stream, and waiting for them."""

import math
import operator
import re
import warnings
from types import TracebackType
from typing import Any

import torch

from npu_async.dropin.machine import CANN_VERSION, DRIVER_VERSION
from npu_async.dropin.native import rules
from npu_async.dropin.native.load import native
from npu_async.dropin.process.state import state
from npu_async.events.inputs import IpcCollect, LaunchCall, SetOpTimeout
from npu_async.settings.limits import MILLISECOND
from torch_npu import _C
from torch_npu._not_emulated import stand_ins
from torch_npu.npu.streams import Stream
from torch_npu.utils._error_code import ErrCode, pta_error

__all__ = [
    "StreamContext",
    "check_uce_in_memory",
    "clear_npu_overflow_flag",
    "current_blas_handle",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_of",
    "get_npu_overflow_flag",
    "get_soc_version",
    "get_sync_debug_mode",
    "ipc_collect",
    "is_bf16_supported",
    "npu_check_overflow",
    "set_device",
    "set_op_timeout_ms",
    "set_stream",
    "set_sync_debug_mode",
    "stream",
    "synchronize",
]
__getattr__ = stand_ins(__name__)
Device = torch.device | str | int | None
_FIRST_A2 = 220
_NANOSECONDS_A_CYCLE = 1
_CANN_MODULES = "CANN RUNTIME COMPILER HCCL TOOLKIT OPP OPP_KERNEL".split()
get_soc_version = _C._npu_get_soc_version
_get_uce_addr = _C._npu_get_uce_addr


def _get_device_index(device: Device, optional: bool = False, allow_cpu: bool = False) -> int:
    """Return a device's index. If `optional`, one that has none means the current device."""
    if isinstance(device, int):
        return device
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if allow_cpu and device.type == "cpu":
            return -1
        if device.type != "npu":
            raise ValueError(f"Expected a npu device, but got: {device}{pta_error(ErrCode.VALUE)}")
        if device.index is not None:
            return device.index
    if not optional or not isinstance(device, torch.device | None):
        text = f"Expected a npu device with a specified index or an integer, but got: {device}"
        raise ValueError(text + pta_error(ErrCode.VALUE))
    return int(native.current_device())


def _checked_index(device: Device) -> int:
    """Start the runtime, and return the index of a device that exists, by default the current."""
    index = _get_device_index(device, optional=True)
    index = native.current_device() if index < 0 else index
    state.check_device(index)
    return index


def current_device() -> int:
    state.lazy_init()
    return _C._npu_getDevice()


def set_device(device: Device) -> None:
    _C._npu_setDevice(_checked_index(device))


def synchronize(device: Device = None) -> None:
    index = _checked_index(device)
    state.session().streams.synchronize_device(index)


def set_op_timeout_ms(timeout: int) -> None:
    if operator.index(timeout) < 0:
        raise OverflowError("can't convert negative value to unsigned int")
    if timeout >= 1 << 32:
        raise RuntimeError("Overflow when unpacking unsigned int")
    state.session().call(SetOpTimeout(timeout * MILLISECOND or None, device=current_device()))


def ipc_collect() -> None:
    state.session().call(IpcCollect())


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return get_soc_version() >= _FIRST_A2


def is_support_inf_nan() -> bool:
    return bool(rules.keeps_inf_and_nan())


def npu_check_overflow(grad: torch.Tensor | float) -> bool:
    if not is_support_inf_nan():
        if has_overflowed := get_npu_overflow_flag():
            clear_npu_overflow_flag()
        return has_overflowed
    if not isinstance(grad, torch.Tensor | float):
        raise RuntimeError(f"Unsupported type.{pta_error(ErrCode.TYPE)}")
    return not math.isfinite(grad if isinstance(grad, float) else grad.float().sum())


def get_npu_overflow_flag() -> bool:
    if not is_support_inf_nan():
        return bool(torch.ops.npu.npu_get_float_status(torch.zeros(8, device="npu")).cpu()[0])
    text = "Unsupported api when soc_version >= Ascend910B1, please use npu_check_overflow"
    raise RuntimeError(text + pta_error(ErrCode.NOT_SUPPORT))


def clear_npu_overflow_flag() -> None:
    if is_support_inf_nan():
        warnings.warn("clear_npu_overflow_flag is useless from Ascend910B1 on.", stacklevel=2)
    else:
        torch.ops.npu.npu_clear_float_status(torch.zeros(8, device="npu"))


def current_blas_handle() -> None:
    warnings.warn("NPU does not use blas handle.", stacklevel=2)


def set_sync_debug_mode(debug_mode: int | str) -> None:
    names = ("default", "warn", "error")
    if debug_mode not in (*names, 0, 1, 2):
        known = "`default`, `warn`, `error`" if isinstance(debug_mode, str) else "0,1,2"
        text = f"invalid value of debug_mode, expected one of {known}"
        raise RuntimeError(text + pta_error(ErrCode.VALUE))
    rules.sync_debug_mode = names.index(debug_mode) if isinstance(debug_mode, str) else debug_mode
    native.set_reports_syncs(rules.sync_debug_mode > 0)


def get_sync_debug_mode() -> int:
    return rules.sync_debug_mode


def _sleep(cycles: int) -> None:
    """Keep the current stream busy for that many cycles."""
    device, duration = current_device(), max(0, cycles) * _NANOSECONDS_A_CYCLE
    stream = native.current_stream(device)
    call = LaunchCall(native.new_handle(), "sleep", (), duration, device=device, stream=stream)
    state.session().call(call, lambda: None)


def get_cann_version(module: str = "CANN") -> str:
    """Return a module's version, or an empty text for a module that CANN does not have."""
    if module == "DRIVER":
        return DRIVER_VERSION
    return CANN_VERSION if module in _CANN_MODULES else ""


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    """Return whether the module has at least that version. 8.1.RC1 comes before 8.1.0."""

    def order(text: str) -> list[int]:
        return [int(part) if part.isdigit() else -1 for part in re.split("[.-]", text)[:3]]

    if order(version) < order("8.1.RC1"):
        text = f'When the version {version} is less than "8.1.RC1", this function is not supported'
        raise RuntimeError(text + pta_error(ErrCode.VALUE))
    return order(get_cann_version(module)) >= order(version)


def check_uce_in_memory(device_id: int) -> int:
    return _C._npu_check_uce_in_memory(device_id)


class device:
    """Makes a device the current one within a `with` block. A negative index changes nothing."""

    def __init__(self, device: Device) -> None:
        self.idx = _get_device_index(device, optional=True)
        self.prev_idx = -1

    def __enter__(self) -> None:
        if self.idx >= 0:
            self.prev_idx = current_device()
            set_device(self.idx)

    def __exit__(self, *_: object) -> None:
        if self.idx >= 0:
            set_device(self.prev_idx)


class device_of(device):
    """Makes the NPU of a tensor or storage the current one within a `with` block."""

    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.device.type == "npu" else -1)


def current_stream(device: Device = None) -> Stream:
    index = _checked_index(device)
    return Stream._known(index, native.current_stream(index))


def default_stream(device: Device = None) -> Stream:
    return Stream._known(_checked_index(device), 0)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch._C._accelerator_setStream(stream)


class StreamContext:
    """Makes a stream the current one within a `with` block. None changes nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self._outer: list[tuple[Stream, Stream]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._outer.append((current_stream(self.stream.device), current_stream()))
            set_stream(self.stream)

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        if self.stream is not None:
            of_its_device, current = self._outer.pop()
            set_stream(of_its_device)
            set_stream(current)  # which also brings back the current device


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)
