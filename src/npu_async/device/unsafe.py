"""Unsafe marks, and the check that makes ops refuse marked tensors."""

from collections.abc import Iterable

from npu_async.errors import ErrCode, Failure


class UnsafeMarks:
    """The blocks that a process has marked unsafe, over all its devices."""

    def __init__(self) -> None:
        self.check_enabled = False
        self._marked: dict[int | None, None] = {}  # an empty set is three times the size

    @property
    def has_marks(self) -> bool:
        return bool(self._marked)

    def is_safe(self, block: int | None) -> bool:
        return block not in self._marked

    def can_refuse(self) -> bool:
        """Return whether any op could be refused now."""
        return self.check_enabled and bool(self._marked)

    def mark(self, blocks: Iterable[int]) -> None:
        """Mark the blocks of tensors. One with a negative id is a library's, and no op gets it."""
        self._marked.update({block: None for block in blocks if block >= 0})

    def mark_safe(self, block: int | None) -> None:
        self._marked.pop(block, None)

    def check(self, blocks: Iterable[int | None]) -> None:
        """Raise if the check is on and any of these blocks is marked."""
        if self.check_enabled and not all(map(self.is_safe, blocks)):
            text = "There is unsafe data in the input tensor."
            raise Failure(text, ErrCode.VALUE, reason="unsafe-data")
