"""Keeps the core's allocator in step with the native one, and answers questions on memory."""

import contextlib
import functools
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import psutil
import torch

from npu_async.device import memory_snapshot
from npu_async.device.allocator import Allocation, Allocator
from npu_async.device.block_sizes import ROUNDING
from npu_async.device.device import Device
from npu_async.device.downloads import Downloads
from npu_async.device.driver_error import Range
from npu_async.dropin.job import wire
from npu_async.dropin.native.load import native
from npu_async.dropin.native.values import BlockNote
from npu_async.dropin.process.bridge import Bridge
from npu_async.dropin.process.coordinator_client import CoordinatorClient
from npu_async.events import inputs

T = TypeVar("T")
# Live tensors below this share of the limit, less one segment of each pool, are sure to fit.
_SURE_SHARE = 4
_FIRST_SEGMENTS = 22 << 20


class Memory:
    """The program's threads call it. The core's calls the methods that a session uses."""

    def __init__(
        self, bridge: Bridge, downloads: Downloads, coordinator: CoordinatorClient
    ) -> None:
        self._coordinator = coordinator
        self._told: dict[int, int] = {}
        self._bridge = bridge
        self._process = bridge.process
        self._downloads = downloads
        native.set_block_rounding(ROUNDING)

    def apply(self, notes: Iterable[BlockNote]) -> None:
        """Tell the allocator of the allocations and frees that were made without asking it."""
        for note in notes:
            if note.is_free:
                self._process.call(inputs.Free(note.block, device=note.device))
                continue
            call = inputs.Allocate(note.block, note.nbytes, note.itemsize, None, True, note.padding)
            call.device, call.stream = note.device, note.stream
            with contextlib.suppress(torch.OutOfMemoryError):  # too late; the log has it
                self._settle_in(self._process.call(call))

    def hear(self, held: wire.OthersHold) -> None:
        for index, device in self._process.devices.items():
            is_new = device.allocator.outside.others != held.others and self._process.ended is None
            if is_new and _physical_id(device) == held.device:
                self._process.call(inputs.OthersHold(held.others, device=index))
                self._set_margin(index)

    def tell_of_change(self) -> None:
        """Before the call that made it returns, so that the program's next word finds it known."""
        holds = {
            _physical_id(each): each.allocator.outside.own
            + each.allocator.stats.current("reserved_bytes")
            for each in self._process.devices.values()
        }
        if holds != self._told:
            self._told = holds
            self._coordinator.send(wire.Holds(holds))

    def _ask_about_others(self, device: int) -> None:
        question = wire.AskOthers(_physical_id(self._process.device_at(device)))
        self.hear(self._coordinator.connection.ask(question, wire.OthersHold))

    def allocate(
        self, block: int, device: int, stream: int, nbytes: int, itemsize: int, padding: int = 0
    ) -> None:
        call = inputs.Allocate(
            block, nbytes, itemsize, padding=padding, device=device, stream=stream
        )
        self._settle_in(self._bridge.call(call, None, lambda: self._ask_about_others(device)))
        self._set_margin(device)

    def explain_cpu_error(self, text: str, device: int, stream: int) -> None:
        """A result that the host has no room for may be too large for the device as well."""
        if wanted := re.search(r"DefaultCPUAllocator: .* tried to allocate (\d+) bytes", text):
            block = -native.new_handle()
            self.allocate(block, device, stream, int(wanted[1]), 1)
            self._bridge.call(inputs.Free(block, device=device))

    def record_stream(self, block: int, device: int, stream: int) -> None:
        self._bridge.call(inputs.RecordStream(block, device=device, stream=stream))

    def empty_cache(self) -> None:
        self._bridge.call(inputs.EmptyCache())
        self._downloads.deliver_arrived()
        for device in tuple(self._process.devices):
            native.forget_peak(device)

    def set_fraction(self, device: int, fraction: float) -> None:
        self._bridge.call(inputs.SetMemoryFraction(fraction, device=device))
        self._set_margin(device)

    def fraction(self, device: int) -> float:
        return self._with(device, lambda allocator: allocator.share / allocator.capacity)

    def stats(self, device: int) -> OrderedDict[str, int]:
        return self._with(device, lambda allocator: allocator.stats.flat())

    def reset_peaks(self, device: int) -> None:
        self._with(device, lambda allocator: allocator.stats.reset_peaks())
        native.forget_peak(device)

    def reset_accumulated_stats(self, device: int) -> None:
        self._with(device, lambda allocator: allocator.stats.reset_totals())

    def total_memory(self, device: int) -> int:
        return self._with(device, lambda allocator: allocator.capacity)

    def free_memory(self, device: int) -> int:
        self._bridge.do(lambda: self._ask_about_others(device))
        return self._with(device, lambda allocator: allocator.free_bytes)

    def segments(self) -> list[dict[str, Any]]:
        def read() -> list[dict[str, Any]]:
            allocators = (device.allocator for device in self._process.devices.values())
            return [
                each for allocator in allocators for each in memory_snapshot.segments(allocator)
            ]

        return self._bridge.do(read)

    def utilization(self, device: int) -> int:
        return self._bridge.do(lambda: self._process.device_at(device).utilization)

    def usage(self) -> wire.Usage:
        """For `npu-smi`."""
        this, uses = psutil.Process(), []
        for device in self._process.devices.values():
            has_failed = device.error is not None and device.error is not device.stopped
            figures = device.allocator.stats.current("reserved_bytes"), device.utilization
            who = _physical_id(device), this.pid, this.name()
            uses.append(wire.DeviceUse(*who, *figures, has_failed))
        return wire.Usage(uses)

    def is_safe(self, block: int) -> bool:
        return self._bridge.do(lambda: self._process.unsafe.is_safe(block))

    def uce_addresses(self) -> list[dict[str, int]]:
        def read() -> list[dict[str, int]]:
            spans = self._process.host.noticed.uce_ranges
            return [{"ptr": self._pointer(span), "size": span.nbytes} for span in spans]

        return self._bridge.do(read)

    def _pointer(self, span: Range) -> int:
        """Within a live tensor, as its `data_ptr()` counts."""
        for block in self._process.device.allocator.overlapping(span):
            if block.allocation and (storage := block.allocation.storage()) is not None:
                return storage.data_ptr() + span.address - block.address
        return span.address

    def _with(self, device: int, action: Callable[[Allocator], T]) -> T:
        return self._bridge.do(lambda: action(self._process.device_at(device).allocator))

    def _set_margin(self, device: int) -> None:
        limit = self._process.devices[device].allocator.limit
        native.set_unchecked_bytes(device, limit // _SURE_SHARE - _FIRST_SEGMENTS)

    @staticmethod
    def _settle_in(allocation: Allocation) -> None:
        allocation.storage = functools.partial(native.block_bytes, allocation.id)


def _physical_id(device: Device) -> int:
    assert device.physical_device is not None
    return device.physical_device[1]
