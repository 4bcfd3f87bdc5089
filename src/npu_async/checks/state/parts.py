"""Divides what a model, an optimizer or a scaler holds into the parts that a recovery restores."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy
from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module
from torch.optim import Optimizer

from npu_async.checks.contents import Contents
from npu_async.checks.damage.marks import has_bytes
from npu_async.checks.state.names import modules_in, own_shard, own_tensors, parameters_of
from npu_async.checks.state.schedules import rounded
from npu_async.compat import require_private
from npu_async.events.checks import PartKind
from npu_async.hccl.buffers import as_bytes

# Gives a tensor's bytes in host memory, without copying them or keeping the device's block.
OnHost = Callable[[Tensor], Tensor]
Names = Mapping[Tensor, str]
UNKNOWN = -1  # the digest of a tensor that has no known values

# This is read with a default, for a scaler that is half built, so a new name would go unnoticed.
require_private(GradScaler("cpu"), "_growth_tracker")


@dataclass
class Entry:
    """Holds one parameter's share of an optimizer's state."""

    counters: dict[str, float] = field(default_factory=dict)  # the host's scalars, by key
    device_counters: dict[str, str] = field(default_factory=dict)  # the names of their tensors
    tensors: list[str] = field(default_factory=list)  # the names of the others


@dataclass
class Part:
    """Holds one part's tensors and settings, and the digest of shapes by which it is known."""

    kind: PartKind | None  # None for what no checkpoint holds, such as a cache
    shapes: int
    label: str
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by name, in host memory
    settings: str = ""  # all that is not a tensor
    entries: list[Entry] = field(default_factory=list)
    has_group_steps: bool = False  # an optimizer has counted steps in its groups
    # The digests of the tensors that are the host's own; None until they have been read.
    of_the_host: dict[str, int | None] = field(default_factory=dict)

    def add(self, name: str, shard: Tensor, on_host: OnHost) -> None:
        self.tensors[name] = on_host(shard)
        if shard.is_cpu:
            self.of_the_host[name] = None

    def digest_host_tensors(self, contents: Contents) -> None:
        """Digest the host's tensors now, since it changes them while the device catches up."""
        self.of_the_host = {
            name: digest_of_tensor(self.tensors[name], contents) for name in self.of_the_host
        }

    def digests(self, contents: Contents) -> dict[str, int]:
        """Return the digest of each tensor, by name."""
        return {
            name: self.of_the_host.get(name) or digest_of_tensor(tensor, contents)
            for name, tensor in self.tensors.items()
        }

    def unknown_tensors(self, digests: Mapping[str, int]) -> list[str]:
        """Return the names of the tensors that its value says nothing of.

        Counters and scales are read even if they follow from stand-ins, since copies keep them.
        """
        if self.kind == "scaler":
            return []
        counters = {name for entry in self.entries for name in entry.device_counters.values()}
        return [name for name in digests if digests[name] == UNKNOWN and name not in counters]


def digest(value: object) -> int:
    """Return a checksum of the value's `repr`, which is the same in every process."""
    return zlib.crc32(repr(value).encode())


def digest_of_tensor(tensor: Tensor, contents: Contents) -> int:
    """Return a checksum of the tensor's values, or `UNKNOWN`.

    Stand-ins are not read, since a right copy loses them on its way through a large buffer.
    """
    return _checksum(tensor) if contents.is_known(tensor) else UNKNOWN


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(as_bytes(tensor.resolve_conj().resolve_neg().reshape(-1)).numpy().data)


def value_of(part: Part, digests: Mapping[str, int]) -> int:
    """Return one digest for a whole part."""
    if part.kind == "scaler" and part.tensors:
        return digest(_scaler_settings(*(tensor.item() for tensor in part.tensors.values())))
    if part.kind == "scaler":
        return digest(part.settings)
    if part.kind != "optimizer":
        return digest((list(digests.values()), part.settings))
    entries = [
        (position, repr(counters) if counters else "", [digests[name] for name in entry.tensors])
        for position, entry, counters in _used_entries(part, digests)
    ]
    return digest((entries, part.settings if entries else ""))


def counts_of(part: Part, digests: Mapping[str, int]) -> int:
    """Return one digest for the greatest of each of an optimizer's scalars, such as its step."""
    greatest: dict[str, float] = {}
    if any(_used_entries(part, digests)):
        counters = sorted(
            counter for entry in part.entries for counter in _counters_of(entry, part)
        )
        greatest = {key: value for key, value in counters if value}
    return digest((greatest, part.settings if part.has_group_steps else ""))


def bytes_of(part: Part, digests: Mapping[str, int], contents: Contents) -> int:
    """Return one digest for all the bytes that a part's tensors have, stand-ins too."""
    stand_ins = {
        name: _checksum(tensor)
        for name, tensor in part.tensors.items()
        if digests[name] == UNKNOWN and not contents.is_absent(tensor)
    }
    return digest(list({**digests, **stand_ins}.values()))


def _used_entries(
    part: Part, digests: Mapping[str, int]
) -> Iterator[tuple[int, Entry, list[tuple[str, float]]]]:
    """Yield an optimizer's entries, each with its position and its scalars.

    An entry of zeros counts as none, since loading a checkpoint may create it.
    """
    for position, entry in enumerate(part.entries):
        counters = _counters_of(entry, part)
        names = entry.tensors
        has_values = any(digests[name] == UNKNOWN or part.tensors[name].any() for name in names)
        if has_values or (not names and any(value for _, value in counters)):
            yield position, entry, counters


def _counters_of(entry: Entry, part: Part) -> list[tuple[str, float]]:
    """Return an entry's scalars wherever they lie, since a load may move a step to the device."""
    on_device = {key: float(part.tensors[name]) for key, name in entry.device_counters.items()}
    return sorted((entry.counters | on_device).items())


def local(value: object) -> Tensor | None:
    """Return the tensor, or a DTensor's own shard, if it has bytes."""
    shard = own_shard(value)
    return shard if isinstance(shard, Tensor) and has_bytes(shard) else None


def parts_of_model(root: Module, trained: set[int], on_host: OnHost) -> list[Part]:
    """Return a model's weights, buffers and caches.

    The parameters whose ids are `trained` are left out, as their optimizer answers for them.
    """
    kinds: tuple[PartKind | None, ...] = ("weights", "buffers", None)
    found = {kind: Part(kind, 0, "") for kind in kinds}
    seen = set(trained)
    for prefix, module in modules_in(root):
        caches = vars(module).get("_non_persistent_buffers_set", ())
        for field_name in ("_parameters", "_buffers"):
            for name, tensor in own_tensors(module, field_name):
                if id(tensor) not in seen and (shard := local(tensor)) is not None:
                    seen.add(id(tensor))
                    kind: PartKind = "weights" if field_name == "_parameters" else "buffers"
                    found[None if name in caches else kind].add(prefix + name, shard, on_host)
    held = [part for part in found.values() if part.tensors]
    for part in held:
        part.shapes = _shapes_of(part.tensors.values())
        part.label = f"the {part.kind} of {type(root).__name__} {_first_and_count(part.tensors)}"
    return held


def parts_of_scaler(scaler: GradScaler, on_host: OnHost) -> list[Part]:
    """Return its scale with its count of steps since that changed, or nothing if it is off."""
    if "_growth_tracker" not in vars(scaler):
        return []
    part = Part("scaler", digest("scaler"), f"the scale of {type(scaler).__name__}")
    if scaler._scale is None or scaler._growth_tracker is None:  # until its first use
        scale = numpy.float32(scaler._init_scale).item()
        part.settings = _scaler_settings(scale, scaler._init_growth_tracker)
    else:
        part.add("the scaler's scale", scaler._scale, on_host)
        part.add("the scaler's count", scaler._growth_tracker, on_host)
    return [part]


def _scaler_settings(scale: float, steps: float) -> str:
    return f"{scale} for {steps} steps"


def parts_of_optimizer(
    optimizer: Optimizer, optimizers: Iterable[Optimizer], names: Names, on_host: OnHost
) -> list[Part]:
    """Return an optimizer's parameters, its state and its learning rates.

    If the program's `optimizers` have another of its class, the labels tell them apart.
    """
    weights, state = Part("weights", 0, ""), Part("optimizer", 0, "")
    keys: dict[str, None] = {}
    # ZeRO takes its parameters out of the groups between steps, but they still key the state.
    listed = parameters_of(optimizer) or list(optimizer.state)
    for position, parameter in enumerate(listed):
        if (shard := local(parameter)) is None:
            continue
        name = names.get(parameter, f"parameter {position}")
        if name in weights.tensors:
            name += f" ({position})"
        weights.add(name, shard, on_host)
        entry = optimizer.state.get(parameter)
        items = (
            sorted(entry.items(), key=lambda item: str(item[0])) if isinstance(entry, dict) else []
        )
        keys |= dict.fromkeys(str(key) for key, _ in items)
        _add_entry(state, name, items, on_host)
    if not weights.tensors:
        return []
    owner = type(optimizer).__name__
    weights.shapes = _shapes_of(weights.tensors.values())
    weights.label = f"the weights {_first_and_count(weights.tensors)}"
    state.shapes = digest((owner, weights.shapes))
    alike = [other for other in optimizers if type(other) is type(optimizer)]
    if optimizer in alike and len(alike) > 1:
        first, *_ = weights.tensors
        owner += f" no. {alike.index(optimizer) + 1} of {len(alike)} (it steps {first})"
    state.label = f"the state of the optimizer {owner}" + (f" ({', '.join(keys)})" if keys else "")
    steps = rounded(group.get("step") for group in optimizer.param_groups)
    state.settings, state.has_group_steps = repr(steps), any(map(float, steps))
    rates = repr(rounded(group.get("lr") for group in optimizer.param_groups))
    return [
        weights,
        state,
        Part("lr", state.shapes, f"the learning rate of {owner}", settings=rates),
    ]


def positions_in_training(optimizer: Optimizer) -> set[int]:
    """Return the positions, among its weights, of those that have a gradient and a rate."""
    rated = [
        (parameter, any(map(float, rounded([group.get("lr")]))))
        for group in optimizer.param_groups
        for parameter in group["params"]
        if local(parameter) is not None
    ]
    return {
        position
        for position, (parameter, has_a_rate) in enumerate(rated)
        if has_a_rate and parameter.is_leaf and parameter.grad is not None
    }


def _add_entry(state: Part, name: str, items: list[tuple[Any, Any]], on_host: OnHost) -> None:
    """Add one parameter's state. A step count is read at once, as the host runs ahead."""
    entry = Entry()
    for key, value in items:
        shard = local(value)
        is_scalar = shard is not None and not shard.ndim and not shard.is_complex()
        if isinstance(value, int | float) or (is_scalar and value.is_cpu):
            entry.counters[str(key)] = float(value)
        elif shard is not None:
            state.add(f"{name}.{key}", shard, on_host)
            if is_scalar:
                entry.device_counters[str(key)] = f"{name}.{key}"
            else:
                entry.tensors.append(f"{name}.{key}")
    state.entries.append(entry)


def _shapes_of(tensors: Iterable[Tensor]) -> int:
    """Return a digest of the tensors' shapes and dtypes."""
    return digest([(tuple(tensor.shape), tensor.dtype) for tensor in tensors])


def _first_and_count(names: Mapping[str, object]) -> str:
    """Return a text such as "(0.weight and 3 more)"."""
    first, *others = names
    return f"({first} and {len(others)} more)" if others else f"({first})"
