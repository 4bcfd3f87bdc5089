"""Which of torch's overloads each row of the op table applies to, and in what way."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload

from npu_async.ops.row import Row, Runs
from npu_async.ops.table import ROWS, row_of

_BELOW_AUTOGRAD = (
    DispatchKey.CompositeExplicitAutograd,
    DispatchKey.CompositeExplicitAutogradNonFunctional,
)


def overloads_of(row: Row) -> list[OpOverload]:
    """Return the overloads that a row stands for, as far as this version of torch has them."""
    found = []
    for name in (row.op_name, f"{row.op_name}_"):
        if (packet := getattr(torch.ops.aten, name, None)) is not None:
            found += [getattr(packet, overload) for overload in packet.overloads()]
    return [
        op for op in found if torch._C._dispatch_has_kernel(op.name()) and row_of(op.name()) is row
    ]


@functools.cache
def composed_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """Return the function that computes this overload from other ops, if its row has one."""
    row = row_of(op.name())
    return row.composed if op._overloadname == row.overload else None


def composed_ops() -> Iterator[tuple[OpOverload, Callable[..., Any]]]:
    """Yield each overload that has a composed kernel, with that kernel."""
    for row in ROWS:
        if row.composed is not None:
            yield from ((op, row.composed) for op in overloads_of(row) if composed_kernel(op))


def ops_run_by_steps() -> Iterator[OpOverload]:
    """Yield each overload whose rules have to be applied above autograd."""
    for row in ROWS:
        if row.runs is Runs.BY_STEPS:
            yield from filter(runs_by_steps, overloads_of(row))


def allocating_ops() -> Iterator[OpOverload]:
    """Yield each overload that gives a new tensor, of the rows that allocate."""
    for row in ROWS:
        if row.allocates and not row.is_a_copy_in_place:
            yield from (op for op in overloads_of(row) if not op._schema.is_mutable)


def names_with_a_cpu_kernel() -> set[str]:
    """Return the names of torch's overloads that the device runs as one kernel of the CPU."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    names = {name for name in registered if name.startswith("aten::")}
    for row in ROWS:
        if row.runs is Runs.WHOLE:
            names |= {op.name() for op in overloads_of(row) if _is_composite_below_autograd(op)}
    return names


def names_of_one_kernel() -> list[str]:
    """Return the names of the overloads that run as other ops here, but not on hardware."""
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    return sorted(
        {name for name in names if row_of(name).is_one_kernel} - names_with_a_cpu_kernel()
    )


@functools.cache
def runs_by_steps(op: OpOverload) -> bool:
    """Return whether it is one of the overloads that a row's `Runs.BY_STEPS` applies to."""
    is_composite = op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)
    has_steps = is_composite or composed_kernel(op) is not None
    return row_of(op.name()).runs is Runs.BY_STEPS and has_steps


def _is_composite_below_autograd(op: OpOverload) -> bool:
    return any(map(op.has_kernel_for_dispatch_key, _BELOW_AUTOGRAD))
