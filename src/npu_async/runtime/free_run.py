"""When launches need none of the rules, and so may run at once and be counted afterwards."""

from collections.abc import Collection, Iterator

from npu_async.device.device import Device
from npu_async.runtime.process import Process


def free_launches(process: Process, blocks: Collection[int] | None = None) -> int:
    """Return how many launches in a row may run at once on free streams.

    While some blocks may not be used, that is none, or one if its `blocks` are given and all may.
    """
    if process.ended is not None or not process.host.is_clear:
        return 0
    count = process.injector.launches_before_fault()
    devices, can_refuse = process.devices.values(), process.unsafe.can_refuse()
    has_bad_memory = any(used.allocator.outside.unmapped or used.bad_pages for used in devices)
    if not can_refuse and not has_bad_memory:
        return count
    if blocks is None:
        return 0
    if any(
        used.allocator.has_unmapped(blocks) or used.bad_pages.met_by(blocks) for used in devices
    ):
        return 0
    return 0 if can_refuse and not all(map(process.unsafe.is_safe, blocks)) else min(count, 1)


def free_streams(device: Device) -> Iterator[int]:
    """Yield the id of each stream that has nothing queued, if the device is healthy."""
    if device.is_healthy:
        for stream in device.streams.values():
            if stream.unfinished() is None:
                yield stream.id
