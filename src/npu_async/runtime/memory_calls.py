"""Carries out a program's calls on memory."""

from npu_async.device import stream_calls
from npu_async.device.batches import BatchRun
from npu_async.device.blocks import Allocation
from npu_async.device.host import Pending, Steps
from npu_async.device.stream_calls import SYNC_STREAM
from npu_async.errors import Failure
from npu_async.events import inputs
from npu_async.events.memory import MemoryPeaks, MemoryRanOut
from npu_async.runtime.process import Handler, Process


def _allocate(process: Process, call: inputs.Allocate, _: None) -> Allocation:
    """Allocate a block, after the checks of any op that fills it."""
    if call.inside is None and not call.reported:
        process.injector.check_memory(call.nbytes)
    if call.written_by is not None:
        process.device_at(call.device).admit(process.stream(call), call.written_by)
    if call.written_by == "copy":
        process.device_at(call.device).check(SYNC_STREAM)
    if process.sweeps_limbo(call):
        process.sharing.sweep(call)
    allocation = Allocation(call.block, call.nbytes, call.itemsize, call.padding)
    process.device_at(call.device).allocator.allocate(allocation, call.stream or 0, call.thread_id)
    return allocation


def _run_batch(process: Process, call: inputs.BlockBatch, _: None) -> list[Allocation]:
    """Make a batch of allocations and frees, and return the new allocations that are still live.

    One can fail only if another thread or process took the room meanwhile. The program has its
    tensor by then, so its next launch, collective or wait raises the failure.
    """

    def raise_later(failure: Failure) -> None:
        process.host.raise_later(process.host.raised(failure, call))

    if process.unsafe.has_marks:
        for block in call._freed_older_blocks():
            process.unsafe.mark_safe(block)
    allocator = process.device_at(call.device).allocator
    return BatchRun(allocator, call, raise_later).run()


def _label(process: Process, call: inputs.Label, _: None) -> None:
    if allocation := process.allocation(call.block):
        allocation.label = call.label


def _free(process: Process, call: inputs.Free, _: None) -> None:
    process.unsafe.mark_safe(call.block)
    if not process.sharing.take_over(call.block, call):
        process.device_at(call.device).allocator.free(call.block)


def _record_stream(process: Process, call: inputs.RecordStream, _: None) -> None:
    process.unsafe.check([call.block])
    process.device_at(call.device).allocator.record_stream(call.block, process.stream(call))


def _empty_cache(process: Process, call: inputs.EmptyCache, _: None) -> Pending:
    """Wait for each of the process's devices, and give back its unused segments."""

    def steps() -> Steps:
        for device in tuple(process.devices.values()):
            if not device.allocator.captures:
                yield from stream_calls.synchronize_device(device)
                device.allocator.empty_cache()

    return process.host.block(call, steps())


def _keep_workspace(process: Process, call: inputs.KeepWorkspace, _: None) -> None:
    allocator = process.device_at(call.device).allocator
    outside, stream = allocator.outside, call.stream or 0
    if not allocator.has_room_outside(outside.workspace_growth(stream, call.nbytes)):
        allocator.refused_bytes = call.nbytes
        outside.workspaces.pop(stream, None)  # The old one is given back first.
        raise outside.workspace_failure(
            call.nbytes, allocator.device_index, allocator.free_bytes, allocator.capacity
        )
    outside.grow_workspace(stream, call.nbytes)
    allocator.note_growth_outside()


def _set_memory_fraction(process: Process, call: inputs.SetMemoryFraction, _: None) -> None:
    process.device_at(call.device).allocator.set_fraction(call.fraction)


def _set_allocator_settings(process: Process, call: inputs.SetAllocatorSettings, _: None) -> None:
    process.allocator_config = process.allocator_config.changed_by(call.text)
    for device in process.devices.values():
        device.allocator.config = process.allocator_config


def _others_hold(process: Process, call: inputs.OthersHold, _: None) -> None:
    """Record how much of the device's memory other processes hold."""
    process.device_at(call.device).allocator.outside.others = call.others


HANDLERS: dict[type[inputs.Call], Handler] = {
    inputs.Allocate: _allocate,
    inputs.BlockBatch: _run_batch,
    inputs.Label: _label,
    inputs.Free: _free,
    inputs.RecordStream: _record_stream,
    inputs.EmptyCache: _empty_cache,
    inputs.KeepWorkspace: _keep_workspace,
    inputs.SetMemoryFraction: _set_memory_fraction,
    inputs.SetAllocatorSettings: _set_allocator_settings,
    inputs.OthersHold: _others_hold,
    **dict.fromkeys((MemoryPeaks, MemoryRanOut), lambda *_: None),  # They are only logged.
}
