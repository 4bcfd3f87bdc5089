"""Which events say that a timer has fired, which timer it was, and the setting behind it."""

from npu_async import errors
from npu_async.analysis.explain.ranks import Issued, Process
from npu_async.analysis.explain.result import Timer
from npu_async.events import derived
from npu_async.events.base import Event
from npu_async.settings.environment import DEFAULT_GROUP_TIMEOUT, read_settings
from npu_async.settings.execution import AIV_LIMIT, Execution
from npu_async.settings.limits import SECOND

_CONNECT_GRACE = 20 * SECOND
_CONNECT_SLACK = 5 * SECOND
_GROUP_SETTING = "the process group's timeout="


def is_connect_timeout(event: Event) -> bool:
    reasons = ("connect-timeout", "root-info-timeout")
    return isinstance(event, derived.HostRaised) and event.reason in reasons


def is_timeout(event: Event) -> bool:
    """Return whether the event says that a timer of the device, watchdog or host has fired."""
    match event:
        case derived.DeviceFailed():
            return event.code in errors.TIMEOUTS
        case derived.HostRaised(reason="device-sync-timeout" | "stream-sync-timeout"):
            return True
    return isinstance(event, derived.WatchdogTimeout) or is_connect_timeout(event)


def connecting_op(process: Process) -> Issued | None:
    """Return the process's oldest pending work, which is the one that would be connecting."""
    return next((op for op in process.pending if op.call.group is not None), None)


def was_only_connecting(process: Process, timeout: Event, op: Issued) -> bool:
    """Return whether an op spent all the time from its call to this timeout in connecting."""
    connecting = connecting_op(process)
    if not is_connect_timeout(timeout) or connecting is None or connecting.call is not op.call:
        return False
    if getattr(timeout, "reason", None) == "connect-timeout":
        limit = read_settings(process.env).connect_timeout
    else:
        limit = _group_timeout(process, op.call.group)
    return timeout.t_ns - op.call.t_ns <= limit + _CONNECT_SLACK


def timer_of(process: Process, timeout: Event) -> Timer:
    """Name the timer behind a timeout, with its setting and its length in that process."""
    settings = read_settings(process.env)
    match timeout:
        case derived.DeviceFailed(code=errors.OP_TIMEOUT.number):
            return _timer("the op's timer", "torch.npu.set_op_timeout_ms", process.op_timeout_ns)
        case derived.DeviceFailed(code=errors.PEER_TIMEOUT.number):
            return _execution_timer(process, settings.execution)
        case derived.DeviceFailed():
            return _timer("the stream's event timer", "HCCL_EVENT_TIMEOUT", settings.event_timeout)
        case derived.HostRaised(reason="device-sync-timeout"):
            limit = settings.device_sync_timeout
            return _timer("the host's sync timer", "ACL_DEVICE_SYNC_TIMEOUT", limit)
        case derived.HostRaised(reason="stream-sync-timeout"):
            limit = settings.stream_sync_timeout
            return _timer("the host's sync timer", "ACL_STREAM_TIMEOUT", limit)
        case derived.HostRaised(reason="connect-timeout"):
            name = "HCCL's connect timer, with its 20 s of grace,"
            return _timer(name, "HCCL_CONNECT_TIMEOUT", settings.connect_timeout - _CONNECT_GRACE)
        case derived.HostRaised():
            op = connecting_op(process)
            limit = _group_timeout(process, op.call.group if op else None)
            return _timer("the store's timer", _GROUP_SETTING, limit)
    given = _group_timeout(process, timeout.group)
    used = settings.work_timeout(given)
    setting = _GROUP_SETTING if used == given else f"{_GROUP_SETTING} plus HCCL_EXEC_TIMEOUT"
    return _timer("the watchdog's timer", setting, used)


def _execution_timer(process: Process, execution: Execution) -> Timer:
    """Name HCCL's timer as it stood for the oldest work that a process had begun."""
    name, setting = "HCCL's execution timer", "HCCL_EXEC_TIMEOUT"
    op = process.current
    if op is not None and (group := process.groups.get(op.call.group)):
        execution = execution.configured(group.exec_timeout_s, group.expansion_mode, None, None)
        if group.exec_timeout_s is not None:
            setting = "the group's hccl_exec_timeout"
    if op is not None and op.call.group and execution.runs_on_vector_cores(op.call.name):
        name += f", which the mode AIV limits to {AIV_LIMIT // SECOND:,} s,"
        return _timer(name, setting, execution.vector_timeout)
    return _timer(name, setting, execution.timeout or None)


def _timer(name: str, setting: str, nanoseconds: int | None) -> Timer:
    return Timer(name, setting, None if nanoseconds is None else nanoseconds / SECOND)


def _group_timeout(process: Process, name: str | None) -> int:
    group = process.groups.get(name)
    return group.timeout_ns if group else DEFAULT_GROUP_TIMEOUT * SECOND
