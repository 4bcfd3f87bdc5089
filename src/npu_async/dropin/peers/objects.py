"""Lets a folded job gather objects that, from all ranks together, are too large to have values.

The collectives stay as they are, with their memory and time. Each real rank also leaves its object
in the job's folder, where it is read if the gathered bytes are absent.
"""

import functools
import inspect
import os
import pickle
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from npu_async import patches
from npu_async.dropin import environment
from npu_async.dropin.shapes.storages import values_of
from npu_async.ops.values import Values
from npu_async.settings.fold import Fold

_C10D = "torch.distributed.distributed_c10d"


class _Gathering(threading.local):
    files: Iterator[Path] | None = None  # of the objects that this thread has yet to unpickle


class GatheredObjects:
    """Wraps torch's two gathers of objects, and the function by which they read each one."""

    def __init__(self, fold: Fold) -> None:
        self._fold = fold
        self._gathering = _Gathering()
        self._calls = Counter[str]()  # by group

    def install(self) -> None:
        for name in ("all_gather_object", "gather_object"):
            patches.wrap(f"{_C10D}:{name}", self._leaving_a_copy, everywhere=True)
        patches.wrap(f"{_C10D}:_tensor_to_object", self._reading_the_copy)

    def _leaving_a_copy(self, gather: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(gather)

        @functools.wraps(gather)
        def leave_and_gather(*args: Any, **options: Any) -> Any:
            given = signature.bind(*args, **options).arguments
            group = given.get("group") or dist.group.WORLD
            if not isinstance(group, dist.ProcessGroup) or group.size() == 1:
                return gather(*args, **options)
            # All ranks meet in each gather, so none can be two calls ahead of one that reads.
            self._calls[group.group_name] += 1
            name = f"objects-{group.group_name}-{self._calls[group.group_name] % 2}"
            folder = Path(os.environ[environment.TEMPORARY])
            (folder / f"{name}-{dist.get_rank()}").write_bytes(pickle.dumps(given["obj"]))
            models = self._fold.models_in(dist.get_process_group_ranks(group))
            self._gathering.files = (folder / f"{name}-{model}" for model in models)
            try:
                return gather(*args, **options)
            finally:
                self._gathering.files = None

        return leave_and_gather

    def _reading_the_copy(self, unpickle: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(unpickle)
        def read(tensor: Tensor, *args: Any) -> Any:
            file = next(self._gathering.files) if self._gathering.files else None
            if file is not None and values_of(tensor) is not Values.KNOWN:
                return pickle.loads(file.read_bytes())
            return unpickle(tensor, *args)

        return read
