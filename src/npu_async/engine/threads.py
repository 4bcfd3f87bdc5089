"""Keeps track of other threads, so that the virtual clock does not jump past their work."""

import asyncio
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import anyio.from_thread
import anyio.lowlevel

from npu_async import patches

POOL_PREFIX = "npu_async pool"
# anyio shares its workers between loops, so they are noted for the whole process.
_anyio_workers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class CountingThreadCalls:
    """A base for a loop that knows how many of its calls are running in worker threads."""

    thread_calls = 0

    @contextlib.contextmanager
    def calling_a_thread(self) -> Iterator[None]:
        """Count one call as running in a worker thread while this lasts."""
        self.thread_calls += 1
        try:
            yield
        finally:
            self.thread_calls -= 1


@functools.cache
def count_anyio_calls() -> None:
    """Make `anyio.to_thread` report to a loop that counts thread calls.

    anyio goes round `run_in_executor`, and its default limiter misses calls that bring their own.
    So this wraps the method of its public `AsyncBackend` interface that they all pass through.
    """
    # Only a running task can ask for its backend, and this thread may have a loop already.
    with anyio.from_thread.start_blocking_portal() as portal:
        backend = portal.call(anyio.lowlevel.current_token).backend_class
    patches.wrap(
        "anyio.abc:AsyncBackend.run_sync_in_worker_thread",
        lambda run_in_worker: staticmethod(functools.partial(_counted, run_in_worker)),
        on=backend,
    )


async def _counted(run_in_worker: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Run one of anyio's thread calls, and count it if the running loop keeps a count."""
    loop = asyncio.get_running_loop()
    if not isinstance(loop, CountingThreadCalls):
        return await run_in_worker(*args, **options)
    function, *rest = args
    with loop.calling_a_thread():
        return await run_in_worker(functools.partial(_in_worker, function), *rest, **options)


def _in_worker(function: Callable[..., Any], *args: Any) -> Any:
    """Note the current thread as one of anyio's workers, and call the function."""
    _anyio_workers.add(threading.current_thread())
    return function(*args)


def foreign_threads() -> list[threading.Thread]:
    """List the threads that might wake the loop unannounced: all but its own and pool workers."""
    return [
        thread
        for thread in threading.enumerate()
        if thread is not threading.current_thread()
        and thread not in _anyio_workers
        and not thread.name.startswith(POOL_PREFIX)
    ]
