"""The counters behind `memory_stats()`."""

import itertools
from array import array
from collections import Counter, OrderedDict

_POOLED = (
    "allocation",
    "segment",
    "active",
    "inactive_split",
    "allocated_bytes",
    "reserved_bytes",
    "active_bytes",
    "inactive_split_bytes",
    "requested_bytes",
)
_SCALARS = (
    "num_alloc_retries",
    "num_ooms",
    "num_sync_all_streams",
    "num_device_alloc",
    "num_device_free",
    "num_oom_rejections",
)


_POOLS = ("all", "small_pool", "large_pool")
_FIELDS = ("current", "peak", "allocated", "freed")
_CURRENT, _PEAK, _ALLOCATED, _FREED = range(len(_FIELDS))
_PLACES = {
    key: len(_FIELDS) * number for number, key in enumerate(itertools.product(_POOLED, _POOLS))
}
# Where a change counts: by name, for a large block and for a small one.
_CHANGED = {
    name: [(_PLACES[name, "all"], _PLACES[name, pool]) for pool in ("large_pool", "small_pool")]
    for name in _POOLED
}


class MemoryStats:
    """Keeps the current value, peak and totals of each of an allocator's figures, by pool."""

    def __init__(self) -> None:
        self._values = array("q", [0]) * (len(_FIELDS) * len(_PLACES))
        self.counts: Counter[str] = Counter()

    def change(self, name: str, small: bool, amount: int) -> None:
        """Add `amount` to a figure, both in its pool and in the sum over all pools."""
        values = self._values
        for at in _CHANGED[name][small]:
            current = values[at + _CURRENT] = values[at + _CURRENT] + amount
            if amount < 0:
                values[at + _FREED] -= amount
                continue
            values[at + _ALLOCATED] += amount
            if current > values[at + _PEAK]:
                values[at + _PEAK] = current

    def change_blocks(self, name: str, bytes_name: str, small: bool, nbytes: int) -> None:
        """Count one block more and its bytes, or with a negative size one fewer."""
        self.change(name, small, 1 if nbytes > 0 else -1)
        self.change(bytes_name, small, nbytes)

    def current(self, name: str) -> int:
        return self._values[_PLACES[name, "all"] + _CURRENT]

    def reset_peaks(self) -> None:
        for at in _PLACES.values():
            self._values[at + _PEAK] = self._values[at + _CURRENT]

    def reset_totals(self) -> None:
        for at in _PLACES.values():
            self._values[at + _ALLOCATED] = self._values[at + _FREED] = 0
        self.counts.clear()

    def flat(self) -> OrderedDict[str, int]:
        """Return all figures under the dotted keys of `torch.npu.memory_stats`."""
        values = {
            f"{name}.{pool}.{field}": self._values[at + number]
            for (name, pool), at in _PLACES.items()
            for number, field in enumerate(_FIELDS)
        }
        # Nothing is oversize while max_split_size is unlimited, which is -1.
        for name in ("oversize_allocations", "oversize_segments"):
            values |= {f"{name}.{field}": 0 for field in _FIELDS}
        values |= {name: self.counts[name] for name in _SCALARS}
        return OrderedDict(sorted({**values, "max_split_size": -1}.items()))


def format_size(nbytes: int) -> str:
    """Write a number of bytes as the allocator's error texts do."""
    if nbytes <= 1024:
        return f"{nbytes} bytes"
    if nbytes <= 1024**2:
        return f"{nbytes / 1024:.2f} KiB"
    if nbytes <= 1024**3:
        return f"{nbytes / 1024**2:.2f} MiB"
    return f"{nbytes / 1024**3:.2f} GiB"
