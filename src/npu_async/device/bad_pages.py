"""The memory that has had an uncorrectable error, until the driver has repaired it."""

from collections.abc import Collection, Iterable

from npu_async.device.allocator import Allocator
from npu_async.device.blocks import Action, Block
from npu_async.device.driver_error import Range


class BadPages:
    """Knows which ops would meet one device's unrepaired pages, and so fault again."""

    __slots__ = ("_allocator", "_is_shared_by_all_ops")

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        # By range. A workspace, or the runtime's own memory, may serve any op.
        self._is_shared_by_all_ops: dict[Range, bool] = {}

    def __bool__(self) -> bool:
        return bool(self._is_shared_by_all_ops)

    def add(self, ranges: Iterable[Range]) -> None:
        allocator = self._allocator
        for span in ranges:
            is_shared = all(map(allocator.is_a_workspace, allocator.overlapping(span)))
            self._is_shared_by_all_ops[span] = is_shared
        if self and self._watch not in allocator.watchers:
            allocator.watchers.append(self._watch)

    def repair(self, ranges: Iterable[Range]) -> None:
        for span in ranges:
            self._is_shared_by_all_ops.pop(span, None)
        if not self and self._watch in self._allocator.watchers:
            self._allocator.watchers.remove(self._watch)

    def met_by(self, blocks: Collection[int | None] | None) -> tuple[Range, ...]:
        """Return the bad ranges that an op on these blocks meets. None stands for all of them."""
        live = self._allocator.live
        used = [live[id_] for id_ in (live if blocks is None else blocks) if id_ in live]
        return tuple(
            span
            for span, is_shared in self._is_shared_by_all_ops.items()
            if is_shared or any(block.overlaps(span) for block in used)
        )

    def _watch(self, action: Action, block: Block) -> None:
        """Forget the pages that go back to the driver, which does not hand a bad one out again."""
        if action in ("segment_free", "segment_unmap"):
            for span in list(filter(block.overlaps, self._is_shared_by_all_ops)):
                del self._is_shared_by_all_ops[span]
