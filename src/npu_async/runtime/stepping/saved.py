"""Adds up what one rank holds of a checkpoint: weights, and optimizer state wherever it lies."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from npu_async.checks.state.names import modules_in, own_shard, own_tensors, parameters_of
from npu_async.events.training import Ranks, SavedState
from npu_async.runtime.stepping.batches import dense_tensors_in


def saved_state(
    models: Sequence[Module],
    all_modules: Sequence[Module],
    optimizers: Sequence[Optimizer],
    split_over: Ranks,
) -> SavedState:
    """Return this rank's state. `models` are the outermost modules that have run in training.

    Other modules count only for what an optimizer has of them, since a program may keep a teacher,
    or the whole model of which its stage is a part. `split_over` is its tensor-parallel group.
    """
    updated = _updated_by(optimizers)
    members = {id(module): (path, module) for model in models for path, module in modules_in(model)}
    names = {
        parameter: path + name
        for path, module in members.values()
        for name, parameter in own_tensors(module, "_parameters")
    }
    for module in all_modules:
        for name, parameter in own_tensors(module, "_parameters"):
            if parameter in updated:
                names.setdefault(parameter, name)
    if not names:  # The model is a plain function.
        names = dict.fromkeys(updated, "")
    held = {parameter: _held(parameter) for parameter in names if _is_material(parameter)}
    storages = set(map(_storage_of, held.values()))
    masters = [
        tensor for tensor in updated if tensor not in held and _storage_of(tensor) not in storages
    ]
    if not any(parameter.requires_grad for parameter in held):
        held, masters = held | {tensor: tensor for tensor in masters}, []
    trained = [tensor for parameter, tensor in held.items() if parameter.requires_grad]
    states = (tuple(optimizer.state.values()) for optimizer in optimizers)
    unsplit, maybe_unsplit = _unsplit_shares(held, names, split_over)
    return SavedState(
        trained_elements=round(sum(map(_elements, trained))),
        trained_bytes=_nbytes(trained),
        frozen_bytes=_nbytes(held.values()) - _nbytes(trained),
        buffer_bytes=_nbytes(_saved_buffers(module for _, module in members.values())),
        updated_elements=round(sum(map(_elements, updated))),
        optimizer_bytes=_nbytes((*masters, *dense_tensors_in(tuple(states)))),
        split_among=max(1, len(split_over)),
        unsplit_share=unsplit,
        maybe_unsplit_share=maybe_unsplit,
    )


def _updated_by(optimizers: Sequence[Optimizer]) -> set[Tensor]:
    """Return the tensors that have state, or with stateless optimizers all that are trained.

    A wrapper may list every parameter, while the optimizer within it has only this rank's.
    """
    with_state = {
        parameter
        for optimizer in optimizers
        for parameter, state in tuple(optimizer.state.items())
        if isinstance(parameter, Tensor) and next(dense_tensors_in(state), None) is not None
    }
    innermost = (optimizer for optimizer in optimizers if not _wraps_another(optimizer))
    listed = (parameter for optimizer in innermost for parameter in parameters_of(optimizer))
    return with_state or {
        parameter for parameter in listed if parameter.requires_grad or parameter._base is not None
    }


def _wraps_another(optimizer: Optimizer) -> bool:
    return any(isinstance(value, Optimizer) for value in tuple(vars(optimizer).values()))


def _is_material(parameter: Tensor) -> bool:
    return not (torch.nn.parameter.is_lazy(parameter) or parameter.is_meta)


def _held(parameter: Tensor) -> Tensor:
    """Return the parameter, or if it is empty between passes, the shard that hangs on it."""
    if parameter.numel():
        return parameter
    attached = (value for value in tuple(vars(parameter).values()) if isinstance(value, Tensor))
    return next(attached, parameter)


def _storage_of(tensor: Tensor) -> int:
    local = own_shard(tensor)
    return int(local.untyped_storage()._cdata) if local.layout is torch.strided else id(local)


def _saved_buffers(modules: Iterable[Module]) -> Iterator[Tensor]:
    for module in modules:
        unsaved = vars(module).get("_non_persistent_buffers_set", ())
        for name, buffer in own_tensors(module, "_buffers"):
            if name not in unsaved and _is_material(buffer):
                yield buffer


def _sharded_dimensions(tensor: Any) -> list[int]:
    """Return the dimensions of a DTensor's mesh along which it is cut, and none for any other."""
    if own_shard(tensor) is tensor:
        return []
    placements = enumerate(tensor.placements)
    return [index for index, how in placements if not (how.is_replicate() or how.is_partial())]


def _elements(tensor: Any) -> float:
    """Return this rank's elements. Of a DTensor they are an even share, as any rank's are."""
    shards = math.prod(tensor.device_mesh.size(index) for index in _sharded_dimensions(tensor))
    return float(tensor.numel() / shards)


def _nbytes(tensors: Iterable[Tensor]) -> int:
    return round(sum(_elements(tensor) * tensor.itemsize for tensor in set(tensors)))


def _unsplit_shares(
    held: dict[Tensor, Tensor], names: dict[Tensor, str], group: Ranks
) -> tuple[float, float]:
    """Return the shares of the weights that each rank of the group has whole, and may have whole.

    DTensors say how they are cut. Other code marks the parameters that it has cut, or else nothing
    tells. Experts are cut in another way, and their gradients show who has copies.
    """
    total = sum(map(_elements, held.values()))
    if not group or not total:
        return 0.0, 0.0
    placed = {parameter for parameter in held if _is_cut_over(parameter, group)}
    others = [
        tensor
        for parameter, tensor in held.items()
        if not (
            parameter in placed or _is_marked(parameter) or _is_expert(names.get(parameter, ""))
        )
    ]
    share = sum(map(_elements, others)) / total
    return (share, 0.0) if placed else (0.0, share)


def _is_cut_over(tensor: Any, group: Ranks) -> bool:
    groups = (tensor.device_mesh.get_group(index) for index in _sharded_dimensions(tensor))
    members = map(torch.distributed.get_process_group_ranks, groups)
    return any(set(group) <= set(ranks) for ranks in members)


def _is_marked(parameter: Tensor) -> bool:
    marks = tuple(vars(parameter).items())
    return any("model_parallel" in name and value is True for name, value in marks)


def _is_expert(name: str) -> bool:
    return "experts" in name.split(".")
