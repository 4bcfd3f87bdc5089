"""The floating types of fused operators."""

import torch
from torch import Tensor

from npu_async.ops.declare import need

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32)
INDICES = (torch.int32, torch.int64)


def need_dtypes(allowed: tuple[torch.dtype, ...], *tensors: Tensor | None) -> None:
    """Refuse any of the tensors whose dtype is not allowed."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype not in allowed:
            names = ", ".join(str(dtype).removeprefix("torch.") for dtype in allowed)
            need(False, f"it takes {' or '.join(names.rsplit(', ', 1))}, not {tensor.dtype}")


def need_floats(*tensors: Tensor | None) -> None:
    """Refuse any of the tensors that is not float16, bfloat16 or float32."""
    need_dtypes(FLOATS, *tensors)


def wide(tensor: Tensor) -> Tensor:
    """Return the tensor in float32 or wider. Kernels compute in that, and round once at the end."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
