"""The counters behind `memory_stats()`."""

from collections import Counter, OrderedDict

import numpy
from numpy.typing import NDArray

Figures = NDArray[numpy.int64]
# One step of a block: whether it is small, and the changes of the allocated, active and requested
# bytes, of the number of inactive split blocks and of their bytes.
Step = tuple[bool, int, int, int, int, int]
_STEP_LENGTH = 6
_MOST_NOTED = 1024 * _STEP_LENGTH

# A step changes these figures. The last two count blocks, by the signs of the first two.
_OF_A_STEP = (
    "allocated_bytes",
    "active_bytes",
    "requested_bytes",
    "inactive_split",
    "inactive_split_bytes",
    "allocation",
    "active",
)
_POOLED = (*_OF_A_STEP, "segment", "reserved_bytes")
_UNPOOLED = ("oversize_allocations", "oversize_segments")
_NAMES = (*_POOLED, *_UNPOOLED)
_SCALARS = (
    "num_alloc_retries",
    "num_ooms",
    "num_sync_all_streams",
    "num_device_alloc",
    "num_device_free",
    "num_oom_rejections",
)
_POOLS = ("all", "large_pool", "small_pool")
_FIELDS = ("current", "peak", "allocated", "freed")
_CURRENT, _PEAK, _ALLOCATED, _FREED = range(len(_FIELDS))


class MemoryStats:
    """Keeps the current value, peak and totals of each of an allocator's figures, by pool.

    Steps are only noted, and are added up many at a time when a figure is read.
    """

    def __init__(self, max_split_size: int) -> None:
        self.counts: Counter[str] = Counter()
        self._max_split_size = max_split_size
        self._values: Figures = numpy.zeros((len(_POOLS), len(_FIELDS), len(_NAMES)), numpy.int64)
        self._noted: list[int] = []

    def note(self, step: Step) -> None:
        self._noted += step
        if len(self._noted) >= _MOST_NOTED:
            self._add_up()

    def change(self, name: str, small: bool, amount: int) -> None:
        """Add `amount` to a figure that no step changes, in its pool and in the sum of all."""
        for pool in (0, 1 + small):
            values = self._values[pool, :, _NAMES.index(name)]
            values[_CURRENT] += amount
            values[_PEAK] = max(values[_PEAK], values[_CURRENT])
            values[_ALLOCATED if amount > 0 else _FREED] += abs(amount)

    def current(self, name: str) -> int:
        self._add_up()
        return int(self._values[0, _CURRENT, _NAMES.index(name)])

    def totals(self) -> Figures:
        """Return how much each figure has risen and fallen in all."""
        self._add_up()
        return self._values[:, _ALLOCATED:].copy()

    def repeat_since(self, totals: Figures, times: int) -> None:
        """Count all that has happened since the totals were read as happening again."""
        self._values[:, _ALLOCATED:] = self.totals() + times * (self.totals() - totals)

    def reset_peaks(self) -> None:
        self._add_up()
        self._values[:, _PEAK] = self._values[:, _CURRENT]

    def reset_totals(self) -> None:
        self._add_up()
        self._values[:, _ALLOCATED:] = 0
        self.counts.clear()

    def flat(self) -> OrderedDict[str, int]:
        """Return all figures under the dotted keys of `torch.npu.memory_stats`."""
        self._add_up()
        values = {name: self.counts[name] for name in _SCALARS}
        values["max_split_size"] = self._max_split_size
        for pool, fields in zip(_POOLS, self._values.tolist(), strict=True):
            for field, figures in zip(_FIELDS, fields, strict=True):
                for name, value in zip(_NAMES, figures, strict=True):
                    if name not in _UNPOOLED:
                        values[f"{name}.{pool}.{field}"] = value
                    elif pool == "all":
                        values[f"{name}.{field}"] = value
        return OrderedDict(sorted(values.items()))

    def _add_up(self) -> None:
        """Take the noted steps into the figures, in their order."""
        if not self._noted:
            return
        noted, self._noted = self._noted, []
        columns = numpy.fromiter(noted, numpy.int64, len(noted)).reshape(-1, _STEP_LENGTH).T
        changes = numpy.concatenate((columns[1:], numpy.sign(columns[1:3])))
        of_small = changes * columns[0]
        by_pool = numpy.stack((changes, changes - of_small, of_small))
        values, levels = self._values[:, :, : len(_OF_A_STEP)], by_pool.cumsum(axis=2)
        net, risen = levels[:, :, -1], numpy.maximum(by_pool, 0).sum(axis=2)
        values[:, _PEAK] = numpy.maximum(values[:, _PEAK], values[:, _CURRENT] + levels.max(axis=2))
        values[:, _CURRENT] += net
        values[:, _ALLOCATED] += risen
        values[:, _FREED] += risen - net


def format_size(nbytes: int) -> str:
    """Write a number of bytes as the allocator's error texts do."""
    if nbytes <= 1024:
        return f"{nbytes} bytes"
    if nbytes <= 1024**2:
        return f"{nbytes / 1024:.2f} KiB"
    if nbytes <= 1024**3:
        return f"{nbytes / 1024**2:.2f} MiB"
    return f"{nbytes / 1024**3:.2f} GiB"
