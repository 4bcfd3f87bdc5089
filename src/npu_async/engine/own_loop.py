"""Runs a coroutine on virtual time, for a caller that may be on a loop of its own."""

import asyncio
import concurrent.futures
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import anyio

from npu_async.engine.loop import VirtualLoop

T = TypeVar("T")


def on_own_loop(drive: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run a coroutine on a new virtual loop, also if the caller is on a loop itself."""

    def run() -> T:
        return anyio.run(drive, backend_options={"loop_factory": VirtualLoop})

    if asyncio._get_running_loop() is None:
        return run()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # a thread can run only one loop
        return pool.submit(run).result()
