"""What other threads mean for a clock that jumps."""

import asyncio
import threading


def _is_anyio_worker(thread: threading.Thread, loop: asyncio.AbstractEventLoop) -> bool:
    return getattr(thread, "loop", None) is loop and hasattr(thread, "queue")


def anyio_worker_is_busy(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether `anyio.to_thread` is running something for this loop.

    anyio has no public way to ask: its limiter misses calls that bring their own.
    """
    return threading.active_count() > 1 and any(
        _is_anyio_worker(thread, loop) and vars(thread)["queue"].unfinished_tasks
        for thread in threading.enumerate()
    )


def foreign_threads(loop: asyncio.AbstractEventLoop) -> list[threading.Thread]:
    """Those that might wake the loop unannounced: all but its own and its pools' workers."""
    return [
        thread
        for thread in threading.enumerate()
        if thread is not threading.current_thread()
        and not _is_anyio_worker(thread, loop)
        and not thread.name.startswith("asyncio_")
    ]
