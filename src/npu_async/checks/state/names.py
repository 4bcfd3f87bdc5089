"""Walks a program's modules, and finds the names that it has for its parameters."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from npu_async.compat import require_private

# These are read with defaults, for a module that is half built, so a new name would go unnoticed.
require_private(Module(), "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")


def own_shard(value: Any) -> Any:
    """Return a DTensor's local tensor, or else the value itself."""
    return value._local_tensor if hasattr(type(value), "placements") else value


def modules_in(root: Module, prefix: str = "") -> Iterator[tuple[str, Module]]:
    """Yield as `named_modules` does, but safely beside other threads and on a half-built module."""
    pending, seen = [(prefix, root)], set()
    while pending:
        name, module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield name, module
            children = tuple(vars(module).get("_modules", {}).items())
            pending += [
                (f"{name}{key}.", child) for key, child in children[::-1] if child is not None
            ]


def own_tensors(module: Module, field_name: str) -> list[tuple[str, Tensor]]:
    """Return a module's own "_parameters" or "_buffers", as `field_name` says, with their names."""
    items = tuple(vars(module).get(field_name, {}).items())
    return [(name, tensor) for name, tensor in items if tensor is not None]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in tuple(optimizer.param_groups) for tensor in tuple(group["params"])]


def roots_of(modules: Sequence[Module]) -> list[Module]:
    """Return the modules that are no other's child."""
    families = (vars(module).get("_modules", {}) for module in modules)
    children = {id(child) for family in families for child in tuple(family.values())}
    return [module for module in modules if id(module) not in children]


def parameter_names(roots: Iterable[Module], optimizers: Iterable[Optimizer]) -> dict[Tensor, str]:
    """Name each parameter as the outermost module does, and those that only optimizers have."""
    names: dict[Tensor, str] = {}
    for root in roots:
        for prefix, module in modules_in(root):
            for name, parameter in own_tensors(module, "_parameters"):
                names.setdefault(parameter, prefix + name)
    for optimizer in optimizers:
        unnamed = [tensor for tensor in parameters_of(optimizer) if tensor not in names]
        copies = _names_of_copies(names) if unnamed else {}
        for position, tensor in enumerate(unnamed):
            fallback = f"{type(optimizer).__name__}'s parameter {position} {list(tensor.shape)}"
            whole = tensor._base  # of a shard
            name_of_copy = copies.get(id(tensor), fallback)
            names[tensor] = name_of_copy if whole is None else names.get(whole, name_of_copy)
    return names


def _names_of_copies(names: dict[Tensor, str]) -> dict[int, str]:
    """Name, by id, the tensors that hang on parameters, as mixed precision's float32 copies do."""
    return {
        id(value): f"{name}.{attribute}"
        for parameter, name in names.items()
        for attribute, value in tuple(vars(parameter).items())
        if isinstance(value, Tensor)
    }
