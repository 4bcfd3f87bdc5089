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
    """What `Rank.device_manager` returns. Devices are logical indices, as in `npu:0`."""

    def __init__(self, device: Device, assigned: Iterable[int | str] | None) -> None:
        self._device = device
        self._visible = device._process.job.topology.visible
        if isinstance(assigned, str | int):
            raise TypeError(f"assigned is a list of physical ids, not {assigned!r}")
        if assigned is None:
            assigned = [device.physical_id]
        self._assigned = [str(physical_id) for physical_id in assigned]

    def is_available(self) -> bool:
        """Return whether the rank is alive, since every cluster has a visible device."""
        return self._device._process.ended is None

    def get_devices(self) -> list[int]:
        """Return each assigned id's index among the visible devices; with none, the rank's."""
        visible = list(map(str, self._visible))
        for physical_id in self._assigned:
            if physical_id not in visible:
                raise RuntimeError(
                    f"the assigned NPU {physical_id} is not among the visible {','.join(visible)}; "
                    f"the id is wrong, or ASCEND_RT_VISIBLE_DEVICES set incorrectly"
                )
        return list(map(visible.index, self._assigned)) or [self._device.index]

    def set_device(self, device: int | str | Device) -> None:
        """Check that `device` is the rank's one device. A negative index changes nothing."""
        index = _index_of(device)
        if index >= len(self._visible):
            raise self._device._process.host.to_exception(invalid_device_failure())
        if index >= 0 and index != self._device.index:
            raise InputError(
                f"in the async API a rank has one device, and this one's is "
                f"npu:{self._device.index}, not npu:{index}"
            )

    def supports_stream(self) -> bool:
        """Return True, as for any NPU."""
        return True

    def create_stream(self, device: int | str | Device) -> Stream:
        """Return a stream from the pool of the rank's device."""
        self.set_device(device)
        return self._device.new_stream()

    def get_stream_context(self, stream: Stream | None) -> Stream:
        """Return a context in which `stream` is current. None keeps the current stream."""
        if stream is None:
            return self.get_current_stream()
        if not isinstance(stream, Stream) or stream._client is not self._device._client:
            raise ValueError(f"expected a stream of this rank, not {stream!r}")
        return stream

    def get_current_stream(self) -> Stream:
        """Return the stream that calls go to if they name none."""
        return self._device._storages.stream


def _index_of(device: object) -> int:
    """Return the index that `device` names, or -1 for a plain "npu"."""
    if isinstance(device, Device):
        return device.index
    if isinstance(device, SupportsIndex) and not isinstance(device, bool):
        return operator.index(device)
    if named := re.fullmatch(r"npu(?::([0-9]{1,9}))?", str(device)):
        return int(named[1] or -1)
    raise TypeError(f"a device is an index, 'npu:N' or a rank's device, not {device!r}")
