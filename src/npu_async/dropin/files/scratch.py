"""The limit on the disk space that a job's private files may take."""

import contextlib
import math
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from npu_async.dropin.descendants import descendants
from npu_async.errors import InputError

LIMIT = "NPU_ASYNC_SCRATCH_GIB"
_DEFAULT_GIB = 4
_GIB = 1 << 30
_BLOCK_BYTES = 512
_MEASURE_AGAIN = 5.0  # seconds; space that others free can hide what the job takes


class Scratch:
    """Watches the tree that takes a job's writes."""

    def __init__(self, tree: Path) -> None:
        self.tree = tree
        tree.mkdir()
        self._free = shutil.disk_usage(tree).free
        self.limit = min(_chosen_limit(), self._free // 2)
        self._most_used = 0
        self._measured_at = time.monotonic()

    @property
    def advice(self) -> str:
        return (
            f"the job's own files may take {self.limit / _GIB:.3g} GiB. To allow more, set {LIMIT}"
            ", with TMPDIR on a disk that has twice that free"
        )

    def is_full(self) -> bool:
        """Return whether the job's files take more than the limit.

        This is asked often, so it walks the tree only when the disk has lost enough for that.
        """
        free = shutil.disk_usage(self.tree.parent).free
        self._most_used += max(0, self._free - free)
        self._free = free
        if self._most_used > self.limit or time.monotonic() - self._measured_at > _MEASURE_AGAIN:
            self._most_used = self._used()
            self._measured_at = time.monotonic()
        return self._most_used > self.limit

    def _used(self) -> int:
        blocks = {}
        for path in (*self._named_files(), *self._open_files()):
            with contextlib.suppress(OSError):  # It has just gone.
                status = os.stat(path, follow_symlinks=path.startswith("/proc/"))
                blocks[status.st_ino] = status.st_blocks
        return sum(blocks.values()) * _BLOCK_BYTES

    def _named_files(self) -> Iterator[str]:
        for folder, _, names in os.walk(self.tree):
            yield folder
            yield from (os.path.join(folder, name) for name in names)

    def _open_files(self) -> Iterator[str]:
        """Yield the files in the tree that are open, since one with no name takes space too."""
        for process in descendants():
            with contextlib.suppress(OSError), os.scandir(f"/proc/{process.pid}/fd") as links:
                for link in links:
                    with contextlib.suppress(OSError):
                        if os.readlink(link).startswith(f"{self.tree}/"):
                            yield link.path


def _chosen_limit() -> int:
    text = os.environ.get(LIMIT) or str(_DEFAULT_GIB)
    with contextlib.suppress(ValueError):
        if 0 < float(text) * _GIB < math.inf:
            return math.ceil(float(text) * _GIB)
    raise InputError(f"{LIMIT} must be a number above 0, not {text!r}")
