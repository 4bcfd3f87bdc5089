"""The current device and stream, and waiting for them."""

from types import TracebackType
from typing import Any

import torch

from npu_async.dropin.native.load import native
from npu_async.dropin.process.state import state
from npu_async.events.inputs import IpcCollect
from torch_npu import _C
from torch_npu._not_emulated import stand_ins
from torch_npu.npu.streams import Stream
from torch_npu.utils._error_code import ErrCode, pta_error

__all__ = [
    "StreamContext",
    "check_uce_in_memory",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_of",
    "ipc_collect",
    "is_bf16_supported",
    "set_device",
    "set_stream",
    "stream",
    "synchronize",
]
__getattr__ = stand_ins(__name__, "get_cann_version _is_gte_cann_version npu_check_overflow")
Device = torch.device | str | int | None
_FIRST_A2 = 220
get_soc_version = _C._npu_get_soc_version
_get_uce_addr = _C._npu_get_uce_addr


def _get_device_index(device: Device, optional: bool = False, allow_cpu: bool = False) -> int:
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
    state.runtime().streams.synchronize_device(index)
    native.land_all()


def ipc_collect() -> None:
    state.runtime().call(IpcCollect())


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return get_soc_version() >= _FIRST_A2


def is_support_inf_nan() -> bool:
    return get_soc_version() >= _FIRST_A2


def check_uce_in_memory(device_id: int) -> int:
    return _C._npu_check_uce_in_memory(device_id)


class device:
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
    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.device.type == "npu" else -1)


def current_stream(device: Device = None) -> Stream:
    index = _checked_index(device)
    return Stream(stream_id=native.current_stream(index), device_index=index)


def default_stream(device: Device = None) -> Stream:
    return Stream(stream_id=0, device_index=_checked_index(device))


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch._C._accelerator_setStream(stream)


class StreamContext:
    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self._outer: list[tuple[Stream, Stream]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._outer.append((current_stream(self.stream.device), current_stream()))
            set_stream(self.stream)

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        for outer in self._outer.pop() if self.stream is not None else ():
            set_stream(outer)


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)
