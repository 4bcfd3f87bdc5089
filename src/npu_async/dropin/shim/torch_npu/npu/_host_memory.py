"""The statistics of pinned memory."""

from collections import OrderedDict
from typing import Any

from npu_async.dropin.native.load import native


def host_memory_stats_as_nested_dict() -> dict[str, Any]:
    """Return the counts of blocks and bytes. Pinning takes no emulated time, so times are 0."""
    stats: dict[str, Any] = native.pinned_counts()
    for call, total in (("alloc", "allocated"), ("free", "freed")):
        stats[f"num_host_{call}"] = count = stats["allocations"][total]
        stats[f"host_{call}_time"] = {"total": 0, "max": 0, "min": 0, "count": count, "avg": 0}
    return stats


def host_memory_stats() -> OrderedDict[str, int]:
    flat = {}
    for name, value in host_memory_stats_as_nested_dict().items():
        if isinstance(value, dict):
            flat.update({f"{name}.{field}": number for field, number in value.items()})
        else:
            flat[name] = value
    return OrderedDict(sorted(flat.items()))


def host_empty_cache() -> None:
    native.empty_pinned_cache()


def reset_peak_host_memory_stats() -> None:
    native.reset_pinned_peaks()


def reset_accumulated_host_memory_stats() -> None:
    native.reset_pinned_totals()
