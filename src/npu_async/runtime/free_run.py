"""When launches need none of the rules, and so may run at once and be counted afterwards."""

from collections.abc import Collection, Iterator

from npu_async.device.device import Device
from npu_async.runtime.process import Process


def free_launches(process: Process, blocks: Collection[int] | None = None) -> int:
    """How many in a row, on free streams. Given one launch's `blocks`, unsafe marks count less."""
    if process.ended is not None or not process.host.is_at_rest:
        return 0
    count = process.injector.launches_before_fault()
    if not process.unsafe.can_refuse():
        return count
    return 0 if blocks is None else min(count, int(all(map(process.unsafe.is_safe, blocks))))


def free_streams(device: Device) -> Iterator[int]:
    if device.is_healthy:
        for stream in device.streams.values():
            if stream.unfinished() is None:
                yield stream.id
