"""Whether this thread is capturing an `NPUGraph`, during which it may not wait for the device."""

from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from torch_npu.utils._error_code import ErrCode, pta_error


def is_current_stream_capturing() -> bool:
    return any(hasattr(mode, "is_capture") for mode in _get_current_dispatch_mode_stack())


def wait_in_capture(call: str) -> RuntimeError:
    """Return the error of a call that waits for the device during a capture."""
    text = f"{call} waits for a stream that is being captured, error code is 107027"
    return RuntimeError(text + pta_error(ErrCode.ACL))


def refuse_in_capture(call: str) -> None:
    if is_current_stream_capturing():
        raise wait_in_capture(call)
