"""Lets torch's distributed checkpoints be saved and loaded by the real ranks of a folded job.

A played rank gives the coordinator an empty plan and no results, so each item that a real rank has
is written by a real one. The checkpoint then lacks the shards that only played ranks hold.
"""

import dataclasses
import functools
import math
import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from npu_async import patches
from npu_async.dropin import environment
from npu_async.settings.fold import Fold

_PACKAGE = "torch.distributed.checkpoint"


def leave_played_ranks_out(fold: Fold) -> None:
    """Patch the package once it is imported."""
    for target, decorate in (
        ("utils:_DistWrapper.gather_object", functools.partial(_gathering, fold)),
        ("utils:_DistWrapper.scatter_object", functools.partial(_scattering, fold)),
        ("default_planner:_validate_global_plan", _allowing_gaps),
    ):
        patches.wrap(f"{_PACKAGE}.{target}", decorate, lazily=True)


def _gathering(fold: Fold, gather: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(gather)
    def gather_from_real_ranks(wrapper: Any, object: Any) -> Any:
        if not wrapper.use_dist:
            return gather(wrapper, object)
        names = gather(wrapper, _put(object))
        if names is None:
            return None
        ranks = _ranks_of(wrapper)
        real = {
            rank: _take(name) for rank, name in zip(ranks, names, strict=True) if fold.is_real(rank)
        }
        return [
            real[rank] if rank == model else _emptied(real[model])
            for rank, model in zip(ranks, fold.models_in(ranks), strict=True)
        ]

    return gather_from_real_ranks


def _scattering(fold: Fold, scatter: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(scatter)
    def scatter_to_real_ranks(wrapper: Any, object_list: list[Any] | None) -> Any:
        if not wrapper.use_dist:
            return scatter(wrapper, object_list)
        names = None
        if wrapper.is_coordinator and object_list is not None:
            pairs = zip(_ranks_of(wrapper), object_list, strict=True)
            names = [_put(item) if fold.is_real(rank) else None for rank, item in pairs]
        return _take(scatter(wrapper, names))

    return scatter_to_real_ranks


def _allowing_gaps(validate: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the check of a plan. It is not shown the tensors that played ranks have shards of."""

    @functools.wraps(validate)
    def validate_chunks(global_plan: list[Any], metadata: Any) -> Any:
        entries = metadata.state_dict_metadata.items()
        whole = {name: entry for name, entry in entries if not _has_gaps(entry)}
        return validate(global_plan, dataclasses.replace(metadata, state_dict_metadata=whole))

    return validate_chunks


def _has_gaps(entry: Any) -> bool:
    if not hasattr(entry, "chunks"):
        return False
    return bool(sum(math.prod(chunk.sizes) for chunk in entry.chunks) < math.prod(entry.size))


def _ranks_of(wrapper: Any) -> list[int]:
    return dist.get_process_group_ranks(wrapper.group or dist.group.WORLD)


def _emptied(given: Any) -> Any:
    """Return what a rank with nothing to save or load gives, in place of its model's object."""
    if isinstance(given, list):
        return []
    if dataclasses.is_dataclass(given) and hasattr(given, "items"):
        plan: Any = given
        return dataclasses.replace(plan, items=[])
    return given


def _put(item: object) -> str:
    """Write an object to the job's folder, and return the name that travels in its place.

    Otherwise the coordinator would unpickle a whole plan for each played rank.
    """
    descriptor, path = tempfile.mkstemp(dir=os.environ[environment.TEMPORARY])
    with open(descriptor, "wb") as file:
        pickle.dump(item, file)
    return os.path.basename(path)


def _take(name: str) -> Any:
    path = Path(os.environ[environment.TEMPORARY], name)
    item = pickle.loads(path.read_bytes())
    path.unlink()
    return item
