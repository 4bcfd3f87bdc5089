"""Binds the calling thread to cores. Cores that this machine lacks are left out."""

import os
from typing import Any

from torch_npu.utils._error_code import ErrCode, pta_error

_ALL_CORES = os.sched_getaffinity(0)


def _set_thread_affinity(core_range: Any = None) -> None:
    """Bind the calling thread to one `[first, last]` range of cores, or to a list of them."""
    if core_range is None:
        return
    is_list = isinstance(core_range, list) and bool(core_range)
    ranges = core_range if is_list and isinstance(core_range[0], list) else [core_range]
    for pair in ranges:
        is_pair = isinstance(pair, list) and [type(core) for core in pair] == [int, int]
        if not is_pair or not 0 <= pair[0] <= pair[1]:
            raise ValueError(f"Invalid core range: {core_range}{pta_error(ErrCode.PARAM)}")
    cores = {core for core in _ALL_CORES if any(first <= core <= last for first, last in ranges)}
    os.sched_setaffinity(0, cores or _ALL_CORES)


def _reset_thread_affinity() -> None:
    os.sched_setaffinity(0, _ALL_CORES)
