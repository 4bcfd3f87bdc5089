"""Divides what a model or an optimizer holds into the parts that a recovery has to restore."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from npu_async.checks.damage.marks import has_bytes
from npu_async.checks.state.names import modules_in, own_shard, own_tensors, parameters_of
from npu_async.checks.state.schedules import rounded
from npu_async.events.checks import PartKind
from npu_async.hccl.transfer import as_bytes

# Gives a tensor's bytes in host memory, without copying them or keeping the device's block.
OnHost = Callable[[Tensor], Tensor]
Names = Mapping[Tensor, str]


@dataclass
class Part:
    kind: PartKind | None  # None for what no checkpoint holds, such as a cache
    shapes: int
    label: str
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by name, in host memory
    settings: str = ""  # all that is not a tensor
    # Each parameter's share of an optimizer's state: its counters, and the names of its tensors.
    entries: list[tuple[str, list[str]]] = field(default_factory=list)


def digest(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def digest_of_tensor(tensor: Tensor) -> int:
    return zlib.crc32(as_bytes(tensor.resolve_conj().resolve_neg().reshape(-1)).numpy().data)


def value_of(part: Part, digests: Mapping[str, int]) -> int:
    """An entry of zeros counts as none, since loading a checkpoint may create it."""
    if part.kind != "optimizer":
        return digest((list(digests.values()), part.settings))
    entries = [
        (position, counters, [digests[name] for name in names])
        for position, (counters, names) in enumerate(part.entries)
        if any(part.tensors[name].any() for name in names) or (counters and not names)
    ]
    return digest((entries, part.settings if entries else ""))


def local(value: object) -> Tensor | None:
    """The tensor, or a DTensor's own shard, if it has bytes."""
    shard = own_shard(value)
    return shard if isinstance(shard, Tensor) and has_bytes(shard) else None


def parts_of_model(root: Module, trained: set[int], on_host: OnHost) -> list[Part]:
    """Leaves out the parameters whose ids are `trained`, as their optimizer answers for them."""
    found: dict[PartKind | None, dict[str, Tensor]] = {"weights": {}, "buffers": {}, None: {}}
    seen = set(trained)
    for prefix, module in modules_in(root):
        caches = vars(module).get("_non_persistent_buffers_set", ())
        for field_name in ("_parameters", "_buffers"):
            for name, tensor in own_tensors(module, field_name):
                if id(tensor) not in seen and (shard := local(tensor)) is not None:
                    seen.add(id(tensor))
                    kind: PartKind = "weights" if field_name == "_parameters" else "buffers"
                    found[None if name in caches else kind][prefix + name] = on_host(shard)
    owner = type(root).__name__
    return [
        Part(kind, _shapes_of(tensors.values()), f"the {kind} of {owner} {_some(tensors)}", tensors)
        for kind, tensors in found.items()
        if tensors
    ]


def parts_of_optimizer(optimizer: Optimizer, names: Names, on_host: OnHost) -> list[Part]:
    """Its parameters, its state and its learning rates."""
    weights: dict[str, Tensor] = {}
    state = Part("optimizer", 0, "")
    keys: dict[str, None] = {}
    # ZeRO takes its parameters out of the groups between steps, but they still key the state.
    listed = parameters_of(optimizer) or list(optimizer.state)
    for position, parameter in enumerate(listed):
        if (shard := local(parameter)) is None:
            continue
        name = names.get(parameter, f"parameter {position}")
        name += f" ({position})" if name in weights else ""
        weights[name] = on_host(shard)
        entry = optimizer.state.get(parameter)
        items = (
            sorted(entry.items(), key=lambda item: str(item[0])) if isinstance(entry, dict) else []
        )
        keys |= dict.fromkeys(str(key) for key, _ in items)
        _add_entry(state, name, items, on_host)
    if not weights:
        return []
    owner = type(optimizer).__name__
    shapes = _shapes_of(weights.values())
    state.shapes = digest((owner, shapes))
    state.label = f"the state of the optimizer {owner}" + (f" ({', '.join(keys)})" if keys else "")
    state.settings = repr(rounded(group.get("step") for group in optimizer.param_groups))
    rates = repr(rounded(group.get("lr") for group in optimizer.param_groups))
    return [
        Part("weights", shapes, f"the weights {_some(weights)}", weights),
        state,
        Part("lr", state.shapes, f"the learning rate of {owner}", settings=rates),
    ]


def _add_entry(state: Part, name: str, items: list[tuple[Any, Any]], on_host: OnHost) -> None:
    """A step count is read at once, as the host runs ahead of the device."""
    counters, tensors = [], []
    for key, value in items:
        shard = local(value)
        if isinstance(value, int | float) or (
            shard is not None and shard.is_cpu and not shard.ndim
        ):
            counters.append((key, float(value)))
        elif shard is not None:
            state.tensors[f"{name}.{key}"] = on_host(shard)
            tensors.append(f"{name}.{key}")
    state.entries.append((repr(counters) if counters else "", tensors))


def _shapes_of(tensors: Iterable[Tensor]) -> int:
    return digest([(tuple(tensor.shape), tensor.dtype) for tensor in tensors])


def _some(names: Mapping[str, object]) -> str:
    first, *others = names
    return f"({first} and {len(others)} more)" if others else f"({first})"


def is_all_zeros(tensors: Iterable[Tensor]) -> bool:
    return not any(map(torch.any, tensors))
