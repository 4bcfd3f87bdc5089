"""Unsafe marks, and the check that makes ops refuse marked tensors."""

from collections.abc import Iterable

from npu_async.errors import ErrCode, Failure


class UnsafeMarks:
    """The blocks that a process has marked unsafe, over all its devices."""

    def __init__(self) -> None:
        self.check_enabled = False
        self._marked: dict[int | None, None] = {}  # an empty set is three times the size

    def is_safe(self, block: int | None) -> bool:
        return block not in self._marked

    def can_refuse(self) -> bool:
        """Return whether any op could be refused now."""
        return self.check_enabled and bool(self._marked)

    def mark(self, blocks: Iterable[int]) -> None:
        self._marked.update(dict.fromkeys(blocks))

    def mark_safe(self, block: int | None) -> None:
        self._marked.pop(block, None)

    def check(self, blocks: Iterable[int | None]) -> None:
        """Raise if the check is on and any of these blocks is marked."""
        if self.check_enabled and not all(map(self.is_safe, blocks)):
            text = "There is unsafe data in the input tensor."
            raise Failure(text, ErrCode.VALUE, reason="unsafe-data")
