"""What a process tells `npu-smi` of its devices."""

import psutil

from npu_async.dropin.job.wire import DeviceUse
from npu_async.runtime.process import Process


def device_uses(process: Process) -> list[DeviceUse]:
    this = psutil.Process()
    return [
        DeviceUse(
            device.physical_device[1],
            this.pid,
            this.name(),
            device.allocator.stats.current("reserved_bytes"),
            device.utilization,
            has_failed=device.error is not None and device.error is not device.stopped,
        )
        for device in process.devices.values()
        if device.physical_device is not None
    ]
