"""A rank, as its program and a recovery coordinator see it."""

import itertools
import operator
import zlib
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import final

import torch

from npu_async.api.device import Device
from npu_async.api.device_manager import DeviceManager
from npu_async.api.group import Group
from npu_async.api.rank_client import RankClient
from npu_async.api.rpc import Rpc
from npu_async.api.rpc_meeting import RpcMeeting
from npu_async.api.stream import Stream, current_stream_id
from npu_async.api.tracking import Tracker
from npu_async.events import inputs
from npu_async.hccl.flight_recorder import DebugInfoWriter
from npu_async.hccl.group import WORLD
from npu_async.runtime.device_maps import DeviceLike
from npu_async.settings.environment import DEFAULT_GROUP_TIMEOUT
from npu_async.settings.limits import seconds_to_ns


@final
class Rank:
    """One process of the job, with one device. A respawned rank is a new `Rank`."""

    def __init__(self, client: RankClient, rpc_meeting: RpcMeeting) -> None:
        self._client = client
        self._rpc_meeting = rpc_meeting
        self._process = client.process
        self._tracker = Tracker(client)
        self._device = Device(client, self._tracker)
        self._world = Group(client, client.process.groups[WORLD])

    @property
    def index(self) -> int:
        """The global rank."""
        return self._process.log.rank

    @property
    def attempt(self) -> int:
        """How often this rank has been respawned."""
        return self._process.log.attempt

    @property
    def alive(self) -> bool:
        """False once its process has ended."""
        return self._process.ended is None

    @property
    def device(self) -> Device:
        """Its one device."""
        return self._device

    @property
    def world(self) -> Group:
        """The group of all ranks."""
        return self._world

    @property
    def stream(self) -> Stream:
        """This task's current stream."""
        return Stream(self._client, self._tracker, current_stream_id(self._client))

    def new_group(
        self,
        ranks: Iterable[int],
        *,
        name: str | None = None,
        timeout: float | timedelta = DEFAULT_GROUP_TIMEOUT,
    ) -> Group | None:
        """Return a subgroup, or None if this rank is not in it.

        Only its members need to call this.
        """
        members = tuple(sorted(map(operator.index, ranks)))
        size = self._world.size
        if (
            not members
            or len(set(members)) < len(members)
            or not 0 <= members[0] <= members[-1] < size
        ):
            raise ValueError(f"a group is distinct ranks from 0 to {size - 1}, not {list(members)}")
        if self.index not in members:
            return None
        name = self._free_name(members) if name is None else str(name)
        self._client.call(inputs.NewGroup(members, seconds_to_ns("timeout", timeout), group=name))
        return Group(self._client, self._process.groups[name])

    def _free_name(self, members: tuple[int, ...]) -> str:
        """Return an unused name for a group.

        It depends on the members alone, so that a respawned rank comes to the same name.
        """
        listed = ",".join(map(str, members))
        if len(members) > 8:
            listed = f"{members[0]}..{members[-1]}:{zlib.crc32(listed.encode()):08x}"
        names = (f"[{listed}]" + (f"#{n}" if n > 1 else "") for n in itertools.count(1))
        return next(name for name in names if name not in self._process.groups)

    def track(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Put a model's and an optimizer's tensors on the device, and count the optimizer's steps.

        This labels them for a fault's `target=`. Each parameter gets one `grad` tensor for good.
        """
        self._client.check_reachable()
        self._tracker.track(model, optimizer, current_stream_id(self._client))

    def device_manager(self, assigned: Iterable[int | str] | None = None) -> DeviceManager:
        """Return the operations of Ray Train's device manager for this rank.

        `assigned` are the physical ids that a scheduler gave this rank; by default its own.
        """
        return DeviceManager(self._device, assigned)

    async def init_rpc(
        self,
        name: str | None = None,
        *,
        device_maps: Mapping[str, Mapping[DeviceLike, DeviceLike]] | None = None,
        devices: Iterable[DeviceLike] = (),
        timeout: float = 60,
    ) -> Rpc:
        """Meet all other ranks, and check everyone's maps. The name defaults to `worker<index>`."""
        self._client.check_reachable()
        rpc = Rpc(self, self._device, f"worker{self.index}" if name is None else name, timeout)
        await self._rpc_meeting.join(rpc, device_maps or {}, devices)
        return rpc

    async def stop_device(self) -> int:
        """Abort all that is queued or running, and return 0 if that worked.

        Calls then raise FORCE STOP.
        """
        return int(await self._client.control(inputs.StopDevice()))

    async def restart_device(
        self, rebuild_all_resources: bool = False, disable_tensor_unsafe_check: bool = False
    ) -> None:
        """Reopen the task queue and restart the watchdogs. It restores no data."""
        flags = bool(rebuild_all_resources), bool(disable_tensor_unsafe_check)
        await self._client.control(inputs.RestartDevice(*flags))

    async def check_uce_in_memory(self) -> int:
        """Return where an uncorrectable memory error lies.

        0: no UCE is known. 1: outside the allocator. 2: temporary memory. 3: a live tensor.
        """
        return int(await self._client.control(inputs.CheckUce()))

    def uce_addresses(self) -> list[dict[str, int]]:
        """Return the `ptr` and `size` of each damaged range that the process has noticed."""
        ranges = self._process.host.noticed.uce_ranges
        return [{"ptr": span.address, "size": span.nbytes} for span in ranges]

    async def reinit_process_group(
        self, group: Group | None = None, rebuild_link: bool = True
    ) -> Group | None:
        """Have `group` reconnect at its next call; or without `rebuild_link`, resume all groups."""
        group = group or self._world
        if group._client is not self._client:
            raise ValueError(f"rank {self.index} was given another rank's view of {group.name}")
        name = group._live_name() if rebuild_link else None
        await self._client.control(inputs.ReinitGroup(bool(rebuild_link), group=name))
        return group if rebuild_link else None

    @property
    def force_stopped(self) -> bool:
        """True from a stop until the restart. Uncaught exceptions then become FORCE STOP."""
        return self._process.force_stop

    def dump_trace(
        self,
        *,
        as_json: bool = False,
        include_collectives: bool = True,
        include_stack_traces: bool = True,
        only_active: bool = False,
    ) -> bytes:
        """Return the flight recorder, pickled or as JSON.

        TORCH_HCCL_TRACE_BUFFER_SIZE turns it on.
        """
        return self._process.backend.recorder.dump(
            self._process.job.engine.now(),
            as_json=as_json,
            include_collectives=include_collectives,
            include_stack_traces=include_stack_traces,
            only_active=only_active,
        )

    def register_debug_writer(self, writer: DebugInfoWriter) -> None:
        """Send dumps to `writer`. Allowed once, and only before the first dump."""
        self._process.backend.recorder.register_writer(writer)

    def __repr__(self) -> str:
        return f"<Rank {self.index}>"
