"""What a core's thread sleeps on. It is in shared memory, so that other processes can wake it."""

import mmap

from npu_async.dropin.job import wire
from npu_async.dropin.native.load import native
from npu_async.dropin.process.direct.mapping import Mapping


class Futex:
    """Wakes the one thread that waits for it, or else ends that thread's next wait at once."""

    def __init__(self, file: wire.OpenFile | None = None) -> None:
        """Make a futex, or map the one that another process has in that file."""
        self._mapping = Mapping(mmap.PAGESIZE, file)
        self.file = self._mapping.file

    def wake(self) -> None:
        native.wake_futex(self._mapping.address)

    def wait(self, nanoseconds: int) -> None:
        """Wait without the GIL until it is woken, but for no longer than that."""
        native.await_futex(self._mapping.address, nanoseconds)
