"""What takes a device's memory besides one process's allocator."""

from collections.abc import Hashable

from npu_async.events.base import MemoryHolders

CONTEXT_BYTES = 110 << 20


class Occupancy:
    """Counts a process's context and communicators on one device, and what others hold there."""

    __slots__ = ("buffers", "others")

    def __init__(self) -> None:
        self.buffers: dict[Hashable, int] = {}  # by communicator, or by the name that some share
        self.others: tuple[tuple[int, int], ...] = ()  # each other process's rank and bytes

    @property
    def own(self) -> int:
        """The bytes of this process's context and its communicators' buffers."""
        return CONTEXT_BYTES + sum(self.buffers.values())

    @property
    def total(self) -> int:
        """The bytes that the allocator cannot use: this process's own, and the others'."""
        return self.own + sum(nbytes for _, nbytes in self.others)

    def holders(self) -> MemoryHolders:
        """Return who holds the memory, for the log of an out-of-memory error."""
        buffer_bytes = sum(self.buffers.values())
        return MemoryHolders(CONTEXT_BYTES, len(self.buffers), buffer_bytes, self.others)
