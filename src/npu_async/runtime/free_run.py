"""When launches need none of the rules, and so may run at once and be counted afterwards."""

from collections.abc import Collection, Iterator

from npu_async.device.device import Device
from npu_async.runtime.process import Process


def free_launches(process: Process, blocks: Collection[int] | None = None) -> int:
    """Return how many launches in a row may run at once on free streams.

    While there are unsafe marks that is none, or one if its `blocks` are given and are all safe.
    """
    if process.ended is not None or not process.host.is_clear:
        return 0
    count = process.injector.launches_before_fault()
    if not process.unsafe.can_refuse():
        return count
    is_safe = blocks is not None and all(map(process.unsafe.is_safe, blocks))
    return min(count, 1) if is_safe else 0


def free_streams(device: Device) -> Iterator[int]:
    """Yield the id of each stream that has nothing queued, if the device is healthy."""
    if device.is_healthy:
        for stream in device.streams.values():
            if stream.unfinished() is None:
                yield stream.id
