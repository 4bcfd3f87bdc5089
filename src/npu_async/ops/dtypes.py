"""The floating types of fused operators."""

import torch
from torch import Tensor

from npu_async.ops.declare import need

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32)
INDICES = (torch.int32, torch.int64)


def need_dtypes(allowed: tuple[torch.dtype, ...], *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.dtype not in allowed:
            names = ", ".join(str(each).removeprefix("torch.") for each in allowed)
            need(False, f"it takes {' or '.join(names.rsplit(', ', 1))}, not {tensor.dtype}")


def need_floats(*tensors: Tensor | None) -> None:
    need_dtypes(FLOATS, *tensors)


def wide(tensor: Tensor) -> Tensor:
    """Kernels compute in float32, and round once at the end."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
