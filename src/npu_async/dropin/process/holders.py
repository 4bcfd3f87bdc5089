"""Knows who holds a script's device memory, to explain a refusal and to fill a snapshot."""

import gc
import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from npu_async.checks.state.hooks import never_compiled
from npu_async.checks.state.registry import Registry
from npu_async.device import memory_snapshot
from npu_async.device.allocator import Allocator
from npu_async.device.memory_history import MemoryHistory, Recording, stack_from
from npu_async.dropin.native.load import native
from npu_async.dropin.process.bridge import Bridge
from npu_async.dropin.shapes.predictions import has_made_up_routing
from npu_async.events.graphs import PoolId
from npu_async.events.inputs import Collective, StepEnded
from npu_async.events.source import calling_line, waiting_in_backward
from npu_async.hccl.group import Group
from npu_async.runtime.holdings.origins import BACKWARD, FORWARD, Origin, Origins, least_traced
from npu_async.runtime.holdings.roles import Found, find_roles
from npu_async.runtime.holdings.sorting import ModuleNames, explain_refusals
from npu_async.runtime.holdings.steps import StepCount


class Holders:
    """Implements `HolderHooks`. All but `renew_threshold` runs on the program's threads."""

    def __init__(self, bridge: Bridge, registry: Registry) -> None:
        self._bridge, self._process, self._registry = bridge, bridge.process, registry
        self._origins = Origins()
        self._steps = StepCount()
        self._history = MemoryHistory()
        self._process.on_new_allocator += (self._history.watch,)

    @never_compiled
    def note_block(self, block: int, nbytes: int, is_recorded: bool, is_a_workspace: bool) -> None:
        """Find and keep the origin of a block that this thread has allocated."""
        frame = sys._getframe().f_back
        origin = self._origins.here(frame, is_recorded)
        origin.nbytes = nbytes
        self._origins.keep(block, origin, self._allocators())
        if self._history.recording is not None:
            self._history.note_stack(block, frame or waiting_in_backward())
        self._see_origin(origin)
        if is_a_workspace:
            origin.role, origin.is_found = "workspaces", True

    def renew_threshold(self) -> None:
        """Tell the native side from which size on it is to call `note_block`."""
        threshold = min(map(least_traced, self._allocators()), default=sys.maxsize)
        if self._traces_every_block():
            threshold = 0
        native.trace_blocks_from(threshold)

    @never_compiled
    def explain_refusal(self, stream: int) -> None:
        """Log who held the memory, now that a call of this thread has failed for want of it."""
        frame, source = sys._getframe().f_back, calling_line()
        request, stack = self._origins.here(frame), stack_from(frame)
        self._find_roles(with_wrappers=True)
        names = ModuleNames(self._registry.modules)

        def log() -> None:
            for event in explain_refusals(self._allocators(), self._origins, request, names):
                allocator = self._process.device_at(event.device).allocator
                self._history.note_refusal(allocator, event.requested, stream, stack)
                event.source = source or request.source
                if self._process.ended is None:
                    self._process.call(event)

        self._bridge.do(log)

    def before_step(self, optimizer: Optimizer) -> None:
        """Do nothing, like the next three. Only a plan follows the program's memory."""

    def before_zero_grad(self) -> None: ...
    def note_death(self, dying: object) -> None: ...
    def at_end(self) -> None: ...

    def before_backward(self) -> None:
        self._steps.note_pass()

    def after_step(self, optimizer: Optimizer) -> None:
        """By shapes, count the step and log its end, by which its time is predicted."""
        steps = self._steps
        if self._process.job.run.shapes_only and (number := steps.note_step(optimizer)):
            index, device = steps.index_of(optimizer), self._process.log.device
            ended = StepEnded(index, number, steps.has_had_a_pass, has_made_up_routing())
            ended.device, ended.stream = device, native.current_stream(device)
            self._bridge.call(ended)

    def record_history(self, recording: Recording | None) -> None:
        """Start, change or stop the recording of the allocators' steps."""

        def record() -> None:
            self._history.record(recording, list(self._allocators()))
            self.renew_threshold()

        self._bridge.do(record)

    def note_call(self, call: Collective, group: Group) -> None:
        """Do nothing. Only a plan asks what a collective is for."""

    def segments(self, pool: PoolId | None = None) -> list[dict[str, Any]]:
        """Return the segments of every device, or of one pool, as `memory_snapshot` lists them."""
        segments = self._bridge.do(self._segments)
        return [segment for segment in segments if pool in (None, segment["segment_pool_id"])]

    def snapshot(self, devices: int) -> dict[str, Any]:
        """Return the segments and the traces, as `_snapshot` does."""

        def read() -> dict[str, Any]:
            traces = [self._history.trace_of(device) for device in range(devices)]
            return {"segments": self._segments(), "device_traces": traces}

        return self._bridge.do(read)

    def _segments(self) -> list[dict[str, Any]]:
        return [
            segment
            for allocator in self._allocators()
            for segment in memory_snapshot.segments(allocator, self._history.frames_of)
        ]

    def _allocators(self) -> Iterable[Allocator]:
        return (device.allocator for device in tuple(self._process.devices.values()))

    def _traces_every_block(self) -> bool:
        return self._history.recording is not None

    def _see_origin(self, origin: Origin) -> None:
        """Note that a pass is running, if the block is one of its own."""
        if origin.phase in (FORWARD, BACKWARD):
            self._steps.note_pass()

    def _find_roles(self, with_wrappers: bool) -> None:
        """Give their roles to the blocks that modules and optimizers refer to now."""
        optimizers = self._registry.optimizers
        # Sharding optimizers wrap torch's, and keep flat buffers. No hook tells of them.
        wrappers = gc.get_referrers(*optimizers) if optimizers and with_wrappers else []
        self._note_roles(find_roles(self._registry.modules, optimizers, wrappers))

    def _note_roles(self, tensors: Iterable[Found]) -> None:
        for tensor, role, name in tensors:
            if block := _block_of(tensor):
                self._origins.note_role(block, role, name)


def _block_of(tensor: Tensor) -> int | None:
    """Return the block that has a tensor's bytes, also if another tensor has lent them."""
    block = native.block_of(tensor)
    return native.place_of(tensor.untyped_storage()).block if block == 0 else block
