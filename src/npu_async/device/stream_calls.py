"""The host's calls on streams and events: what each waits for, and which error it raises."""

from collections.abc import Iterable

from npu_async.device.capture_errors import refuse_if_any_captured, refuse_if_captured
from npu_async.device.device import Device
from npu_async.device.driver_error import DriverError
from npu_async.device.host import Steps, Wait
from npu_async.device.ops import Op
from npu_async.device.stream import Stream
from npu_async.device.task_queue import QueueStatus
from npu_async.errors import SYNC_TIMEOUT, ErrCode, Failure

SYNC_DEVICE = "AclrtSynchronizeDeviceWithTimeout"
SYNC_STREAM = "AclrtSynchronizeStreamWithTimeout"
SYNC_EVENT = "aclrtSynchronizeEvent"


def enqueue(device: Device, op: Op, stream: Stream) -> Steps:
    """Issue an op, or block for ever if the queue's launch thread has gone."""
    queue = device.queue
    is_queued = not (stream.sync_launch or op.is_replayed)
    if queue.status is QueueStatus.INIT and not queue.launcher_alive and is_queued:
        # In INIT an enqueue waits until its op is launched.
        yield Wait(lambda: "the launch thread, which an untagged error ended for good")
    device.enqueue(op, stream)


def record(device: Device, marker: Op, stream: Stream) -> Steps:
    """Issue an event's marker. A closed task queue drops it without an error."""
    if device.queue.is_open or stream.sync_launch:
        yield from enqueue(device, marker, stream)
    else:
        marker.end("dropped", device.engine.now())


def wait_for(device: Device, ops: Iterable[Op | None], call: str, *, drain: bool = True) -> Steps:
    """Block until the ops have ended. With `drain` the task queue's status counts too."""
    if drain:
        device.queue.check()
    error, settings = None, device.settings
    limit = {SYNC_DEVICE: settings.device_sync_timeout, SYNC_STREAM: settings.stream_sync_timeout}
    until = None if (timeout := limit.get(call)) is None else device.engine.now() + timeout
    for op in [op for op in ops if op is not None and not op.done]:
        yield Wait(op.describe, op, until)
        if not op.done:
            timed_out = DriverError(SYNC_TIMEOUT, "", device.log.chain or op.request)
            failure = timed_out.direct_form(call)
            failure.reason = "device-sync-timeout" if call == SYNC_DEVICE else "stream-sync-timeout"
            raise failure
        if op.state == "aborted" and op.error is not None:
            raise device.failure(op.error, call)
        error = error or op.error
    if drain:
        device.queue.check()
    device.check(call)
    if error is not None:  # a stop has cleared it since
        raise device.failure(error, call)


def synchronize_stream(device: Device, stream: Stream) -> Steps:
    refuse_if_captured(stream, SYNC_STREAM)
    yield from wait_for(device, [stream.last], SYNC_STREAM, drain=not stream.sync_launch)


def synchronize_for_copy(device: Device, stream: Stream) -> Steps:
    """Wait for a stream as a blocking copy does, which words an untagged error in its own way."""
    try:
        yield from synchronize_stream(device, stream)
    except Failure as failure:
        error = device.error
        if error is None or error.code.tag or failure.cause is not error.event:
            raise
        text = f"ACL stream synchronize failed, error code:{error.code.number}"
        raise Failure(text, ErrCode.ACL, tail=failure.tail, cause=error.event) from None


def synchronize_device(device: Device) -> Steps:
    refuse_if_any_captured(device, SYNC_DEVICE)
    yield from wait_for(device, device.queue.unfinished(), SYNC_DEVICE)
