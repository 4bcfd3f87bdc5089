"""The device's rules for what is no op: its modes, its events and its generators."""

from typing import NoReturn

from npu_async.errors import ErrCode, Failure, NotEmulatedError


def keeps_inf_and_nan(family: str, is_enabled: bool, is_forced_off: bool) -> bool:
    """Return whether an overflow gives inf. If not, the device is in saturation mode."""
    if family != "310P" and not is_enabled and not is_forced_off:
        raise Failure(
            "INF_NAN_MODE_ENABLE shouldn't be set to 0 on the current device. If you want to "
            "disable inf-nan mode, please export INF_NAN_MODE_FORCE_DISABLE=1"
        )
    return not saturates(family, is_forced_off)


def saturates(family: str, is_forced_off: bool) -> bool:
    """Return whether a device is in saturation mode, which is the only one that a 310P has."""
    return family == "310P" or is_forced_off


def refuse_resize() -> NoReturn:
    raise Failure("Try to resize a storage without base format", ErrCode.TYPE)


def refuse_capture(op: str) -> NoReturn:
    """Raise for an op whose results have shapes that the emulator cannot know before it runs."""
    raise NotEmulatedError(f"a capture of {op} with these arguments")


def refuse_in_capture(generator_method: str) -> NoReturn:
    """Raise over a generator's method that a capture forbids."""
    method = f"NPUGeneratorImpl::{generator_method}"
    if generator_method == "set_current_seed":
        text = "only if new seed is the same as the original seed."
        raise Failure(f"{method} can be called during stream capture {text}")
    text = f"Cannot call {method} while in capture mode during NPU graph capture."
    raise Failure(text, ErrCode.NOT_SUPPORT)


def refuse_layout(op: str) -> NoReturn:
    raise NotEmulatedError(f"the sparse, nested or quantized result of {op}")


def mixed_devices_error(argument: str, its_device: str, device: str, where: str) -> RuntimeError:
    return RuntimeError(
        f"Expected all tensors to be on the same device, but got {argument} is on {its_device}, "
        f"different from other tensors on {device} ({where})"
    )


def refuse_event_device(event_device: int, stream_device: int) -> NoReturn:
    text = f"Event device {event_device} does not match recording stream's device {stream_device}."
    raise Failure(text, ErrCode.PARAM)


def check_rng_state(nbytes: int) -> None:
    if nbytes not in (8, 16):
        raise Failure("RNG state is wrong size", ErrCode.PARAM)


def check_rng_offset(offset: int) -> None:
    if offset % 4:
        raise Failure("offset must be a multiple of 4", ErrCode.VALUE)
