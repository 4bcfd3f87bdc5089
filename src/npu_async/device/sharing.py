"""The blocks that a process has shared with others, or received from them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from npu_async.device.allocator import Allocation, Allocator
from npu_async.errors import ErrCode, Failure
from npu_async.events import inputs
from npu_async.events.base import Event
from npu_async.events.derived import LimboEntered, LimboLeft, Notice, SharedClosed
from npu_async.events.rank_log import RankLog

_SHARES_WITH_AN_EVENT = 1000
_CROWDED_LIMBO = 1000


def bad_handle(why: str) -> Failure:
    """Return the failure of opening a handle to shared memory."""
    return Failure(f"Cannot open the NPU IPC handle: {why}", ErrCode.PARAM)


FREED = "it is stale, as its producer has freed the storage"
PRODUCER_GONE = "it is stale, as its producer has exited"
OTHER_SERVER = "its producer is on another server"


class Share(NamedTuple):
    """The callbacks by which one share reaches real memory. A replay has none."""

    is_released: Callable[[], bool]  # reads its counter
    on_ready: Callable[[], None]  # the producer's stream has written the data
    on_freed: Callable[[], None]


@dataclass(slots=True)
class _Export:
    """A block that this process has shared, and the shares that still hold it."""

    allocator: Allocator
    held_by: dict[int, Share | None] = field(default_factory=dict)  # by the share's `op`
    on_freed: Callable[[], None] = lambda: None


class Sharing:
    """Keeps a process's shared blocks alive for as long as another process holds them."""

    def __init__(self, log: RankLog) -> None:
        self.exports: dict[int, _Export] = {}  # by block
        self.limbo: dict[int, None] = {}  # those of them that the program has dropped
        self.received: dict[int, tuple[int, Allocation]] = {}  # with the index of its device
        self._awaited: dict[tuple[int, int], Callable[[], bool]] = {}  # the counters of those
        self._due: list[int] = []  # in limbo, although no one holds them any more
        self._shares_made = 0
        self._log = log
        self._was_crowded = False

    @property
    def has_events(self) -> bool:
        """Whether the next share gets an event. If not, its producer waits for the stream."""
        return self._shares_made < _SHARES_WITH_AN_EVENT

    def add(self, allocator: Allocator, block: int, op: int, share: Share | None) -> None:
        """Record one more share of a block."""
        export = self.exports.setdefault(block, _Export(allocator))
        export.held_by[op] = share
        if share is not None:
            export.on_freed = share.on_freed
        self._shares_made += 1

    def received_on(self, device: int) -> list[Allocation]:
        """Return the allocations of other processes that this one has opened on a device."""
        return [allocation for index, allocation in self.received.values() if index == device]

    def releases_before(self, call: inputs.Call, sweeps: bool) -> Iterator[inputs.ShareReleased]:
        """Yield an input for each released share whose counter this call would read.

        Other processes write the counters, so what a call finds in them has to be logged too.
        """
        match call:
            case inputs.ShareStorage(block=block) if block in self.exports:
                released = self._released_of(block)
            case inputs.Free(block) if block in self.exports:
                released = self._released_in_limbo() + self._released_of(block)
            case inputs.ProcessExit():
                released = [share for block in self.exports for share in self._released_of(block)]
            case _:
                is_read = sweeps or isinstance(call, inputs.IpcCollect)
                released = self._released_in_limbo() if is_read else []
        for held, op in released:
            device = self.exports[held].allocator.device_index
            yield inputs.ShareReleased(held, op, inside=call.inside, device=device)

    def _released_of(self, block: int) -> list[tuple[int, int]]:
        """Return the block and `op` of each of its shares whose counter is down."""
        shares = self.exports[block].held_by.items()
        return [(block, op) for op, share in shares if share is not None and share.is_released()]

    def _released_in_limbo(self) -> list[tuple[int, int]]:
        """Return the block and `op` of each share in limbo whose counter is down."""
        return [key for key, is_released in self._awaited.items() if is_released()]

    def release(self, block: int, op: int) -> None:
        """Forget a share. A block in limbo that no one holds is then freed by the next sweep."""
        held_by = self.exports[block].held_by
        del held_by[op]
        self._awaited.pop((block, op), None)
        if block in self.limbo and not held_by:
            self._due.append(block)

    def take_over(self, block: int, cause: Event) -> bool:
        """Deal with a storage that the program has dropped, if it is shared.

        Return False if it is not, and so is the allocator's to free.
        """
        if block in self.received:
            del self.received[block]
            self._log.emit(SharedClosed(block), cause)
            return True
        if block not in self.exports:
            return False
        self.sweep(cause)
        if held_by := self.exports[block].held_by:
            self.limbo[block] = None
            self._awaited |= {
                (block, op): share.is_released for op, share in held_by.items() if share
            }
            self._log.emit(LimboEntered(block, len(held_by)), cause)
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
        """Free the blocks in limbo that no one holds any more."""
        due, self._due = self._due, []
        for block in due:
            del self.limbo[block]
            self._log.emit(LimboLeft(block), cause)
            self._free(block)

    def at_exit(self, cause: Event) -> None:
        """Sweep, and log torch's warning if another process still holds a block."""
        self.sweep(cause)
        if any(export.held_by for export in self.exports.values()):
            text = "Producer process has been terminated before all shared NPU tensors released."
            self._log.emit(Notice(text), cause)

    def _free(self, block: int) -> None:
        export = self.exports.pop(block)
        export.allocator.free(block)
        export.on_freed()
