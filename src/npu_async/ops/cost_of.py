"""Finds the cost of a call, in its op's row or its fused kernel's declaration, and its time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from npu_async.ops import costs, kernel, workspaces
from npu_async.ops.costs import Cost, CostCall, tensors_in
from npu_async.ops.fallbacks import falls_back
from npu_async.ops.table import row_of
from npu_async.ops.workspace_of import workspace_call
from npu_async.settings.chips import Chip
from npu_async.settings.limits import SECOND
from npu_async.settings.rates import RATES, Rates

_PASSES_OF_ADAM = 7  # It reads the weights, their gradient and two moments, and writes three.


class OpTime(NamedTuple):
    """What one call takes on hardware."""

    host_ns: int  # to issue it
    device_ns: int
    waits: bool  # the host then waits for its stream


def _on_device(values: object) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(values) if tensor.is_meta]


def cost_of(
    op: OpOverload, values: Sequence[Any], results: Sequence[Any], is_pinned: bool = False
) -> Cost:
    """Return the cost of a call that has been made. Meta tensors stand for those on the device."""
    if op.namespace == kernel.NAMESPACE:
        return kernel.named(op.name()).cost(_on_device(results), *values)
    row, schema = row_of(op.name()), op._schema
    given = list(zip(schema.arguments, values, strict=True))
    read = [
        value
        for formal, value in given
        if not (formal.is_out or (formal.is_write and row.overwrites))
    ]
    written = [value for formal, value in given if formal.is_write]
    returned = zip(schema.returns, results, strict=True)
    written += [result for formal, result in returned if formal.alias_info is None]
    for_copies = workspace_call(op, values, vector_cores=0)
    if row.workspace in workspaces.ONLY_FOR_COPIES:
        copied = row.workspace(for_copies)
    else:
        copied = workspaces.packing_factors(for_copies)
    call = CostCall(
        for_copies.arguments, _on_device(read), _on_device(written), copied, is_pinned=is_pinned
    )
    # An op of another library has no kernel for the device either.
    cost = costs.on_the_cpu(call) if falls_back(op) or op.namespace != "aten" else row.cost(call)
    lists = [value for value in values if isinstance(value, list)]
    return cost._replace(listed=len(_on_device(lists)))


def device_ns(cost: Cost, chip: Chip, rates: Rates = RATES) -> float:
    """Return how long the device takes for that work."""
    least = rates.least_transfer_ns if cost.family == "transfer" else rates.least_kernel_ns
    seconds = cost.flops / (chip.peak_flops * rates.cube_efficiency)
    seconds += cost.nbytes / (chip.memory_bytes_per_second * rates.memory_efficiency)
    seconds += cost.host_bytes / chip.host_bytes_per_second
    return cost.kernels * least + seconds * SECOND


def host_ns(op: OpOverload, cost: Cost, rates: Rates = RATES) -> int:
    """Return how long the host takes to issue a call, with its share of the program's Python."""
    is_a_layer = cost.flops > 0 or op.namespace == kernel.NAMESPACE
    for_an_issue = rates.host_ns_for_a_layer if is_a_layer else rates.host_ns_for_an_op
    return cost.issues * for_an_issue + cost.listed * rates.host_ns_for_a_listed_tensor


def host_step_ns(nbytes: int, rates: Rates = RATES) -> int:
    """Return how long the host takes to update parameters of so many bytes, as Adam does."""
    return round(_PASSES_OF_ADAM * nbytes / rates.host_memory_bytes_per_second * SECOND)
