"""One rank's process: all that torch_npu keeps per process, and the one way to change it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from npu_async.device.allocator import Allocation, Allocator
from npu_async.device.allocator_config import read_config
from npu_async.device.device import Device, PhysicalDevice, Release
from npu_async.device.driver_error import DriverError
from npu_async.device.graph import Graph, TaskGroup
from npu_async.device.host import Host, Interrupt
from npu_async.device.host_lead import HostLead
from npu_async.device.occupancy import Occupancy
from npu_async.device.ops import Kernel
from npu_async.device.sharing import Sharing
from npu_async.device.stream import Stream
from npu_async.device.unsafe import UnsafeMarks
from npu_async.errors import FORCE_STOP, Failure, RankDeadError
from npu_async.events import inputs
from npu_async.events.base import Event
from npu_async.events.derived import DeviceReleased, HostReturned, RankDied
from npu_async.events.rank_log import RankLog
from npu_async.hccl.backend import Backend
from npu_async.hccl.group import Group
from npu_async.hccl.groups import Groups
from npu_async.ops.device_rules import saturates
from npu_async.ops.saturation import Saturation
from npu_async.runtime.injector import Injector
from npu_async.runtime.job_context import JobContext
from npu_async.settings.environment import Settings

# Takes the logged call, and what the log cannot hold: tensors, a function, an earlier op.
Handler = Callable[["Process", Any, Any], Any]


class Process:
    """The state of one rank's process.

    Both front doors drive it by `call`, on its loop's thread.
    """

    def __init__(
        self,
        job: JobContext,
        handlers: Mapping[type[inputs.Call], Handler],
        rank: int,
        attempt: int,
        device: int,
        settings: Settings,
        physical_devices: Sequence[PhysicalDevice] | None = None,
    ) -> None:
        """Start a process. A real one has `physical_devices`, one for each that it may use."""
        self.job: JobContext = job
        self._handlers = handlers
        self.log: RankLog = RankLog(
            job.journal, job.outages[0], rank, attempt, device, job.report_outage
        )
        self.host: Host = Host(
            job.engine, self.log, settings.compact_errors, physical_devices is not None
        )
        self.injector: Injector = Injector(self)
        self.devices: dict[int, Device] = {}  # those that it has used
        self.on_new_allocator: tuple[Callable[[Allocator], None], ...] = ()  # they only observe
        self.unsafe: UnsafeMarks = UnsafeMarks()
        is_saturating = saturates(job.topology.chip.family, is_forced_off=settings.inf_nan[1])
        self.saturation = Saturation(job.damage.contents.is_known) if is_saturating else None
        self.noted_gaps: tuple[str, ...] = ()
        self.sharing: Sharing = Sharing(self.log)
        self.rpc: inputs.RpcInit | None = None
        self.backend: Backend = Backend(self.host, settings, job.fabric, self._abort)
        self.groups: Groups = Groups(self.backend)
        self._physical_devices = physical_devices
        self.allocator_config = read_config(*settings.allocator)
        self.force_stop = False
        self.graphs: dict[int, Graph] = {}
        self.task_groups: dict[int, TaskGroup] = {}
        self.running: Kernel | None = None
        self.last_guarded: Kernel | None = None
        self.failure: inputs.ProgramEnd | None = None  # its program's uncaught exception
        self.ended: Event | None = None

    @property
    def device(self) -> Device:
        """The device that it has launched on last, which is where faults with no op strike."""
        return self.device_at(self.log.device)

    def device_at(self, index: int | None) -> Device:
        """Return the device with that index, and open it on first use."""
        assert index is not None
        if index not in self.devices:
            capacity = self.job.topology.chip.total_memory
            lead = HostLead() if self.host.threaded else None
            allocator = Allocator(index, capacity, Occupancy(), self.allocator_config, lead)
            allocator.may_overdraw = self.job.run.is_a_plan
            for observe in self.on_new_allocator:
                observe(allocator)
            device = Device(self.host, self.backend.settings, allocator, self.injector.may_begin)
            device.physical_device = (
                self._physical_devices[index] if self._physical_devices else None
            )
            self.devices[index] = device
        return self.devices[index]

    def call(self, call: inputs.Call, payload: Any = None) -> Any:
        """Log a call and carry it out. One that can block returns a `Pending`."""
        if self.ended is not None:
            raise self.death_error()
        if call.device is None:
            call.device = self.log.device
        elif call.is_an_op:
            self.log.device = call.device
        if self.sharing.exports:
            for released in self.sharing.releases_before(call, self.sweeps_limbo(call)):
                self.call(released)
        if not call._routine and isinstance(call, inputs.RecoveryCall):
            self.log.recovery_step(call)
        elif type(call) is inputs.ProgramEnd and call.error:
            self.log.begin_outage(call, self.log.chain)
        else:
            self.log.emit(call)
        try:
            result = self._handlers[type(call)](self, call, payload)
        except Failure as failure:
            raise self.host.raised(failure, call) from None
        if isinstance(result, int):
            self.log.emit(HostReturned(result), call)
        return result

    def allocation(self, block: int | None) -> Allocation | None:
        """Return a block's allocation on any of its devices, be it its own or another process's."""
        if block in self.sharing.received:
            return self.sharing.received[block][1]
        found = (device.allocator.allocation(block) for device in self.devices.values())
        return next(filter(None, found), None)

    def sweeps_limbo(self, call: inputs.Call) -> bool:
        """Return whether a call first frees the shared blocks that consumers have released.

        An allocation does so when the cache cannot serve it.
        """
        if not self.sharing.limbo or not isinstance(call, inputs.Allocate):
            return False
        return not self.device_at(call.device).allocator.has_cached(call.nbytes, call.stream or 0)

    def stream(self, call: Event) -> Stream:
        """Return the stream that a call names."""
        return self.device_at(call.device).streams[call.stream or 0]

    def group(self, call: Event) -> Group:
        """Return the group that a call names."""
        return self.groups[call.group or ""]

    def death_error(self) -> RankDeadError:
        why = self.ended.text if isinstance(self.ended, RankDied) else "its cluster is closed"
        return RankDeadError(f"rank {self.log.rank} is dead: {why}")

    def die_soon(self, reason: str, text: str, cause: Event) -> None:
        """Have the process die on its host's next turn, for callers that are another task."""
        self.host.send(Interrupt(lambda: self.die(reason, text, cause)))

    def _abort(self, text: str, cause: Event) -> None:
        """End the process, as its watchdog does after an error."""
        self.die_soon("watchdog", text, cause)

    def die(self, reason: str, text: str, cause: Event) -> None:
        """End the process at once, without releasing anything in order."""
        if self.ended is None:
            self.groups.release(None)
            self._end(self.log.begin_outage(RankDied(reason, text), cause))
            self.job.program.on_death(self.log.rank)

    def finalize(self, cause: Event) -> None:
        """Exit in order: release the communicators first, and the device last."""
        if self.ended is None:
            self.groups.release(cause)
            released = self.log.emit(DeviceReleased(), cause)
            if self.failure is None:
                self._end(released)
            else:
                self.die("exception", f"uncaught {self.failure.error}", self.failure)

    def waits(self) -> list[str]:
        """Describe what its calls and its streams wait for, for the report on a stuck run."""
        waits = self.host.waits()
        for worker in (worker for device in self.devices.values() for worker in device.workers):
            if worker.current is not None and worker.current.describe() not in "".join(waits):
                waits.append(f"stream {worker.stream_id} is at {worker.current.describe()}")
        return waits

    def _end(self, event: Event) -> None:
        """Record the process's end, fail its blocked calls, and release its devices."""
        self.ended = event
        self.host.shut_down(self.death_error)
        for device in self.devices.values():
            device.send(Release(DriverError(FORCE_STOP, "", event)))
