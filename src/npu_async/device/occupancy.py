"""What takes a device's memory besides one process's allocator."""

from collections.abc import Hashable

from npu_async.events.base import MemoryHolders

CONTEXT_BYTES = 110 << 20


class Occupancy:
    __slots__ = ("buffers", "context", "others")

    def __init__(self, context: int) -> None:
        self.context = context  # 0 under the first revision of the rules, where nothing counts
        self.buffers: dict[Hashable, int] = {}  # by communicator, or by the name that some share
        self.others: tuple[tuple[int, int], ...] = ()  # each other process's rank and bytes

    @property
    def own(self) -> int:
        return self.context and self.context + sum(self.buffers.values())

    @property
    def total(self) -> int:
        return self.own + sum(nbytes for _, nbytes in self.others)

    def holders(self) -> MemoryHolders | None:
        buffers = len(self.buffers), sum(self.buffers.values())
        return MemoryHolders(self.context, *buffers, self.others) if self.context else None
