"""How `transfer_to_npu` rewrites the arguments of a call.

It goes by text, as torch_npu does, and so also changes a file's name that has `cuda` in it.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from npu_async.dropin.notes import note

_DEVICE_KEYWORDS = ("device", "device_type", "map_location", "device_id")
_DEVICES_AND_BACKENDS = re.compile(r"\w+(:\w+)?(,\w+(:\w+)?)*")


def _replaced(text: str, old: str, new: str) -> str:
    """Replace a word, with a note if the text is neither a device's name nor a backend's."""
    if old not in text:
        return text
    if not _DEVICES_AND_BACKENDS.fullmatch(text):
        note(f"transfer_to_npu changes {text!r} to {text.replace(old, new)!r}, as torch_npu's does")
    return text.replace(old, new)


def _rewritten_text(value: object) -> object:
    return _replaced(value, "cuda", "npu") if isinstance(value, str) else value


def _rewritten(value: Any, numbered: bool) -> Any:
    """Return the value with NPUs for its CUDA devices. If `numbered`, an int becomes a name."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if isinstance(value, dict):
        return {_rewritten_text(key): _rewritten_text(item) for key, item in value.items()}
    return f"npu:{value}" if numbered and type(value) is int else _rewritten_text(value)


def redirected(function: Callable[..., Any], numbered: bool = False) -> Callable[..., Any]:
    """Wrap a function so that it gets NPUs for the CUDA devices among its arguments."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for key in kwargs.keys() & _DEVICE_KEYWORDS:
            kwargs[key] = _rewritten(kwargs[key], numbered=True)
        if isinstance(ids := kwargs.get("device_ids"), list | tuple):
            kwargs["device_ids"] = type(ids)(_rewritten(device, numbered) for device in ids)
        return function(*(_rewritten(arg, numbered) for arg in args), **kwargs)

    return call


def with_hccl(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that it gets hccl for nccl, which has to be in lower case."""

    def swapped(value: Any) -> Any:
        return _rewritten_text(_replaced(value, "nccl", "hccl")) if type(value) is str else value

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "backend" in kwargs:
            kwargs["backend"] = swapped(kwargs["backend"])
        return function(*map(swapped, args), **kwargs)

    return call


def redirected_class(base: Any) -> type:
    """Return a redirecting subclass of a native class, whose methods cannot be replaced."""

    class Redirecting(type(base)):  # type: ignore[misc]
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, base) if cls is subclass else super().__instancecheck__(value)

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        """Make an instance of the base itself, since torch's calls refuse one of a subclass."""
        return redirected(base.__new__)(base if cls is subclass else cls, *args, **kwargs)

    subclass: type = Redirecting(base.__name__, (base,), {"__module__": "torch", "__new__": new})
    return subclass
