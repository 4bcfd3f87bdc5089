"""Finds which of a program's tensors are weights, gradients and optimizer state.

It goes by what modules and optimizers refer to, so a view gives its role to a whole flat buffer.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from npu_async.checks.state.names import (
    modules_in,
    own_shard,
    own_tensors,
    parameter_names,
    parameters_of,
    roots_of,
)
from npu_async.events.memory import Role
from npu_async.runtime.training import named_tensors

ROLES_BY_LABEL: dict[str | None, Role] = {
    "param": "weights",
    "grad": "gradients",
    "optimizer": "optimizer",
    "step": "optimizer",
}
_MASTER = "master weights"
_CONTAINER_DEPTH = 2  # by parameter group, then by partition


class Found(NamedTuple):
    """A tensor that has a role."""

    tensor: Tensor
    role: Role
    name: str


def find_roles(
    modules: Sequence[Module], optimizers: Sequence[Optimizer], wrappers: Sequence[object] = ()
) -> Iterator[Found]:
    """Yield the tensors that have a role. If several share a block, the first has the best claim.

    `wrappers` are the objects that refer to the optimizers.
    """
    roots = roots_of(modules)
    for root in roots:
        for prefix, module in modules_in(root):
            yield from weights_of(module, prefix)
    for tensor, label, name in named_tensors(modules, optimizers, wrappers):
        if label != "param":
            yield Found(tensor, ROLES_BY_LABEL[label], name)
    names = parameter_names(roots, ())
    for optimizer in optimizers:
        for parameter in (*parameters_of(optimizer), *tuple(optimizer.state)):
            # A sharded parameter leaves its module while the gathered one stands in for it.
            if own_shard(parameter) is not parameter:
                yield from _found(parameter, "weights", names.get(parameter, "shards"))
            else:
                yield from _found(parameter, "optimizer", _MASTER)
    for parameter, name in names.items():
        for value in tuple(vars(parameter).values()):  # such as its shard, if it is itself empty
            yield from _found(value, "weights", name)
    for wrapper in (*optimizers, *wrappers):
        fields = wrapper if isinstance(wrapper, dict) else getattr(wrapper, "__dict__", {})
        if "__builtins__" not in fields:  # A script's globals refer to its optimizer too.
            yield from _float32_tensors(tuple(fields.items()))


def weights_of(module: Module, prefix: str = "") -> Iterator[Found]:
    """Yield a module's own parameters and buffers."""
    for field_name in ("_parameters", "_buffers"):
        for name, tensor in own_tensors(module, field_name):
            yield from _found(tensor, "weights", prefix + name)


def _float32_tensors(fields: Iterable[tuple[object, object]]) -> Iterator[Found]:
    """Yield what an optimizer or its wrapper keeps in full precision, as it does master weights."""
    pending = [(name, value, 0) for name, value in fields if isinstance(name, str)]
    for name, value, depth in pending:
        if isinstance(value, Tensor):
            if value.dtype is torch.float32 and value.is_leaf:
                yield from _found(value, "optimizer", name)
        elif isinstance(value, list | tuple) and depth < _CONTAINER_DEPTH:
            pending += [(name, item, depth + 1) for item in tuple(value)]


def _found(value: object, role: Role, name: str) -> Iterator[Found]:
    """Yield this rank's shard of a value, if that is a tensor that has been materialized."""
    local = own_shard(value)
    if isinstance(local, Tensor) and not torch.nn.parameter.is_lazy(local):
        yield Found(local, role, name)
