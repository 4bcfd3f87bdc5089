"""Says where a loop's tasks are waiting, in their authors' code."""

import asyncio
from typing import Any

_LIBRARIES = ("asyncio", "anyio", "npu_async")
_MAX_LINES = 12


def _own_line(awaitable: Any) -> str | None:
    """Describe the innermost line of the user's code at which a coroutine waits."""
    place = None
    while (frame := getattr(awaitable, "cr_frame", None)) is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            place = f"{frame.f_code.co_name} waits at {frame.f_code.co_filename}:{frame.f_lineno}"
        awaitable = awaitable.cr_await
    return place


def waiting_tasks(loop: asyncio.AbstractEventLoop) -> str:
    """Return an indented line for each place at which one of the loop's tasks waits."""
    places = {_own_line(task.get_coro()) for task in asyncio.all_tasks(loop)}
    return "".join(f"\n  {place}" for place in sorted(filter(None, places))[:_MAX_LINES])
