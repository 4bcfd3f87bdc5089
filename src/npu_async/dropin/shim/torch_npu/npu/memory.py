"""The caching allocator's statistics and controls."""

import pickle
import sys
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from npu_async.device.memory_history import Recording
from npu_async.device.memory_stats import format_size
from npu_async.dropin.notes import note
from npu_async.dropin.process.state import state
from npu_async.events.graphs import PoolId
from npu_async.events.inputs import SetAllocatorSettings
from torch_npu._not_emulated import stand_ins
from torch_npu.npu._host_memory import (
    host_empty_cache,
    host_memory_stats,
    host_memory_stats_as_nested_dict,
    reset_accumulated_host_memory_stats,
    reset_peak_host_memory_stats,
)
from torch_npu.npu._pools import MemPool, NPUPluggableAllocator, use_mem_pool
from torch_npu.npu.streams import ExternalStream
from torch_npu.npu.utils import Device, StreamContext, _get_device_index
from torch_npu.utils._error_code import ErrCode, pta_error

__all__ = [
    "MemPool",
    "NPUPluggableAllocator",
    "caching_allocator_alloc",
    "caching_allocator_delete",
    "empty_cache",
    "empty_virt_addr_cache",
    "get_allocator_backend",
    "get_per_process_memory_fraction",
    "host_empty_cache",
    "host_memory_stats",
    "host_memory_stats_as_nested_dict",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "reset_accumulated_host_memory_stats",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_host_memory_stats",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
    "use_mem_pool",
]
__getattr__ = stand_ins(__name__)
_raw_blocks: dict[int, torch.Tensor] = {}  # by address


def _index(device: Device) -> int:
    """Return the index of a device that exists, or raise as torch_npu's memory calls do."""
    index = _get_device_index(device, optional=True)
    if not 0 <= index < state.device_count():
        raise RuntimeError(f"Invalid device argument {index}{pta_error(ErrCode.PARAM)}")
    return index


def _deprecated(old: str, new: str) -> None:
    """Warn the caller of `old` to use `new`."""
    warnings.warn(f"torch_npu.npu.{old} is deprecated; use {new}", FutureWarning, stacklevel=3)


def memory_stats(device: Device = None) -> OrderedDict[str, int]:
    return state.session().memory.stats(_index(device)) if state.is_initialized() else OrderedDict()


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in memory_stats(device).items():
        *path, field = key.split(".")
        level = nested
        for name in path:
            level = level.setdefault(name, {})
        level[field] = value
    return nested


def memory_allocated(device: Device = None) -> int:
    return memory_stats(device).get("allocated_bytes.all.current", 0)


def max_memory_allocated(device: Device = None) -> int:
    return memory_stats(device).get("allocated_bytes.all.peak", 0)


def memory_reserved(device: Device = None) -> int:
    return memory_stats(device).get("reserved_bytes.all.current", 0)


def max_memory_reserved(device: Device = None) -> int:
    return memory_stats(device).get("reserved_bytes.all.peak", 0)


def memory_cached(device: Device = None) -> int:
    _deprecated("memory_cached", "memory_reserved")
    return memory_reserved(device)


def max_memory_cached(device: Device = None) -> int:
    _deprecated("max_memory_cached", "max_memory_reserved")
    return max_memory_reserved(device)


def reset_peak_memory_stats(device: Device = None) -> None:
    state.session().memory.reset_peaks(_index(device))


def reset_max_memory_allocated(device: Device = None) -> None:
    _deprecated("reset_max_memory_allocated", "reset_peak_memory_stats")
    reset_peak_memory_stats(device)


def reset_max_memory_cached(device: Device = None) -> None:
    _deprecated("reset_max_memory_cached", "reset_peak_memory_stats")
    reset_peak_memory_stats(device)


def reset_accumulated_memory_stats(device: Device = None) -> None:
    state.session().memory.reset_accumulated_stats(_index(device))


def empty_cache() -> None:
    if state.is_initialized():
        state.session().memory.empty_cache()


def empty_virt_addr_cache() -> None:
    empty_cache()


def caching_allocator_alloc(size: int, device: Device = None, stream: Any = None) -> int:
    """Allocate raw bytes, which stay until they are deleted, and return their address."""
    index = _index(
        torch.device("npu", device.index) if isinstance(device, torch.device) else device
    )
    chosen = ExternalStream(stream, index) if isinstance(stream, int) else stream
    with StreamContext(chosen):
        memory = torch.empty(size, dtype=torch.uint8, device=torch.device("npu", index))
    _raw_blocks[memory.data_ptr()] = memory
    return memory.data_ptr()


def caching_allocator_delete(mem_ptr: int) -> None:
    if _raw_blocks.pop(mem_ptr, None) is None:
        raise RuntimeError(f"invalid device pointer: {mem_ptr:#x}{pta_error(ErrCode.PTR)}")


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    if not isinstance(fraction, float):
        text = "Invalid type for fraction argument, must be `float`"
        raise TypeError(text + pta_error(ErrCode.TYPE))
    if not 0 <= fraction <= 1:
        text = f"Invalid fraction value: {fraction}. Allowed range: 0~1"
        raise ValueError(text + pta_error(ErrCode.VALUE))
    state.session().memory.set_fraction(_index(device), fraction)


def get_per_process_memory_fraction(device: Device = None) -> float:
    return state.session().memory.fraction(_index(device))


def get_allocator_backend() -> str:
    return "native"


def memory_snapshot(mempool_id: PoolId | None = None) -> list[dict[str, Any]]:
    return state.session().holders.segments(mempool_id) if state.is_initialized() else []


def _snapshot(device: Device = None, augment_with_fx_traces: bool = False) -> dict[str, Any]:
    if state.is_initialized():
        return state.session().holders.snapshot(state.device_count())
    return {"segments": [], "device_traces": [[] for _ in range(state.device_count())]}


def _dump_snapshot(
    filename: str = "dump_snapshot.pickle", augment_with_fx_traces: bool = False
) -> None:
    Path(filename).write_bytes(pickle.dumps(_snapshot()))


def _record_memory_history(enabled: str | None = "all", *args: Any, **kwargs: Any) -> None:
    _record_memory_history_impl(enabled, *args, **kwargs)


def _record_memory_history_impl(
    enabled: str | None = "all",
    context: str | None = "all",
    stacks: str = "all",
    max_entries: int = sys.maxsize,
    device: Device = None,
) -> None:
    """Record the allocators' steps, and the Python stack of each allocation."""
    session = state.session()
    for value, choices, text in (
        (enabled, ("state", "all", None), "state to be 'state', 'all', or None"),
        (
            context,
            ("state", "alloc", "all", None),
            "context to be 'state', 'alloc', 'all', or None",
        ),
        (stacks, ("python", "all"), "stacks to be 'python', or 'all'"),
    ):
        if value is not None and not isinstance(value, str):
            raise TypeError(f"_record_memory_history: expected {text}, not {value!r}")
        if value not in choices:
            raise RuntimeError(f"expected {text}{pta_error(ErrCode.NOT_FOUND)}")
    if not isinstance(max_entries, int) or max_entries < 0:
        raise TypeError(f"_record_memory_history: max_entries must be a count, not {max_entries!r}")
    if enabled and context and (context == "all" or stacks == "all"):
        note("a memory snapshot has no C++ frames here, and no stacks of frees")
    recording = Recording(
        max_entries=min(max(max_entries, 1), sys.maxsize) if enabled == "all" else 1,
        has_block_frames=context is not None,
        has_entry_frames=context in ("alloc", "all"),
    )
    session.holders.record_history(recording if enabled else None)


def _set_allocator_settings(settings: str) -> None:
    state.session().call(SetAllocatorSettings(settings))


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    """Return the statistics as a table in the layout of torch's."""
    stats, fields = memory_stats(device), ("current", "peak", "allocated", "freed")
    ooms, retries = (stats.get(name, 0) for name in ("num_ooms", "num_alloc_retries"))
    lines = [
        "=" * 75,
        f"{'':18}PyTorch NPU memory summary, device ID {_index(device):<19}",
        "-" * 75,
        f"{'':12}NPU OOMs: {ooms:<13} | {'':7}npuMalloc retries: {retries:<11}",
        "=" * 75,
        "        Metric         | Cur Usage  | Peak Usage | Tot Alloc  | Tot Freed  ",
        "-" * 75,
    ]
    for key in stats:
        name, _, pool = key.removesuffix(".peak").partition(".")
        if key.endswith(".peak") and (pool in ("", "all") or not abbreviated):
            label = name if pool in ("", "all") else f"  from {pool}"
            counts = (stats[key.replace("peak", field)] for field in fields)
            cells = (
                format_size(count) if name.endswith("_bytes") else str(count) for count in counts
            )
            lines.append(f" {label:22}" + "".join(f"|{cell:>11} " for cell in cells))
    return "".join(f"|{line}|\n" for line in (*lines, "=" * 75))
