"""The operations of Ray Train's NPUTorchDeviceManager, for one rank."""

import operator
import re
from collections.abc import Iterable
from typing import SupportsIndex, final

from npu_async.api.device import Device
from npu_async.api.stream import Stream
from npu_async.errors import InputError, invalid_device_failure


@final
class DeviceManager:
    """From `Rank.device_manager`. Devices are logical indices, as in `npu:0`."""

    def __init__(self, device: Device, assigned: Iterable[int | str] | None) -> None:
        self._device = device
        self._visible = device._process.job.topology.visible
        if isinstance(assigned, str | int):
            raise TypeError(f"assigned is a list of physical ids, not {assigned!r}")
        self._assigned = [
            str(each) for each in ([device.physical_id] if assigned is None else assigned)
        ]

    def is_available(self) -> bool:
        """A cluster cannot start without a visible device, so only a rank's end changes this."""
        return self._device._process.ended is None

    def get_devices(self) -> list[int]:
        """Each assigned id's position among the visible devices; with none, the rank's own."""
        visible = list(map(str, self._visible))
        for each in self._assigned:
            if each not in visible:
                raise RuntimeError(
                    f"the assigned NPU {each} is not among the visible {','.join(visible)}; "
                    f"the id is wrong, or ASCEND_RT_VISIBLE_DEVICES set incorrectly"
                )
        return list(map(visible.index, self._assigned)) or [self._device.index]

    def set_device(self, device: int | str | Device) -> None:
        """A rank has one device, so this only checks. A negative index changes nothing."""
        index = _index_of(device)
        if index >= len(self._visible):
            raise self._device._process.host.to_exception(invalid_device_failure())
        if 0 <= index != self._device.index:
            raise InputError(
                f"in the async API a rank has one device, and this one's is "
                f"npu:{self._device.index}, not npu:{index}"
            )

    def supports_stream(self) -> bool:
        """Always true for an NPU."""
        return True

    def create_stream(self, device: int | str | Device) -> Stream:
        """A stream from the pool of the rank's device."""
        self.set_device(device)
        return self._device.new_stream()

    def get_stream_context(self, stream: Stream | None) -> Stream:
        """Use it in a `with` statement. None keeps the current stream."""
        if stream is None:
            return self.get_current_stream()
        if not isinstance(stream, Stream) or stream._client is not self._device._client:
            raise ValueError(f"expected a stream of this rank, not {stream!r}")
        return stream

    def get_current_stream(self) -> Stream:
        """The stream that calls go to if they name none."""
        return self._device._storages.stream


def _index_of(device: object) -> int:
    if isinstance(device, Device):
        return device.index
    if isinstance(device, SupportsIndex) and not isinstance(device, bool):
        return operator.index(device)
    if named := re.fullmatch(r"npu(?::([0-9]{1,9}))?", str(device)):
        return int(named[1] or -1)
    raise TypeError(f"a device is an index, 'npu:N' or a rank's device, not {device!r}")
