"""Makes the emulator's threads in a program's process, on which no garbage is finalized.

A finalizer that uses the NPU would wait there for the very thread that runs it. And for as long as
it took, the program's own `gc.collect()` would do nothing.
"""

import functools
import threading
from collections.abc import Callable

from npu_async import patches
from npu_async.dropin.native.load import native


def own_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    """Return a thread that has not been started, and does not keep the process alive."""

    def run() -> None:
        native.spare_thread_of_finalizers()
        target()

    _watch_collections()
    return threading.Thread(target=run, name=f"npu_async {name}", daemon=True)


@functools.cache
def _watch_collections() -> None:
    patches.call("gc:callbacks.append", native.on_collection)
