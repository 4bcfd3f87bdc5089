"""Finds the workspace of a call, in its op's row or in its fused kernel's declaration."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from npu_async.ops import kernel
from npu_async.ops.fallbacks import falls_back
from npu_async.ops.table import row_of
from npu_async.ops.workspaces import WorkspaceCall

# Smaller ones are left out, which spares each small op on a view two entries in the log.
_SMALLEST = 1 << 20


class OpWorkspace(NamedTuple):
    """The workspace that a call needs."""

    nbytes: int
    is_apart: bool  # it is outside the caching allocator, and kept for its stream's next op


def workspace_call(op: OpOverload, values: Sequence[Any], vector_cores: int) -> WorkspaceCall:
    """Describe a call of one of torch's ops."""
    formals, row = op._schema.arguments, row_of(op.name())
    arguments = {formal.name: value for formal, value in zip(formals, values, strict=True)}
    written = tuple(
        formal.name
        for formal in formals
        if formal.is_write and not formal.is_out and not row.overwrites
    )
    return WorkspaceCall(arguments, vector_cores, written, torch.Tag.pointwise in op.tags)


def workspace_bytes(op: OpOverload, values: Sequence[Any], vector_cores: int) -> int:
    """Return the size of a call's workspace. Meta tensors stand for those on the device."""
    row = row_of(op.name())
    if op.namespace == kernel.NAMESPACE:
        nbytes = kernel.named(op.name()).workspace_bytes(vector_cores, *values)
    elif op.namespace == "aten" and not falls_back(op):
        nbytes = row.workspace(workspace_call(op, values, vector_cores))
    else:
        return 0
    return nbytes if nbytes >= _SMALLEST else 0
