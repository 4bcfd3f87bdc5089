"""What other threads mean for a clock that jumps."""

import asyncio
import threading


def anyio_worker_is_busy(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether `anyio.to_thread` is running something for this loop.

    anyio has no public way to ask: its limiter misses calls that bring their own.
    """
    return threading.active_count() > 1 and any(
        getattr(thread, "loop", None) is loop
        and getattr(getattr(thread, "queue", None), "unfinished_tasks", 0)
        for thread in threading.enumerate()
    )
