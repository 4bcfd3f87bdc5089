"""Which timer fired, and the setting that it comes from."""

from npu_async import errors
from npu_async.analysis.explain.ranks import Process
from npu_async.analysis.explain.result import Timer
from npu_async.settings.environment import DEFAULT_GROUP_TIMEOUT, read_settings
from npu_async.settings.limits import SECOND


def _seconds(nanoseconds: int | None) -> float | None:
    return None if nanoseconds is None else nanoseconds / SECOND


def device_timer(process: Process, code: int) -> Timer:
    settings = read_settings(process.env)
    if code == errors.OP_TIMEOUT.number:
        return Timer(
            "the op's timer", "torch.npu.set_op_timeout_ms", _seconds(process.op_timeout_ns)
        )
    if code == errors.PEER_TIMEOUT.number:
        return Timer("HCCL's execution timer", "HCCL_EXEC_TIMEOUT", _seconds(settings.exec_timeout))
    return Timer("the stream's event timer", "HCCL_EVENT_TIMEOUT", _seconds(settings.event_timeout))


def sync_timer(process: Process, reason: errors.Reason) -> Timer:
    settings, name = read_settings(process.env), "the host's sync timer"
    if reason == "device-sync-timeout":
        return Timer(name, "ACL_DEVICE_SYNC_TIMEOUT", _seconds(settings.device_sync_timeout))
    return Timer(name, "ACL_STREAM_TIMEOUT", _seconds(settings.stream_sync_timeout))


def group_timer(process: Process, group: str | None) -> Timer:
    timeout = process.timeouts_ns.get(group, DEFAULT_GROUP_TIMEOUT * SECOND)
    return Timer("the store's timer", "the process group's timeout=", _seconds(timeout))


def watchdog_timer(process: Process, group: str | None) -> Timer:
    given = process.timeouts_ns.get(group, DEFAULT_GROUP_TIMEOUT * SECOND)
    used = read_settings(process.env).work_timeout(given)
    setting = "the process group's timeout=" + (" plus HCCL_EXEC_TIMEOUT" if used != given else "")
    return Timer("the watchdog's timer", setting, _seconds(used))
