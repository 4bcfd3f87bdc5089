"""The blocks that a process has shared with others, or received from them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from npu_async.device.allocator import Allocator
from npu_async.errors import ErrCode, Failure
from npu_async.events.base import Event
from npu_async.events.derived import LimboEntered, LimboLeft, Notice, SharedClosed
from npu_async.events.journal import RankLog

_SHARES_WITH_AN_EVENT = 1000
_CROWDED_LIMBO = 1000


def bad_handle(why: str) -> Failure:
    return Failure(f"Cannot open the NPU IPC handle: {why}", ErrCode.PARAM)


FREED = "it is stale, as its producer has freed the storage"
PRODUCER_GONE = "it is stale, as its producer has exited"
OTHER_SERVER = "its producer is on another server"


class Share(NamedTuple):
    """The real side of one share. A replay has none."""

    is_released: Callable[[], bool]  # reads its counter
    on_ready: Callable[[], None]  # the producer's stream has written the data
    on_freed: Callable[[], None]


@dataclass(slots=True)
class _Export:
    allocator: Allocator
    held_by: dict[int, Share | None] = field(default_factory=dict)  # by the share's `op`
    on_freed: Callable[[], None] = lambda: None


class Sharing:
    __slots__ = ("_log", "_shares_made", "_was_crowded", "exports", "limbo", "received")

    def __init__(self, log: RankLog) -> None:
        self.exports: dict[int, _Export] = {}  # by block
        self.limbo: dict[int, None] = {}  # those of them that the program has dropped
        self.received: dict[int, None] = {}
        self._shares_made = 0
        self._log = log
        self._was_crowded = False

    @property
    def has_events(self) -> bool:
        """Whether the next share gets an event. If not, its producer waits for the stream."""
        return self._shares_made < _SHARES_WITH_AN_EVENT

    def add(self, allocator: Allocator, block: int, op: int, share: Share | None) -> None:
        export = self.exports.setdefault(block, _Export(allocator))
        export.held_by[op] = share
        if share is not None:
            export.on_freed = share.on_freed
        self._shares_made += 1

    def newly_released(self, block: int | None) -> Iterator[tuple[int, int]]:
        """Block and `op` of the shares whose counters are down, of that block or in limbo."""
        for each in (*self.limbo, *([block] if block in self.exports else [])):
            for op, share in tuple(self.exports[each].held_by.items()):
                if share is not None and share.is_released():
                    yield each, op

    def release(self, block: int, op: int) -> None:
        del self.exports[block].held_by[op]

    def take_over(self, block: int, cause: Event) -> bool:
        """The program has dropped a storage. False if it is the allocator's to free."""
        if block in self.received:
            del self.received[block]
            self._log.emit(SharedClosed(block), cause)
            return True
        if block not in self.exports:
            return False
        self.sweep(cause)
        if holders := len(self.exports[block].held_by):
            self.limbo[block] = None
            self._log.emit(LimboEntered(block, holders), cause)
        else:
            self._free(block)
        if len(self.limbo) > _CROWDED_LIMBO and not self._was_crowded:
            self._was_crowded = True
            text = (
                f"Producer process tried to deallocate over {_CROWDED_LIMBO} memory blocks "
                "referred by consumer processes."
            )
            self._log.emit(Notice(text), cause)
        return True

    def sweep(self, cause: Event) -> None:
        for block in [block for block in self.limbo if not self.exports[block].held_by]:
            del self.limbo[block]
            self._log.emit(LimboLeft(block), cause)
            self._free(block)

    def at_exit(self, cause: Event) -> None:
        self.sweep(cause)
        if any(export.held_by for export in self.exports.values()):
            text = "Producer process has been terminated before all shared NPU tensors released."
            self._log.emit(Notice(text), cause)

    def _free(self, block: int) -> None:
        export = self.exports.pop(block)
        export.allocator.free(block)
        export.on_freed()
