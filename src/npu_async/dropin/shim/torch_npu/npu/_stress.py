"""The device's test of itself."""

import functools
import os
import warnings
from typing import Any

import torch
import torch.distributed as dist

from torch_npu.npu._properties import mem_get_info
from torch_npu.npu.memory import empty_cache

_WORKSPACE = 10 << 30
_PASSED, _NOT_RUN = 0, 1


def stress_detect(detect_type: str = "aic") -> int:
    """Return 0, or 1 with a warning if the test cannot run. It finds no injected fault."""
    if detect_type not in ("aic", "hccs"):
        return _not_run("Detect_type should be `aic` or `hccs`.")
    if detect_type == "hccs":
        if not dist.is_initialized():
            return _not_run("torch.distributed should be initialized for p2p detection.")
        if not os.environ.keys() >= {"RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE"}:
            return _not_run("The variables 'RANK', 'LOCAL_WORLD_SIZE' or 'WORLD_SIZE' are not set.")
        group = _group_of_this_server()
        group._get_backend(torch.device("npu")).get_hccl_comm(group.rank())
    if mem_get_info()[0] < _WORKSPACE:
        empty_cache()
    if mem_get_info()[0] < _WORKSPACE:
        return _not_run("Stress detect failed, as the device has less than 10 GiB free.")
    return _PASSED


def _not_run(reason: str) -> int:
    warnings.warn(reason, stacklevel=3)
    return _NOT_RUN


@functools.cache
def _group_of_this_server() -> Any:
    """Make a group for each server, for which every rank has to call, and return this one's."""
    rank, size, local = (int(os.environ[key]) for key in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    groups = [dist.new_group(list(range(first, first + local))) for first in range(0, size, local)]
    return groups[rank // local]
