"""Which of torch's ops have no kernel on hardware, and so fall back to the CPU or fail."""

import functools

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
