"""The operations of Ray Train's NPUTorchDeviceManager, for one rank."""

from collections.abc import Iterable
from typing import final

from npu_async.errors import InputError, invalid_device_failure
from npu_async.runtime.api.device import Device
from npu_async.runtime.api.stream import Stream


@final
class DeviceManager:
    """From `Rank.device_manager`. Devices are logical indices, as in `npu:0`."""

    def __init__(self, device: Device, assigned: Iterable[int | str] | None) -> None:
        self._device = device
        self._visible = device._process.job.topology.visible
        if isinstance(assigned, str):
            raise TypeError(f"assigned is a list of physical ids, not the string {assigned!r}")
        self._assigned = [
            str(each) for each in ([device.physical_id] if assigned is None else assigned)
        ]

    def is_available(self) -> bool:
        """A cluster cannot start without a visible device, so only a rank's end changes this."""
        return self._device._process.ended is None

    def get_devices(self) -> list[int]:
        """Each assigned id's position among the visible devices; with none assigned, device 0."""
        visible = list(map(str, self._visible))
        for each in self._assigned:
            if each not in visible:
                raise RuntimeError(
                    f"ASCEND_RT_VISIBLE_DEVICES set incorrectly: it gives {','.join(visible)}, "
                    f"which lacks the assigned NPU {each}"
                )
        return list(map(visible.index, self._assigned)) or [0]

    def set_device(self, index: int) -> None:
        """A rank has one device, so this only checks."""
        if type(index) is not int:
            raise TypeError(f"a device is an index, not {index!r}")
        if not 0 <= index < len(self._visible):
            raise self._device._process.host.spell(invalid_device_failure())
        if index != self._device.index:
            raise InputError(
                f"in the async API a rank has one device, and this one's is "
                f"npu:{self._device.index}, not npu:{index}"
            )

    def supports_stream(self) -> bool:
        return True

    def create_stream(self, index: int) -> Stream:
        self.set_device(index)
        return self._device.new_stream()

    def get_stream_context(self, stream: Stream) -> Stream:
        """Use it in a `with` statement."""
        if not isinstance(stream, Stream) or stream._port is not self._device._port:
            raise ValueError(f"expected a stream of this rank, not {stream!r}")
        return stream

    def get_current_stream(self) -> Stream:
        return self._device._storages.stream
