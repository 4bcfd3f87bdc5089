"""The counters behind `memory_stats()`."""

from collections import OrderedDict, defaultdict
from dataclasses import asdict, dataclass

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


@dataclass(slots=True)
class _Stat:
    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0


class MemoryStats:
    def __init__(self) -> None:
        self._stats: defaultdict[tuple[str, str], _Stat] = defaultdict(_Stat)
        self.counts = dict.fromkeys(_SCALARS, 0)

    def change(self, name: str, small: bool, amount: int) -> None:
        for pool in ("all", "small_pool" if small else "large_pool"):
            stat = self._stats[name, pool]
            stat.current += amount
            if amount > 0:
                stat.allocated += amount
                stat.peak = max(stat.peak, stat.current)
            else:
                stat.freed -= amount

    def change_blocks(self, name: str, bytes_name: str, small: bool, nbytes: int) -> None:
        """One block more, or with a negative size one fewer."""
        self.change(name, small, 1 if nbytes > 0 else -1)
        self.change(bytes_name, small, nbytes)

    def current(self, name: str) -> int:
        return self._stats[name, "all"].current

    def reset_peaks(self) -> None:
        for stat in self._stats.values():
            stat.peak = stat.current

    def reset_totals(self) -> None:
        for stat in self._stats.values():
            stat.allocated = stat.freed = 0
        self.counts = dict.fromkeys(_SCALARS, 0)

    def flat(self) -> OrderedDict[str, int]:
        stats = {
            f"{name}.{pool}": self._stats[name, pool]
            for name in _POOLED
            for pool in ("all", "small_pool", "large_pool")
        }
        # Nothing is oversize while max_split_size is unlimited, which is -1.
        stats |= {"oversize_allocations": _Stat(), "oversize_segments": _Stat()}
        values = {
            f"{key}.{field}": value
            for key, stat in stats.items()
            for field, value in asdict(stat).items()
        }
        return OrderedDict(sorted({**values, **self.counts, "max_split_size": -1}.items()))
