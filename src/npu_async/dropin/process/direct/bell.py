"""What a core's thread sleeps on. It is in shared memory, so that other processes can ring it."""

import mmap

from npu_async.dropin.job import wire
from npu_async.dropin.native.load import native
from npu_async.dropin.process.direct.mapping import Mapping


class Bell:
    """Wakes the one thread that waits for it, or else ends that thread's next wait at once."""

    def __init__(self, file: wire.OpenFile | None = None) -> None:
        """Make a bell, or map the one that another process has in that file."""
        self._mapping = Mapping(mmap.PAGESIZE, file)
        self.file = self._mapping.file

    def ring(self) -> None:
        native.ring_bell(self._mapping.address)

    def wait(self, nanoseconds: int) -> None:
        """Wait without the GIL until it is rung, but for no longer than that."""
        native.await_bell(self._mapping.address, nanoseconds)
