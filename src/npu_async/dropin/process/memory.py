"""Keeps the core's allocator in step with the native one, and answers questions on memory."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import TypeVar

import psutil
from torch import UntypedStorage

from npu_async.device.allocator import Allocation, Allocator
from npu_async.device.allowance import allowance_of
from npu_async.device.block_sizes import ROUNDING
from npu_async.device.device import Device
from npu_async.device.downloads import Downloads
from npu_async.device.driver_error import Range
from npu_async.dropin import notes
from npu_async.dropin.job import wire
from npu_async.dropin.native.load import native
from npu_async.dropin.native.values import PackedBlocks
from npu_async.dropin.process.bridge import Bridge
from npu_async.dropin.process.coordinator_client import CoordinatorClient
from npu_async.dropin.process.pools import Pools
from npu_async.events import inputs

T = TypeVar("T")


class Memory:
    """Implements `MemoryHooks`, and serves `torch.npu`'s functions on memory.

    `apply`, `renew_allowances`, `hear`, `tell_of_change` and `usage` run on the core's thread, and
    the other public methods on the program's.
    """

    def __init__(
        self,
        bridge: Bridge,
        downloads: Downloads,
        coordinator: CoordinatorClient,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called on the core's thread when the process holds or may hold more."""
        self._on_change = on_change
        self._coordinator = coordinator
        self._told: dict[int, int] = {}
        # By device, all that its allowance rests on. An entry is dropped when blocks come or go.
        self._allowance_bases: dict[int, object] = {}
        self._bridge = bridge
        self._process = bridge.process
        self._downloads = downloads
        self.pools = Pools(bridge, self._ask_about_others)
        native.set_block_rounding(ROUNDING)

    def apply(self, batches: Iterable[PackedBlocks]) -> None:
        """Tell the allocator of the allocations and frees that were made without asking it."""
        for packed in batches:
            device, first, changes = packed.device, packed.first_block, packed.changes
            self._allowance_bases.pop(device, None)
            if not packed.requests and len(changes) * packed.repeats == 1:  # as for a shared block
                self._process.call(inputs.Free(first + changes[0], device=device))
                continue
            call = inputs.BlockBatch(first, packed.requests, changes, packed.repeats, device=device)
            for allocation in self._process.call(call):
                self._attach_bytes(allocation)

    def renew_allowances(self) -> None:
        """Tell the native side what is now sure to fit on each device, if that may have changed."""
        may_grow = not self._process.sharing.limbo  # which is swept before the allocator grows
        for index, device in self._process.devices.items():
            allocator = device.allocator
            held = allocator.allocated, allocator.reserved  # a collective may change either
            is_routed = allocator.private.takes_requests
            basis = held, allocator.limit, allocator.config, may_grow, is_routed
            if self._allowance_bases.get(index) != basis:
                self._allowance_bases[index] = basis
                native.set_allowance(index, allowance_of(allocator, may_grow))

    def hear(self, held: wire.OthersHold) -> None:
        """Take in how much of a device other processes hold."""
        for index, device in self._process.devices.items():
            is_new = device.allocator.outside.others != held.others and self._process.ended is None
            if is_new and _physical_id(device) == held.device:
                self._process.call(inputs.OthersHold(held.others, device=index))

    def tell_of_change(self) -> None:
        """Tell the coordinator how much this process holds, if that has changed.

        This happens before the call that made the change returns, so that the change is known by
        the time that the program can tell another process of it.
        """
        holds = {
            _physical_id(device): device.allocator.outside.own + device.allocator.reserved
            for device in self._process.devices.values()
        }
        if holds != self._told:
            self._told = holds
            self._coordinator.send(wire.Holds(holds))
            self._on_change()

    def _ask_about_others(self, device: int) -> None:
        """Find out now how much of a device other processes hold."""
        question = wire.AskOthers(_physical_id(self._process.device_at(device)))
        self.hear(self._coordinator.connection.ask(question, wire.OthersHold))

    def allocate(
        self, block: int, device: int, stream: int, nbytes: int, itemsize: int, padding: int = 0
    ) -> UntypedStorage | None:
        """Ask the allocator for a block, or raise. Return its bytes if a private pool has them."""
        call = inputs.Allocate(
            block, nbytes, itemsize, padding=padding, device=device, stream=stream
        )

        thread_id = threading.get_ident()

        def before() -> None:
            self._allowance_bases.pop(device, None)
            allocator = self._process.device_at(device).allocator
            if allocator.private.takes_requests:
                call.thread_id = thread_id
            if not allocator.has_cached(nbytes, stream, call.thread_id):
                self._ask_about_others(device)

        self._attach_bytes(self._bridge.call(call, None, before))
        return self.pools.bytes_of(block, device, nbytes)

    def keep_workspace(self, device: int, stream: int, nbytes: int) -> None:
        """Grow a stream's workspace outside the allocator, and raise if there is no room."""
        if not self._process.devices[device].allocator.outside.has_workspace(stream, nbytes):
            call = inputs.KeepWorkspace(nbytes, device=device, stream=stream)
            self._bridge.call(call, None, lambda: self._ask_about_others(device))

    def explain_cpu_error(self, text: str, device: int, stream: int) -> None:
        """Raise the device's error if a result that the host had no room for exceeds it as well."""
        if nbytes := notes.bytes_refused_by_host(text):
            block = -native.new_handle()  # the native side numbers its blocks from 1
            self.allocate(block, device, stream, nbytes, 1)
            self._bridge.call(inputs.Free(block, device=device))
            notes.note_full_host(nbytes)

    def record_stream(self, block: int, device: int, stream: int) -> None:
        self._bridge.call(inputs.RecordStream(block, device=device, stream=stream))

    def empty_cache(self) -> None:
        self._bridge.call(inputs.EmptyCache())
        self.pools.free_unused()
        self._downloads.deliver_arrived()

    def set_fraction(self, device: int, fraction: float) -> None:
        """Limit the process to a fraction of the device's memory."""
        self._bridge.call(inputs.SetMemoryFraction(fraction, device=device))
        self._bridge.do(self._on_change)

    def fraction(self, device: int) -> float:
        return self._with_allocator(device, lambda allocator: allocator.share / allocator.capacity)

    def stats(self, device: int) -> OrderedDict[str, int]:
        return self._with_allocator(device, lambda allocator: allocator.stats.flat())

    def reset_peaks(self, device: int) -> None:
        self._with_allocator(device, lambda allocator: allocator.stats.reset_peaks())

    def reset_accumulated_stats(self, device: int) -> None:
        self._with_allocator(device, lambda allocator: allocator.stats.reset_totals())

    def total_memory(self, device: int) -> int:
        return self._with_allocator(device, lambda allocator: allocator.capacity)

    def free_memory(self, device: int) -> int:
        self._bridge.do(lambda: self._ask_about_others(device))
        return self._with_allocator(device, lambda allocator: allocator.free_bytes)

    def utilization(self, device: int) -> int:
        return self._bridge.do(lambda: self._process.device_at(device).utilization)

    def usage(self) -> wire.Usage:
        """Return what `npu-smi` shows of this process."""
        this, uses = psutil.Process(), []
        for device in self._process.devices.values():
            use = wire.DeviceUse(
                device=_physical_id(device),
                pid=this.pid,
                name=this.name(),
                reserved=device.allocator.reserved,
                utilization=device.utilization,
                has_failed=device.error is not None and device.error is not device.stopped,
            )
            uses.append(use)
        return wire.Usage(uses)

    def is_safe(self, block: int) -> bool:
        """Return whether the block is not marked as unsafe."""
        return self._bridge.do(lambda: self._process.unsafe.is_safe(block))

    def uce_addresses(self) -> list[dict[str, int]]:
        """Return the pointer and the size of each range that was noticed as uncorrectable."""

        def read() -> list[dict[str, int]]:
            spans = self._process.host.noticed.uce_ranges
            return [{"ptr": self._pointer(span), "size": span.nbytes} for span in spans]

        return self._bridge.do(read)

    def _pointer(self, span: Range) -> int:
        """Return a range's address. Within a live tensor, count as its `data_ptr()` does."""
        for block in self._process.device.allocator.overlapping(span):
            if block.allocation and (storage := block.allocation.storage()) is not None:
                return storage.data_ptr() + span.address - block.address
        return span.address

    def _with_allocator(self, device: int, action: Callable[[Allocator], T]) -> T:
        """Run an action on a device's allocator, on the core's thread."""
        return self._bridge.do(lambda: action(self._process.device_at(device).allocator))

    @staticmethod
    def _attach_bytes(allocation: Allocation) -> None:
        """Let a fault find the allocation's bytes, which the native side holds."""
        allocation.storage = functools.partial(native.block_bytes, allocation.id)


def _physical_id(device: Device) -> int:
    assert device.physical_device is not None
    _, physical_id = device.physical_device
    return physical_id
