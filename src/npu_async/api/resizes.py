"""Learns whether the program has ever shrunk a storage, since until then no op can overrun one.

Checking each tensor's bounds from Python would make a launch's small ops half as slow again.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import UntypedStorage

from npu_async import patches

has_shrunk_a_storage = False


@functools.cache
def watch() -> None:
    """Begin to follow this process's calls of `resize_` on storages."""
    patches.wrap("torch:UntypedStorage.resize_", _watched)


def _watched(plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def resize_(self: UntypedStorage, size: int) -> Any:
        global has_shrunk_a_storage
        former = self.nbytes()
        resized = plain(self, size)
        has_shrunk_a_storage |= self.nbytes() < former
        return resized

    return resize_
