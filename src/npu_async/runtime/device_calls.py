"""Carries out a program's calls on streams and events."""

from collections.abc import Callable

from npu_async.device import stream_calls
from npu_async.device.capture_errors import refuse_captured_event, refuse_if_captured
from npu_async.device.host import Interrupt, Pending, Steps, Wait
from npu_async.device.ops import Halted, Kernel, Op
from npu_async.device.stream import Fail
from npu_async.device.stream_calls import SYNC_EVENT, SYNC_STREAM
from npu_async.device.task_queue import QueueStatus
from npu_async.errors import VECTOR_CORE, Failure, host_tensor_failure
from npu_async.events import inputs
from npu_async.events.derived import Notice
from npu_async.runtime.process import Handler, Process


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
    if kernel.is_replayed:  # The host checks nothing, and waits for nothing.
        device.enqueue(kernel, stream)
        return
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
        device.send(Fail(VECTOR_CORE, f"EZ9999: {call.device_text}", call, reason=call.reason))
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
    device, marker = process.device_at(call.device), Op(process.log, call, after=target)
    device.note_wait(is_of_the_host=False)
    process.host.issue(call, stream_calls.enqueue(device, marker, process.stream(call)))


def _await_launch(process: Process, call: inputs.AwaitLaunch, target: Op) -> Pending:
    """Block the host until one launch has ended."""

    def steps() -> Steps:
        drain = not target.unqueued
        yield from stream_calls.wait_for(
            process.device_at(call.device), [target], SYNC_STREAM, drain=drain
        )

    return process.host.block(call, steps())


def _synchronize_event(process: Process, call: inputs.SynchronizeEvent, target: Op) -> Pending:
    refuse_captured_event(target, SYNC_EVENT)
    device = process.device_at(call.device)
    device.note_wait(is_of_the_host=True)
    steps = stream_calls.wait_for(device, [target], SYNC_EVENT, drain=call.timed)
    return process.host.block(call, steps)


def _query_event(process: Process, call: inputs.QueryEvent, target: Op) -> bool:
    refuse_captured_event(target, "aclrtQueryEventStatus")
    process.host.raise_late_error()
    process.device_at(call.device).check("aclrtQueryEventStatus")
    return target.done


def _query_stream(process: Process, call: inputs.QueryStream, _: None) -> bool:
    refuse_if_captured(process.stream(call), "aclrtStreamQuery")
    process.host.raise_late_error()
    process.device_at(call.device).queue.check()
    process.device_at(call.device).check("aclrtStreamQuery")
    return process.stream(call).unfinished() is None and not process.host.is_behind


def _synchronize(process: Process, call: inputs.Synchronize, _: None) -> Pending:
    """Block the host until a stream has caught up, or the whole device if none is named."""

    def steps() -> Steps:
        device, guarded = process.device_at(call.device), process.last_guarded
        if not call.within_op:  # since a script makes that call only by chance
            device.note_wait(is_of_the_host=True)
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
        if failure.cause is None:  # It is no error of the device, as when a capture was not ended.
            return failure.headline
        if all(process.host.last_raised < event.seq for event in (*began, failure.cause)):
            return failure.headline
    return None


def _mark_all_unsafe(process: Process, call: inputs.MarkAllUnsafe, _: None) -> None:
    process.unsafe.mark(process.device_at(call.device).allocator.live)


def _set_unsafe_check(process: Process, call: inputs.SetUnsafeCheck, _: None) -> None:
    process.unsafe.check_enabled = call.enabled


_ONLY_LOGGED = (
    inputs.Access,
    inputs.BackwardBegan,
    inputs.FirstUse,
    inputs.Landed,
    inputs.Mstx,
    inputs.OpTimes,
    inputs.OwnWait,
    inputs.Phase,
    inputs.RaceFound,
    inputs.StepEnded,
    inputs.Threads,
)
HANDLERS: dict[type[inputs.Call], Handler] = {
    inputs.SetOpTimeout: _set_op_timeout,
    inputs.NewStream: lambda process, call, _: (
        process.device_at(call.device).draw_stream(call.pool).id
    ),
    inputs.LaunchCall: _launch,
    inputs.Launches: _count_launches,
    **dict.fromkeys(_ONLY_LOGGED, lambda *_: None),
    inputs.Note: lambda process, call, _: process.log.emit(Notice(call.text), call),
    inputs.KernelStep: _kernel_step,
    inputs.InferenceStep: lambda process, *_: process.injector.on_inference_step(),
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
