"""Carries out a program's calls on process groups and works."""

from __future__ import annotations

from typing import TYPE_CHECKING

from npu_async.device.host import Pending, Steps
from npu_async.errors import Failure
from npu_async.events import inputs
from npu_async.hccl import waiting
from npu_async.hccl.flight_recorder import caller_frames
from npu_async.hccl.transfer import Buffers
from npu_async.hccl.watchdog import Clear, Status
from npu_async.hccl.work import Work

if TYPE_CHECKING:
    from npu_async.runtime.process import Handler, Process


def _new_group(process: Process, call: inputs.NewGroup, _: None) -> None:
    if call.group is None or call.group in process.backend.groups:
        raise Failure(f"this rank already has a group named {call.group!r}", kind=ValueError)
    process.backend.new_group(call.group, call.ranks, call.timeout_ns)


def _destroy_group(process: Process, call: inputs.DestroyGroup, _: None) -> Pending:
    return process.host.block(call, process.group(call).destroy(call))


def _collective(process: Process, call: inputs.Collective, buffers: Buffers | None) -> Work:
    group, current = process.group(call), process.stream(call)
    work = group.prepare(call, buffers)
    frames = caller_frames() if process.backend.recorder.size else []

    def steps() -> Steps:
        yield from process.injector.on_issue(work)
        yield from group.enqueue(work, current, frames)

    process.host.issue(call, steps(), work)
    return work


def _wait_work(process: Process, call: inputs.WaitWork, work: Work) -> Pending | None:
    steps = waiting.wait(process.backend, work, call, process.stream(call))
    if call.host:
        return process.host.block(call, steps)
    process.host.issue(call, steps)
    return None


def _get_comm_name(process: Process, call: inputs.GetCommName, _: None) -> Pending:
    def name() -> Steps:
        yield from ()
        return group.connected_name()

    group = process.group(call)
    if call.init_comm:  # issued, so that no later call starts to connect as well
        process.host.issue(call, group.ensure_connected(call))
    return process.host.block(call, name())


def _set_watchdog_status(process: Process, call: inputs.SetWatchdogStatus, _: None) -> None:
    process.group(call).set_watchdog_status(Status(call.status), call)


def _clear_workmeta_list(process: Process, call: inputs.ClearWorkmetaList, _: None) -> None:
    process.group(call).watchdog.send(Clear(call))


HANDLERS: dict[type[inputs.Call], Handler] = {
    inputs.NewGroup: _new_group,
    inputs.DestroyGroup: _destroy_group,
    inputs.Collective: _collective,
    inputs.WaitWork: _wait_work,
    inputs.QueryWork: lambda process, call, work: waiting.is_completed(process.backend, work),
    inputs.PollAsyncError: lambda process, call, _: process.group(call).poll(),
    inputs.GetCommName: _get_comm_name,
    inputs.SetCommName: lambda process, call, _: process.group(call).set_comm_name(call.name),
    inputs.SetWatchdogStatus: _set_watchdog_status,
    inputs.ClearWorkmetaList: _clear_workmeta_list,
}
