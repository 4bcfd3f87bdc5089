"""The options of the NPU_TENSORPIPE backend."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch._C._distributed_rpc import _TensorPipeRpcBackendOptionsBase
from torch.distributed.rpc import constants

from npu_async.dropin.native.rules import to_exception
from npu_async.errors import Failure
from npu_async.runtime import device_maps as rules
from npu_async.runtime.device_maps import DeviceLike, DeviceMap
from torch_npu._not_emulated import stand_ins

__getattr__ = stand_ins(__name__)

__all__ = ["NPUTensorPipeRpcBackendOptions"]


@contextlib.contextmanager
def _raising_failures() -> Iterator[None]:
    """Turn a failure of the core's rules into the exception that torch_npu raises."""
    try:
        yield
    except Failure as failure:
        raise to_exception(failure) from None


def _by_name(device_map: Mapping[torch.device, torch.device]) -> DeviceMap:
    """Return a map of devices as a map of their names."""
    return {rules.device_name(key): rules.device_name(value) for key, value in device_map.items()}


def _by_device(device_map: DeviceMap) -> dict[torch.device, torch.device]:
    """Return a map of names as a map of devices."""
    return {torch.device(key): torch.device(value) for key, value in device_map.items()}


def _to_device_list(
    devices: Iterable[DeviceLike], argument: str = "set_devices"
) -> list[torch.device]:
    with _raising_failures():
        return list(map(torch.device, rules.to_device_list(devices, argument)))


def _to_device(device: DeviceLike) -> torch.device:
    return _to_device_list([device])[0]


def _to_device_map(device_map: Mapping[DeviceLike, DeviceLike]) -> dict[torch.device, torch.device]:
    with _raising_failures():
        return _by_device(rules.to_device_map(device_map))


class NPUTensorPipeRpcBackendOptions(_TensorPipeRpcBackendOptionsBase):
    """Holds torch's options of TensorPipe, with maps of NPUs."""

    def __init__(
        self,
        *,
        num_worker_threads: int = constants.DEFAULT_NUM_WORKER_THREADS,
        rpc_timeout: float = constants.DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = constants.DEFAULT_INIT_METHOD,
        device_maps: Mapping[str, Mapping[DeviceLike, DeviceLike]] | None = None,
        devices: Iterable[DeviceLike] | None = None,
        _transports: list[Any] | None = None,
        _channels: list[Any] | None = None,
    ) -> None:
        maps = {name: _to_device_map(given) for name, given in (device_maps or {}).items()}
        listed = _to_device_list(devices or (), "devices")
        super().__init__(
            num_worker_threads, _transports, _channels, rpc_timeout, init_method, maps, listed
        )
        self._transports, self._channels = _transports, _channels

    def set_device_map(self, to: str, device_map: Mapping[DeviceLike, DeviceLike]) -> None:
        with _raising_failures():
            old, added = _by_name(self.device_maps.get(to, {})), rules.to_device_map(device_map)
            self._set_device_map(to, _by_device(rules.merged(old, added.items(), "set_device_map")))

    def set_devices(self, devices: Iterable[DeviceLike]) -> None:
        self.devices = _to_device_list(devices)
