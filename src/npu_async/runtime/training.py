"""Finds a training program's tensors and steps, for a fault's `target=` and `step=`."""

import sys
from collections.abc import Iterable, Iterator
from traceback import walk_stack
from typing import Any, NamedTuple

import torch

from npu_async.checks.state.names import own_shard, parameter_names, roots_of

_CONTAINER_DEPTH = 2  # by parameter group, then by partition


class Named(NamedTuple):
    """A tensor of a training program, with its label for `target=` and its name."""

    tensor: torch.Tensor
    label: str
    name: str

    def extent(self, storage_start: int = 0) -> "Extent":
        """Return where the tensor lies in its block, given where its storage starts there."""
        size = self.tensor.itemsize
        start = storage_start + int(self.tensor.storage_offset()) * size
        return Extent(start, start + self.tensor.numel() * size, self.name)


class Extent(NamedTuple):
    """A tensor's bytes within its block."""

    start: int
    end: int
    name: str


Located = tuple[int, str, Extent]  # a block, a label, and where in the block


def named_tensors(
    modules: Iterable[torch.nn.Module],
    optimizers: Iterable[torch.optim.Optimizer],
    wrappers: Iterable[object] = (),
) -> Iterator[Named]:
    """Yield each parameter, gradient and piece of optimizer state.

    This may run beside the program's threads, so it only copies containers and reads attributes.
    """
    modules, optimizers = list(modules), list(optimizers)
    names = parameter_names(roots_of(modules), optimizers)
    for parameter, name in names.items():
        yield from _named(parameter, "param", name)
        if parameter.is_leaf:
            yield from _named(parameter.grad, "grad", f"{name}.grad")
        yield from _gradient_buffers(parameter, name)
    yield from optimizer_state(optimizers, names)
    for holder in (*optimizers, *wrappers, *modules):
        yield from _gradient_buffers(
            holder, "optimizer" if isinstance(holder, dict) else type(holder).__name__
        )


def optimizer_state(
    optimizers: Iterable[torch.optim.Optimizer], names: dict[torch.Tensor, str]
) -> Iterator[Named]:
    """Yield each tensor of the optimizers' state.

    A scalar is a step count, which hardware keeps on the host, out of a fault's reach.
    """
    for optimizer in optimizers:
        for parameter, state in tuple(optimizer.state.items()):
            if not isinstance(state, dict):
                continue
            for key, value in tuple(state.items()):
                label = "optimizer" if getattr(value, "ndim", 0) else "step"
                yield from _named(value, label, f"{names.get(parameter, 'state')}.{key}")


def is_inner_step() -> bool:
    """Return whether this optimizer's step runs within another's, and so does not count.

    Call it straight from a step's hook, since it looks at the frame that has called the hook.
    """
    stepping = sys._getframe(2)
    return any(frame.f_code is stepping.f_code for frame, _ in walk_stack(stepping.f_back))


def name_at(extents: list[Extent], offset: int, nbytes: int) -> str | None:
    """Return the name of the tensor that has the most of these bytes, or else the nearest."""

    def overlap(extent: Extent) -> int:
        return min(extent.end, offset + nbytes) - max(extent.start, offset)

    return max(extents, key=overlap).name if extents else None


def _gradient_buffers(holder: object, name: str) -> Iterator[Named]:
    """Yield the gradients that frameworks keep outside `.grad`, as in `main_grad`."""
    attributes = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    pending = [
        (f"{name}.{attribute}", value, 0)
        for attribute, value in tuple(attributes.items())
        if isinstance(attribute, str) and "grad" in attribute
    ]
    for path, value, depth in pending:
        if isinstance(value, torch.Tensor) and value.numel() > 1:  # not a norm or a scale
            yield from _named(value, "grad", path)
        elif isinstance(value, list | tuple | dict) and depth < _CONTAINER_DEPTH:
            items = enumerate(tuple(value.values() if isinstance(value, dict) else value))
            pending += [(f"{path}[{index}]", item, depth + 1) for index, item in items]


def _named(value: Any, label: str, name: str) -> Iterator[Named]:
    """Yield this rank's shard of a value, if that is a tensor that has been materialized."""
    local = own_shard(value)
    if isinstance(local, torch.Tensor) and not torch.nn.parameter.is_lazy(local):
        yield Named(local, label, name)
