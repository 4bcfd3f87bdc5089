"""Which function carries out each call, and the calls that concern the whole process."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from npu_async.device.host import Steps
from npu_async.errors import force_stop_failure
from npu_async.events import inputs
from npu_async.runtime import (
    device_calls,
    external_calls,
    graph_calls,
    group_calls,
    memory_calls,
    pool_calls,
    recovery,
    rpc_calls,
    storage_calls,
)
from npu_async.runtime.process import Handler, Process
from npu_async.settings.environment import read_settings


def _program_end(process: Process, call: inputs.ProgramEnd, _: None) -> None:
    """Record a program's uncaught exception, if it has ended with one."""
    if call.error:
        process.failure = call
        if process.force_stop:  # the except handler replaces any uncaught exception
            raise force_stop_failure(call)


def _set_environment(process: Process, call: inputs.SetEnvironment, _: None) -> None:
    """Take new settings from the environment.

    HCCL's variables may be set until a group is made. The device's are read only once.
    """
    old = process.backend.settings
    process.backend.settings = replace(
        read_settings(call.env), task_queue=old.task_queue, launch_blocking=old.launch_blocking
    )
    for device in process.devices.values():
        device.settings = process.backend.settings


def _set_force_stop(process: Process, call: inputs.SetForceStop, _: None) -> None:
    process.force_stop = call.enabled


def _exit(process: Process, call: inputs.ProcessExit, _: None) -> None:
    process.sharing.at_exit(call)
    process.finalize(call)


def _control(steps: Callable[[Process, Any], Steps]) -> Handler:
    """Return a handler that runs these steps as a recovery call."""
    return lambda process, call, _: process.host.control(call, steps(process, call), call.in_turn)


HANDLERS: dict[type[inputs.Call], Handler] = {
    **device_calls.HANDLERS,
    **memory_calls.HANDLERS,
    **pool_calls.HANDLERS,
    **graph_calls.HANDLERS,
    **external_calls.HANDLERS,
    **group_calls.HANDLERS,
    **storage_calls.HANDLERS,
    **rpc_calls.HANDLERS,
    inputs.StopDevice: _control(recovery.stop_device),
    inputs.RestartDevice: _control(recovery.restart_device),
    inputs.CheckUce: _control(recovery.check_uce_in_memory),
    inputs.ReinitGroup: _control(recovery.reinit_process_group),
    inputs.RebuildStreams: lambda process, call, _: recovery.rebuild_streams(process, call),
    inputs.SetForceStop: _set_force_stop,
    inputs.SetEnvironment: _set_environment,
    inputs.Abandon: lambda process, _, pending: process.host.abandon(pending),
    inputs.ProgramEnd: _program_end,
    inputs.ProcessExit: _exit,
}
