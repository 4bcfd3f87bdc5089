"""How many cores a device or a stream may use. The limits are kept, and change no result."""

from npu_async.dropin import environment
from npu_async.dropin.notes import note
from torch_npu.npu._properties import _valid_index
from torch_npu.npu.streams import Stream
from torch_npu.utils._error_code import ErrCode, pta_error

__all__ = [
    "get_device_limit",
    "get_stream_limit",
    "reset_stream_limit",
    "set_device_limit",
    "set_stream_limit",
]
_limits: dict[int | Stream, dict[str, int]] = {}


def _device(device: object) -> int:
    """Return the index of a device that exists, or raise as torch_npu does."""
    if type(device) is not int:
        text = f"device must be an int, but got {type(device).__name__}"
        raise TypeError(text + pta_error(ErrCode.TYPE))
    return _valid_index(device)


def _stream(stream: object) -> Stream:
    """Return the value if it is a stream, and else raise as torch_npu does."""
    if not isinstance(stream, Stream):
        text = f"stream should be torch_npu.npu.Stream, could not be {type(stream)}"
        raise AssertionError(text + pta_error(ErrCode.TYPE))
    return stream


def _set(owner: int | Stream, cube: int, vector: int) -> None:
    """Keep the limits of a device or a stream. A count of -1 leaves its limit as it is."""
    note("a limit on cores is kept, but changes no op's time or workspace here")
    given = {"cube_core_num": cube, "vector_core_num": vector}
    _limits.setdefault(owner, {}).update(
        {key: count for key, count in given.items() if count != -1}
    )


def set_device_limit(device: int, cube_num: int = -1, vector_num: int = -1) -> None:
    if _device(device) in _limits:
        raise RuntimeError("set_device_limit has already been called; it can be set only once.")
    _set(device, cube_num, vector_num)


def get_device_limit(device: int) -> dict[str, int]:
    cores = environment.chip().cube_cores
    return {"cube_core_num": cores, "vector_core_num": 2 * cores} | _limits.get(_device(device), {})


def set_stream_limit(stream: Stream, cube_num: int = -1, vector_num: int = -1) -> None:
    _set(_stream(stream), cube_num, vector_num)


def get_stream_limit(stream: Stream) -> dict[str, int]:
    return get_device_limit(_stream(stream).device_index) | _limits.get(stream, {})


def reset_stream_limit(stream: Stream) -> None:
    _limits.pop(_stream(stream), None)
