"""Which of torch's ops have no kernel on hardware, and so fall back to the CPU or fail."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload

from npu_async.ops.row import base_name
from npu_async.ops.rows.kernels import LEFT_OUT, WITH_A_KERNEL

_MADE_OF_OTHER_OPS = (
    DispatchKey.CompositeImplicitAutograd,
    DispatchKey.CompositeExplicitAutograd,
    DispatchKey.CompositeExplicitAutogradNonFunctional,
)
_is_in_a_kernel = contextvars.ContextVar("npu_async own kernel", default=False)


@functools.cache
def falls_back(op: OpOverload) -> bool:
    """Return whether it is one of torch's own ops, and the dispatcher finds it no kernel."""
    name = op.name().removeprefix("aten::")
    if op.namespace != "aten" or is_only_torchs_choice(op):
        return False
    has_a_kernel = base_name(name) in WITH_A_KERNEL and name not in LEFT_OUT
    return not has_a_kernel and not is_made_of_other_ops(computing_overload(op))


def is_only_torchs_choice(op: OpOverload) -> bool:
    """Return whether a program on hardware does not meet the op, although it may do so here.

    torch chooses some only for CPU tensors, as those of the async API's launches are. It makes a
    tensor that stands for a gradient of zeros with no kernel of a device.
    """
    name = op._schema.name
    return "mkldnn" in name or "_for_cpu" in name or name == "aten::_efficientzerotensor"


def is_made_of_other_ops(op: OpOverload) -> bool:
    return any(map(op.has_kernel_for_dispatch_key, _MADE_OF_OTHER_OPS))


@functools.cache
def computing_overload(op: OpOverload) -> OpOverload:
    """Return the `out=` form, for an op that torch only makes results for and passes on to that."""
    passing_on = (DispatchKey.CPU, DispatchKey.CompositeExplicitAutogradNonFunctional)
    if op.namespace != "aten" or not all(map(op.has_kernel_for_dispatch_key, passing_on)):
        return op
    packet = getattr(torch.ops.aten, base_name(op.name()))
    for overload in (getattr(packet, name) for name in packet.overloads()):
        has_out = any(formal.is_out for formal in overload._schema.arguments)
        if has_out and _inputs_of(overload) == _inputs_of(op):
            return overload  # type: ignore[no-any-return]
    return op


def _inputs_of(op: OpOverload) -> list[str]:
    return [str(formal.type) for formal in op._schema.arguments if not formal.is_out]


def by_torchs_steps(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Run the C++ that makes an op of other ops. `decompose` may take a tracer's steps instead."""
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def own_kernel(name: str) -> Callable[..., Any]:
    """Return the steps of an overload that has a kernel on hardware, although a step has none."""
    base, _, overload = name.partition(".")

    def steps(*args: Any, **kwargs: Any) -> Any:
        op = getattr(getattr(torch.ops.aten, base), overload or "default")
        token = _is_in_a_kernel.set(True)
        try:
            return by_torchs_steps(op, *args, **kwargs)
        finally:
            _is_in_a_kernel.reset(token)

    return steps


def is_in_own_kernel() -> bool:
    """Return whether the current op is a step of one that `own_kernel` runs."""
    return _is_in_a_kernel.get()
