"""Tells of each file that the process opens for writing, or renames another file to.

An audit hook cannot be removed, and runs at each `id()`. So all listeners share one, or a process
would get slower with each cluster that it has run.
"""

import functools
import os
from collections.abc import Callable
from typing import Any
from weakref import WeakMethod

from npu_async import patches

_WRITING = os.O_WRONLY | os.O_RDWR
_listeners: set[WeakMethod[Callable[[str], None]]] = set()


def listen(method: Callable[[str], None]) -> None:
    """Call a method with each such path from now on, for as long as its object lives."""
    _add_hook()
    _listeners.add(WeakMethod(method, _listeners.discard))


@functools.cache
def _add_hook() -> None:
    patches.call("sys:addaudithook", _on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and arguments[2] & _WRITING:
        _tell_of(arguments[0])
    elif event == "os.rename":
        _tell_of(arguments[1])


def _tell_of(path: int | str | bytes | os.PathLike[str]) -> None:
    if isinstance(path, int):
        return
    for listener in _listeners.copy():
        if (method := listener()) is not None:
            method(os.path.abspath(os.fsdecode(path)))
