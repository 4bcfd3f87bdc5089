"""Carries out a program's calls on memory, streams and events."""

from collections.abc import Callable

from npu_async.device import stream_calls
from npu_async.device.allocator import Allocation
from npu_async.device.host import Interrupt, Pending, Steps, Wait
from npu_async.device.ops import Halted, Kernel, Op
from npu_async.device.stream import Fail
from npu_async.device.stream_calls import SYNC_EVENT, SYNC_STREAM
from npu_async.device.task_queue import QueueStatus
from npu_async.errors import VECTOR_CORE, Failure, host_tensor_failure
from npu_async.events import inputs
from npu_async.events.derived import Notice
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
    process.device_at(call.device).allocator.allocate(allocation, call.stream or 0)
    return allocation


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
            yield from stream_calls.synchronize_device(device)
            device.allocator.empty_cache()

    return process.host.block(call, steps())


def _keep_workspace(process: Process, call: inputs.KeepWorkspace, _: None) -> None:
    allocator = process.device_at(call.device).allocator
    allocator.outside.replace_workspace(
        call.stream or 0,
        call.nbytes,
        allocator.device_index,
        allocator.free_bytes,
        allocator.capacity,
    )


def _set_memory_fraction(process: Process, call: inputs.SetMemoryFraction, _: None) -> None:
    allocator = process.device_at(call.device).allocator
    allocator.allowed = int(call.fraction * allocator.capacity)


def _set_allocator_settings(process: Process, call: inputs.SetAllocatorSettings, _: None) -> None:
    process.allocator_config = process.allocator_config.changed_by(call.text)
    for device in process.devices.values():
        device.allocator.config = process.allocator_config


def _others_hold(process: Process, call: inputs.OthersHold, _: None) -> None:
    """Record how much of the device's memory other processes hold."""
    process.device_at(call.device).allocator.outside.others = call.others


def _set_op_timeout(process: Process, call: inputs.SetOpTimeout, _: None) -> None:
    process.device_at(call.device).op_timeout = call.timeout_ns


def _launch(process: Process, call: inputs.LaunchCall, body: Callable[[], None]) -> Kernel:
    """Issue a kernel that runs `body`, and return it."""
    if not call.copies and any(tensor.block is None and tensor.shape for tensor in call.tensors):
        raise host_tensor_failure()

    def run() -> None:
        if process.ended is not None:  # the device hears of it only a moment later
            raise Halted
        process.job.running = process.running = kernel
        try:
            body()
        finally:
            process.job.running = process.running = None

    kernel = Kernel(process.log, call, run, process.device_at(call.device).queue.unrun_before)
    process.host.issue(call, _launch_steps(process, call, kernel), kernel)
    return kernel


def _launch_steps(process: Process, call: inputs.LaunchCall, kernel: Kernel) -> Steps:
    """Take a launch through its faults and checks, and into the task queue."""
    device, stream = process.device_at(call.device), process.stream(call)
    yield from process.injector.on_issue(kernel)
    # A task cannot block in a launch, so there a full queue would only move the backlog.
    while process.host.threaded and (oldest := device.queue.oldest_if_full()):
        yield Wait(lambda: "room in the task queue", oldest)
    if process.unsafe.can_refuse():
        _check_unsafe(process, call, kernel)
    yield from stream_calls.enqueue(device, kernel, stream)
    if device.settings.launch_blocking:
        yield from stream_calls.synchronize_stream(device, stream)


def _count_launches(process: Process, call: inputs.Launches, _: None) -> None:
    """Account for a script's ops that have already run, without a call for each."""
    process.injector.count_launches(call.count)
    queue = process.device_at(call.device).queue
    if queue.status is QueueStatus.INIT:
        queue.status = QueueStatus.RUN


def _check_unsafe(process: Process, call: inputs.LaunchCall, kernel: Kernel) -> None:
    """Refuse a launch on unsafe blocks, or have its kernel check as it runs.

    What Python code touches, or clears, shows only as it runs.
    """
    if call.opaque or (process.last_guarded is not None and not process.last_guarded.done):
        kernel.guarded = True
        process.last_guarded = kernel
        return
    blocks = [tensor.block for tensor in call.tensors]
    process.unsafe.check(blocks[call.copies :])
    for block in blocks[: call.copies]:
        process.unsafe.mark_safe(block)


def _kernel_step(process: Process, call: inputs.KernelStep, _: None) -> None:
    """Count an optimizer's step within the running kernel, and fire its faults."""
    assert process.running is not None
    process.injector.on_step(process.running, call)


def _kernel_error(process: Process, call: inputs.KernelError, error: Exception | None) -> None:
    """Deal with an exception of the running kernel.

    A bad index faults the device. Any other error is raised by the program's next call.
    """
    assert process.running is not None
    device = process.device_at(process.running.request.device)
    if call.is_bad_index:
        device.send(Fail(VECTOR_CORE, f"EZ9999: {call.device_text}", call))
        raise Halted
    device.queue.doom_from(process.running)
    raised = error or RuntimeError(call.error)
    process.host.send(Interrupt(lambda: process.host.raise_later(raised)))


def _record_event(process: Process, call: inputs.RecordEvent, _: None) -> Op:
    marker = Op(process.log, call)
    steps = stream_calls.record(process.device_at(call.device), marker, process.stream(call))
    process.host.issue(call, steps, marker)
    return marker


def _wait_event(process: Process, call: inputs.WaitEvent, target: Op) -> None:
    marker = Op(process.log, call, after=target)
    process.host.issue(
        call, stream_calls.enqueue(process.device_at(call.device), marker, process.stream(call))
    )


def _await_launch(process: Process, call: inputs.AwaitLaunch, target: Op) -> Pending:
    """Block the host until one launch has ended."""

    def steps() -> Steps:
        drain = not target.unqueued
        yield from stream_calls.wait_for(
            process.device_at(call.device), [target], SYNC_STREAM, drain=drain
        )

    return process.host.block(call, steps())


def _synchronize_event(process: Process, call: inputs.SynchronizeEvent, target: Op) -> Pending:
    steps = stream_calls.wait_for(
        process.device_at(call.device), [target], SYNC_EVENT, drain=call.timed
    )
    return process.host.block(call, steps)


def _query_event(process: Process, call: inputs.QueryEvent, target: Op) -> bool:
    process.host.raise_late_error()
    process.device_at(call.device).check("aclrtQueryEventStatus")
    return target.done


def _query_stream(process: Process, call: inputs.QueryStream, _: None) -> bool:
    process.host.raise_late_error()
    process.device_at(call.device).queue.check()
    process.device_at(call.device).check("aclrtStreamQuery")
    return process.stream(call).unfinished() is None and not process.host.is_behind


def _synchronize(process: Process, call: inputs.Synchronize, _: None) -> Pending:
    """Block the host until a stream has caught up, or the whole device if none is named."""

    def steps() -> Steps:
        device, guarded = process.device_at(call.device), process.last_guarded
        if call.reads is not None:
            if guarded is not None and not guarded.done:  # it may yet clear the mark
                yield from stream_calls.wait_for(device, [guarded], SYNC_STREAM)
            process.unsafe.check([call.reads.block])
        if call.stream is None:
            for used in process.devices.values():
                used.queue.check()
            yield from stream_calls.synchronize_device(device)
        elif call.copy:
            yield from stream_calls.synchronize_for_copy(device, process.stream(call))
        else:
            yield from stream_calls.synchronize_stream(device, process.stream(call))

    return process.host.block(call, _at_exit(process) if call.at_exit else steps())


def _at_exit(process: Process) -> Steps:
    """Synchronise as torch_npu's exit hook does, which ignores a device error.

    Return the error's text if the program has been shown nothing of it.
    """
    device = process.device
    began = [op.request for op in device.queue.unfinished()[:1]]
    began += [error.event for error in (device.queue.error, device.error) if error]
    try:
        yield from stream_calls.synchronize_device(device)
    except Failure as failure:
        if all(process.host.last_raised < event.seq for event in (*began, failure.cause)):
            return failure.headline
    return None


def _mark_all_unsafe(process: Process, call: inputs.MarkAllUnsafe, _: None) -> None:
    process.unsafe.mark(process.device_at(call.device).allocator.live)


def _set_unsafe_check(process: Process, call: inputs.SetUnsafeCheck, _: None) -> None:
    process.unsafe.check_enabled = call.enabled


_ONLY_LOGGED = (
    inputs.Access,
    inputs.FirstUse,
    inputs.Landed,
    inputs.Mstx,
    inputs.Phase,
    inputs.RaceFound,
    inputs.Threads,
)
HANDLERS: dict[type[inputs.Call], Handler] = {
    inputs.Allocate: _allocate,
    inputs.Label: _label,
    inputs.Free: _free,
    inputs.RecordStream: _record_stream,
    inputs.EmptyCache: _empty_cache,
    inputs.KeepWorkspace: _keep_workspace,
    inputs.SetMemoryFraction: _set_memory_fraction,
    inputs.SetAllocatorSettings: _set_allocator_settings,
    inputs.OthersHold: _others_hold,
    inputs.SetOpTimeout: _set_op_timeout,
    inputs.NewStream: lambda process, call, _: (
        process.device_at(call.device).draw_stream(call.pool).id
    ),
    inputs.LaunchCall: _launch,
    inputs.Launches: _count_launches,
    **dict.fromkeys(_ONLY_LOGGED, lambda *_: None),
    inputs.Note: lambda process, call, _: process.log.emit(Notice(call.text), call),
    inputs.KernelStep: _kernel_step,
    inputs.KernelError: _kernel_error,
    inputs.RecordEvent: _record_event,
    inputs.WaitEvent: _wait_event,
    inputs.AwaitLaunch: _await_launch,
    inputs.SynchronizeEvent: _synchronize_event,
    inputs.QueryEvent: _query_event,
    inputs.QueryStream: _query_stream,
    inputs.Synchronize: _synchronize,
    inputs.MarkAllUnsafe: _mark_all_unsafe,
    inputs.MarkSafe: lambda process, call, _: process.unsafe.mark_safe(call.block),
    inputs.SetUnsafeCheck: _set_unsafe_check,
}
