"""Runs an op as the other ops that torch makes it of."""

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload

_is_in_a_kernel = contextvars.ContextVar("npu_async own kernel", default=False)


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
