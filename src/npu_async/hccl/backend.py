"""What torch_npu's HCCL backend keeps per process."""

from collections.abc import Callable

from npu_async.device.device import Device
from npu_async.device.driver_error import DriverError
from npu_async.device.host import Host
from npu_async.device.stream import Stream
from npu_async.events.base import Event
from npu_async.events.derived import WatchdogStashed
from npu_async.hccl.comm import Comm
from npu_async.hccl.fabric import BaseFabric
from npu_async.hccl.flight_recorder import FlightRecorder
from npu_async.hccl.monitor import Monitor
from npu_async.hccl.status_file import StatusFile
from npu_async.settings.environment import Settings


class Backend:
    """Holds what a process's groups share."""

    def __init__(
        self,
        host: Host,
        settings: Settings,
        fabric: BaseFabric,
        tear_down: Callable[[str, Event], None],
    ) -> None:
        self.host = host
        self.fabric = fabric
        self.log = log = host.log
        self.settings = settings
        self.has_rank_table = False
        self.knows_host_ips = True  # HCCL finds them itself, unless there is a rank table.
        self.shared_streams: dict[tuple[str, int], Stream] = {}  # by buffer name and device
        self.tear_down = tear_down
        self.recorder = FlightRecorder(settings.trace_buffer_size, settings.dump_prefix, log.rank)
        self.status_file = StatusFile(settings.status_folder)
        self.to_release: list[Comm] = []  # each factory's release function holds its communicator
        if settings.monitoring and settings.dump_on_timeout and settings.trace_buffer_size:
            period = settings.dump_poll_period
            fabric.monitors[log.rank] = Monitor(host.engine, log, self.recorder, period)

    def use_rank_table(self, has_host_ips: bool) -> None:
        self.has_rank_table, self.knows_host_ips = True, has_host_ips

    def stash(self, device: Device, fault: DriverError, group: str | None) -> None:
        """Keep a tagged fault that a query of a work has swallowed, for the next call to raise."""
        noticed = self.host.noticed
        if noticed.stashed is not fault and device.error is fault:
            noticed.stash(fault)
            self.log.emit(WatchdogStashed(fault.code.tag, group=group), fault.event)
