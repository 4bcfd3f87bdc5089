"""A process's models, optimizers and scalers, and which of them are its state."""

import itertools
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from npu_async.checks.state import parts
from npu_async.checks.state.names import (
    modules_in,
    own_tensors,
    parameter_names,
    parameters_of,
    roots_of,
)
from npu_async.checks.state.parts import OnHost, Part
from npu_async.checks.state.registry import Registry
from npu_async.checks.state.schedules import outlook_of

_REMEMBERED_WEIGHTS = 256


@dataclass(eq=False)
class Holder:
    """Stands for a model, whatever wraps it, an optimizer or a scaler.

    It outlives the object until the next step.
    """

    number: int  # also says when it was first seen
    anchor: weakref.ref[Any]  # the object, or a model's first module that has tensors
    is_a_model: bool
    parts: list[Part] = field(default_factory=list)  # as they were when the object died
    shapes: list[int] = field(default_factory=list)
    last_use: int | None = None  # a forward pass, a step or an update
    values: dict[tuple[str | None, int], int] = field(default_factory=dict)  # by part, as last read
    size: int = 0  # of a model, in modules


class HeldPart(NamedTuple):
    """Joins a part to its holder."""

    holder: Holder
    part: Part


class Holders:
    """Reads the state from the registry's objects, and keeps none alive. Any thread may read it."""

    def __init__(self, registry: Registry, on_host: OnHost) -> None:
        self.registry = registry
        self._on_host = on_host
        # With the scheduler's step and rates that each is for.
        self._outlooks: weakref.WeakKeyDictionary[LRScheduler, tuple[object, str]]
        self._outlooks = weakref.WeakKeyDictionary()
        self._holders: dict[int, Holder] = {}  # by the id of the anchor
        self._forwarded: set[int] = set()  # modules, since the last reading
        self._trained: set[int] = set()  # parameters, as of the last reading
        self._names: dict[int, str] = {}  # of those parameters, as their model may die first
        self._weights: deque[int] = deque(maxlen=_REMEMBERED_WEIGHTS)
        self._tick = itertools.count(1).__next__

    def note_forward(self, module: Module) -> None:
        self._forwarded.add(id(module))

    def note_step(self, optimizer: Optimizer | None) -> None:
        """Note a step. Training goes on, so what has died by now is not in the final state."""
        holders = tuple(self._holders.items())
        self._holders = {key: holder for key, holder in holders if holder.anchor() is not None}
        if optimizer is not None:
            self._holder_of(optimizer).last_use = self._tick()

    def note_death(self, dying: Module | Optimizer | GradScaler) -> None:
        """Keep a dying object's tensors, since the state often dies with the main function."""
        anchor = _anchor_of(dying) if isinstance(dying, Module) else dying
        holder = self._holders.get(id(anchor))
        if holder is None or holder.anchor() not in (anchor, None):
            return
        if isinstance(dying, Optimizer):
            names = parameter_names(roots_of(self.registry.modules), [dying])
            names |= {key: self._names[id(key)] for key in names if id(key) in self._names}
            others = self.registry.optimizers
            holder.parts = parts.parts_of_optimizer(dying, others, names, self._on_host)
        elif isinstance(dying, GradScaler):
            holder.parts = parts.parts_of_scaler(dying, self._on_host)
        elif _size_of(dying) >= holder.size:
            holder.parts = parts.parts_of_model(dying, self._trained, self._on_host)

    def read(self, with_the_dead: bool = False) -> list[HeldPart]:
        """Return every part as it is now, and those of the dead as they were last."""
        roots, optimizers = roots_of(self.registry.modules), self.registry.optimizers
        names = parameter_names(roots, optimizers)
        if optimizers or not with_the_dead:
            self._names = {id(parameter): name for parameter, name in names.items()}
            listed = (parameters_of(optimizer) for optimizer in optimizers)
            self._trained = set(map(id, itertools.chain.from_iterable(listed)))
        found: dict[Holder, list[Part]] = {}
        forwarded, self._forwarded = self._forwarded, set()
        for root in roots:
            if (anchor := _anchor_of(root)) is not None:
                holder = self._holder_of(anchor)
                found.setdefault(holder, []).extend(self._read_model(holder, root, forwarded))
        for optimizer in optimizers:
            own = parts.parts_of_optimizer(optimizer, optimizers, names, self._on_host)
            found[self._holder_of(optimizer)] = own + self._schedules(optimizer, own)
        for scaler in self.registry.scalers:
            if own := parts.parts_of_scaler(scaler, self._on_host):
                found[self._holder_of(scaler)] = own
        for holder, own in found.items():
            holder.shapes = sorted({part.shapes for part in own if part.kind != "schedule"})
        if with_the_dead:
            found = {holder: holder.parts for holder in self._holders.values()} | found
        return [HeldPart(holder, part) for holder, own in found.items() for part in own]

    def gradients(self) -> list[Tensor]:
        """Return the gradients of the models' parameters, in host memory."""
        names = parameter_names(roots_of(self.registry.modules), self.registry.optimizers)
        shards = (parts.local(parameter.grad) for parameter in names if parameter.is_leaf)
        return [self._on_host(shard) for shard in shards if shard is not None]

    def final_parameters(self) -> list[Tensor]:
        """Return the optimizers' parameters, which are all that a result of version 1 covers."""
        found = self.read(with_the_dead=True)
        return [
            tensor
            for holder, part in sorted(found, key=lambda held: held.holder.number)
            if part.kind == "weights" and not holder.is_a_model and self.is_needed(holder)
            for tensor in part.tensors.values()
        ]

    def note_value(self, holder: Holder, part: Part, contents: int) -> None:
        """Note a part's contents.

        A model that changes is in use, as an average is, unless it only copies another.
        """
        former = holder.values.get((part.kind, part.shapes), contents)
        holder.values[part.kind, part.shapes] = contents
        if (
            part.kind in ("buffers", "scaler")
            and former != contents
            and not self._has_twin(holder, part)
        ):
            holder.last_use = self._tick()  # as an average that counts its first update, a copy
        if part.kind != "weights" or contents in self._weights:
            return
        if holder.is_a_model and former != contents:
            holder.last_use = self._tick()
        if holder.last_use is not None or not holder.is_a_model:
            self._weights.append(contents)

    def is_needed(self, holder: Holder) -> bool:
        """Return whether it is state, and not a spare copy or one that was since built anew."""
        if holder.last_use is None and holder.is_a_model:
            return all(other.last_use is None for other in tuple(self._holders.values()))
        return not any(
            other.shapes == holder.shapes
            and other.is_a_model == holder.is_a_model
            and other.last_use is not None
            and other.number > (holder.last_use or holder.number)
            for other in tuple(self._holders.values())
        )

    def _has_twin(self, holder: Holder, part: Part) -> bool:
        """Return whether another model that is in use has such a part, which this one may copy."""
        others = (other for other in tuple(self._holders.values()) if other is not holder)
        in_use = (other for other in others if other.is_a_model and other.last_use is not None)
        return any((part.kind, part.shapes) in other.values for other in in_use)

    def _read_model(self, holder: Holder, root: Module, forwarded: set[int]) -> list[Part]:
        """Return a model's parts, and note it as used if any of it has run forward."""
        modules = [module for _, module in modules_in(root)]
        holder.size = _size_of(root)
        if any(id(module) in forwarded for module in modules):
            holder.last_use = self._tick()
        return parts.parts_of_model(root, self._trained, self._on_host)

    def _schedules(self, optimizer: Optimizer, own: list[Part]) -> list[Part]:
        """Return a part for each scheduler of the optimizer, whose own parts are `own`."""
        schedules = []
        for scheduler in self.registry.schedulers:
            fields = vars(scheduler)
            if own and fields.get("optimizer") is optimizer and "last_epoch" in fields:
                name = type(scheduler).__name__
                shapes, label = parts.digest((name, own[-1].shapes)), f"the schedule of {name}"
                outlook = self._outlook(scheduler, rates=own[-1].settings)
                schedules.append(Part("schedule", shapes, label, settings=outlook))
        return schedules

    def _outlook(self, scheduler: LRScheduler, rates: str) -> str:
        """Return what a scheduler has ahead, looking only once for each of its steps."""
        position, known = (scheduler.last_epoch, rates), self._outlooks.get(scheduler)
        if known is None or known[0] != position:
            known = self._outlooks[scheduler] = position, repr(outlook_of(scheduler))
        return known[1]

    def _holder_of(self, anchor: Module | Optimizer | GradScaler) -> Holder:
        holder = self._holders.get(id(anchor))
        if holder is None or holder.anchor() is not anchor:
            holder = Holder(self._tick(), weakref.ref(anchor), isinstance(anchor, Module))
            self._holders[id(anchor)] = holder
        return holder


def _with_tensors(root: Module) -> Iterator[Module]:
    """Yield the modules within `root` that have parameters or buffers of their own."""
    for _, module in modules_in(root):
        if own_tensors(module, "_parameters") or own_tensors(module, "_buffers"):
            yield module


def _anchor_of(root: Module) -> Module | None:
    """Return the module by which a model is known again, whatever is wrapped around it."""
    return next(_with_tensors(root), None)


def _size_of(root: Module) -> int:
    """Count the modules within `root` that have tensors of their own."""
    return sum(1 for _ in _with_tensors(root))
