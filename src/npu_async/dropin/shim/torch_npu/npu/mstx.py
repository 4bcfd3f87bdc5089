"""Marks and ranges for a timeline. A bad argument gets a warning, and never raises."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from torch_npu._C import _mstx
from torch_npu._not_emulated import stand_ins
from torch_npu.npu.streams import Stream

__getattr__ = stand_ins(__name__)

__all__ = ["annotate", "mstx"]


def _is_valid(call: str, **arguments: bool) -> bool:
    """Return whether all of the arguments are valid, and warn of the first that is not."""
    for name, holds in arguments.items():
        if not holds:
            warnings.warn(f"Invalid {name} for mstx.{call}", stacklevel=3)
            return False
    return True


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value)


def _begin(call: str, refused: int | None, message: str, stream: Any, domain: str) -> Any:
    """Make a mark or start a range, as `call` says. Return `refused` for a bad argument."""
    is_stream = not stream or isinstance(stream, Stream)
    if not _is_valid(call, message=_is_text(message), domain=_is_text(domain), stream=is_stream):
        return refused
    if not stream:
        return getattr(_mstx, f"_{call}_on_host")(message, domain)
    place = (stream.stream_id, stream.device_index, stream.device_type)
    return getattr(_mstx, f"_{call}")(message, *place, domain)


class annotate:
    """Puts a range around a `with` block, or around each call of a function."""

    def __init__(self, message: str = "", stream: Any = None, domain: str = "default") -> None:
        self.message, self.stream, self.domain = message, stream, domain
        self.range_id: int | None = None

    def __enter__(self) -> "annotate":
        self.range_id = mstx.range_start(self.message, self.stream, self.domain)
        return self

    def __exit__(self, *_: object) -> None:
        if self.range_id is not None:
            mstx.range_end(self.range_id, self.domain)
        self.range_id = None

    def __call__(self, func: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(func)
        def annotated(*args: Any, **kwargs: Any) -> Any:
            with annotate(self.message or func.__name__, self.stream, self.domain):
                return func(*args, **kwargs)

        return annotated


class mstx:
    """Makes marks and ranges, on the host or on a stream."""

    annotate = mstx_range = annotate

    @staticmethod
    def mark(message: str, stream: Any = None, domain: str = "default") -> None:
        _begin("mark", None, message, stream, domain)

    @staticmethod
    def range_start(message: str, stream: Any = None, domain: str = "default") -> int:
        return int(_begin("range_start", 0, message, stream, domain))

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        if _is_valid("range_end", range_id=isinstance(range_id, int), domain=_is_text(domain)):
            _mstx._range_end(range_id, domain)

    @staticmethod
    def range_push(message: str, stream: Any = None, domain: str = "default") -> int:
        return int(_begin("range_push", -1, message, stream, domain))

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        return _mstx._range_pop(domain) if _is_valid("range_pop", domain=_is_text(domain)) else -1
