"""What CANN's runtime refuses during a capture, and which calls it refuses for that."""

from npu_async.device.device import Device
from npu_async.device.driver_error import direct_failure
from npu_async.device.graph import CapturedEvent
from npu_async.device.ops import Op
from npu_async.device.stream import Stream
from npu_async.errors import DriverCode, Failure

OUTSIDE_EVENT = DriverCode(107024, "capture dependency failure")
UNJOINED = DriverCode(
    107025, "capture model contains a stream that was not joined to the origin stream"
)
STREAM_CAPTURED = DriverCode(107027, "stream is captured")
EVENT_CAPTURED = DriverCode(107028, "event is captured")
NOT_CAPTURED = DriverCode(107029, "stream is not in capture status")
MODE_FORBIDS = DriverCode(107030, "the current capture mode does not support this operation")
OTHER_CAPTURE = DriverCode(107032, "stream begin capture conflict")
GROUP_STATUS = DriverCode(107033, "task group status error")
GROUP_INTERRUPTED = DriverCode(107034, "task group interrupted")
WRONG_THREAD = DriverCode(107038, "end capture in the wrong thread")
BAD_UPDATE = DriverCode(507000, "task group update error")
TASK_TYPE = DriverCode(507009, "The task type is not supported.")


def refusal(code: DriverCode, call: str, why: str) -> Failure:
    """Return the failure of a call that the runtime refuses. The device stays healthy."""
    return direct_failure(code, why, call)


def refuse_if_captured(stream: Stream, call: str) -> None:
    """Raise if the host may not wait for a stream, or ask about it."""
    if stream.capture is not None:
        why = f"Stream {stream.id} is being captured, so nothing on it runs until a replay."
        raise refusal(STREAM_CAPTURED, call, why)


def refuse_if_any_captured(device: Device, call: str) -> None:
    for stream in device.streams.values():
        refuse_if_captured(stream, call)


def refuse_captured_event(target: Op, call: str) -> None:
    if isinstance(target, CapturedEvent):
        raise refusal(EVENT_CAPTURED, call, "It was issued during a capture, and so never ends.")
