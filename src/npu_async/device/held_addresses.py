"""Follows the blocks whose addresses a graph holds, to tell when a replay would miss its data."""

from weakref import WeakSet, WeakValueDictionary

from npu_async.device.blocks import Action, Block
from npu_async.device.driver_error import Range
from npu_async.device.graph import Held

_TAKING_AN_ADDRESS = ("alloc", "segment_free", "segment_unmap")


class HeldAddresses:
    """Watches one allocator. It forgets an address once no graph refers to it."""

    def __init__(self) -> None:
        self._live: WeakValueDictionary[int, Held] = WeakValueDictionary()
        self._cached: WeakSet[Held] = WeakSet()

    def hold(self, block: Block) -> Held:
        """Return the record of a live block."""
        assert block.allocation is not None
        new = Held(block.allocation.id, Range(block.address, block.allocation.nbytes))
        return self._live.setdefault(new.block, new)

    def watch(self, action: Action, block: Block) -> None:
        """Take in one step of the allocator."""
        if action == "free_requested" and block.allocation is not None:
            if (freed := self._live.pop(block.allocation.id, None)) is not None:
                freed.is_freed = True
                self._cached.add(freed)
        elif action in _TAKING_AN_ADDRESS and self._cached:
            for lost in [held for held in self._cached if block.overlaps(held.span)]:
                lost.is_lost = True
                self._cached.remove(lost)
