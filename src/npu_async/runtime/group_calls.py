"""Carries out a program's calls on process groups and works."""

from npu_async.device.capture_errors import refuse_captured_event
from npu_async.device.host import Pending, Steps
from npu_async.errors import Failure
from npu_async.events import inputs
from npu_async.hccl import waiting
from npu_async.hccl.buffers import Buffers
from npu_async.hccl.flight_recorder import caller_frames
from npu_async.hccl.watchdog import Clear, WatchdogState
from npu_async.hccl.work import Work
from npu_async.runtime.collective_gaps import note_gaps
from npu_async.runtime.describe import overwrites_inputs
from npu_async.runtime.process import Handler, Process


def _new_group(process: Process, call: inputs.NewGroup, _: None) -> None:
    """Add a process group with the call's options. It connects at its first use."""
    if call.group is None or call.group in process.groups:
        raise Failure(f"this rank already has a group named {call.group!r}", kind=ValueError)
    if call.rank_table:
        process.backend.use_rank_table(call.has_host_ips)
    group = process.groups.new(call.group, call.ranks, call.timeout_ns, call.store)
    group.buffer_name = call.buffer_name
    if call.buffer_mib:
        group.buffer_size = call.buffer_mib << 20
    group.execution = group.execution.configured(
        call.exec_timeout_s, call.expansion_mode, call.retry_enable, call.retry_params
    )


def _set_group_timeout(process: Process, call: inputs.SetGroupTimeout, _: None) -> None:
    group = process.group(call)
    if call.ephemeral:
        group.extend_timeout(call.timeout_ns)
    else:
        group.set_timeout(call.timeout_ns)


def _get_group_stream(process: Process, call: inputs.GetGroupStream, _: None) -> int:
    return process.group(call).collective_stream(process.device_at(call.device)).id


def _destroy_group(process: Process, call: inputs.DestroyGroup, _: None) -> Pending:
    return process.host.block(call, process.group(call).destroy(call))


def _collective(process: Process, call: inputs.Collective, buffers: Buffers | None) -> Work:
    """Check a collective, issue it behind the current stream, and return its work."""
    group, current = process.group(call), process.stream(call)
    work = group.prepare(call, process.device_at(call.device), buffers)
    frames = None if buffers is None else buffers.frames
    if frames is None:
        frames = caller_frames() if process.backend.recorder.size else []
    note_gaps(process, call, work.device.allocator)
    if (saturation := process.saturation) and buffers is not None and call.reduce_op:
        in_place = buffers.inputs if overwrites_inputs(call, group.index) else ()
        sums = buffers.outputs or in_place
        work.on_completion += (lambda: saturation.clamp(sums, work.device.index),)

    def steps() -> Steps:
        yield from process.injector.on_issue(work)
        yield from group.enqueue(work, current, frames)

    process.host.issue(call, steps(), work)
    return work


def _wait_work(process: Process, call: inputs.WaitWork, work: Work) -> Pending | None:
    """Make the host wait for a work, or else only the current stream."""
    steps = waiting.wait(process.backend, work, call, process.stream(call))
    if call.host:
        return process.host.block(call, steps)
    process.host.issue(call, steps)
    return None


def _query_work(process: Process, call: inputs.QueryWork, work: Work) -> bool:
    refuse_captured_event(work, "aclrtQueryEventStatus")
    return waiting.is_completed(process.backend, work)


def _drop_work(process: Process, call: inputs.DropWork, work: Work) -> None:
    if work.memory is not None:
        work.memory.release()


def _get_comm_name(process: Process, call: inputs.GetCommName, _: None) -> Pending:
    """Return a call that gives the communicator's name, and first connects if asked to."""

    def name() -> Steps:
        if call.init_comm and process.host.threaded:
            yield from group.ensure_connected(device, call)
        return group.connected_name()

    group, device = process.group(call), process.device_at(call.device)
    if call.init_comm and not process.host.threaded:
        # This is issued, so that no later call starts to connect as well.
        process.host.issue(call, group.ensure_connected(device, call))
    return process.host.block(call, name())


def _set_watchdog_status(process: Process, call: inputs.SetWatchdogStatus, _: None) -> None:
    process.group(call).set_watchdog_status(WatchdogState(call.status), call)


def _clear_workmeta_list(process: Process, call: inputs.ClearWorkmetaList, _: None) -> None:
    process.group(call).watchdog.send(Clear(call))


HANDLERS: dict[type[inputs.Call], Handler] = {
    inputs.NewGroup: _new_group,
    inputs.DestroyGroup: _destroy_group,
    inputs.SetGroupTimeout: _set_group_timeout,
    inputs.GetGroupStream: _get_group_stream,
    inputs.ResumeComms: lambda process, call, _: process.group(call).resume_comms(call),
    inputs.AbortComms: lambda process, call, _: process.group(call).abort_comms(call),
    inputs.DeleteStoreKeys: lambda process, call, _: process.group(call).delete_store_keys(),
    inputs.Collective: _collective,
    inputs.WaitWork: _wait_work,
    inputs.DropWork: _drop_work,
    inputs.QueryWork: _query_work,
    inputs.PollAsyncError: lambda process, call, _: process.group(call).poll(),
    inputs.GetCommName: _get_comm_name,
    inputs.SetCommName: lambda process, call, _: process.group(call).set_comm_name(call.name),
    inputs.SetWatchdogStatus: _set_watchdog_status,
    inputs.ClearWorkmetaList: _clear_workmeta_list,
}
