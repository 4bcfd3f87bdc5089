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


class MemoryStats:
    def __init__(self) -> None:
        self._values = array("q", [0]) * (len(_FIELDS) * len(_PLACES))
        self.counts: Counter[str] = Counter()

    def change(self, name: str, small: bool, amount: int) -> None:
        values = self._values
        for pool in ("all", "small_pool" if small else "large_pool"):
            at = _PLACES[name, pool]
            values[at + _CURRENT] += amount
            if amount > 0:
                values[at + _ALLOCATED] += amount
                values[at + _PEAK] = max(values[at + _PEAK], values[at + _CURRENT])
            else:
                values[at + _FREED] -= amount

    def change_blocks(self, name: str, bytes_name: str, small: bool, nbytes: int) -> None:
        """One block more, or with a negative size one fewer."""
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
    if nbytes <= 1024:
        return f"{nbytes} bytes"
    unit, shift = (
        ("KiB", 10) if nbytes <= 1 << 20 else ("MiB", 20) if nbytes <= 1 << 30 else ("GiB", 30)
    )
    return f"{nbytes / (1 << shift):.2f} {unit}"
