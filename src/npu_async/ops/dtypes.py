"""The dtypes and shapes that fused operators take, and what they leave unwritten."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_async.ops.declare import need

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32)
INDICES = (torch.int32, torch.int64)
MOST_DIMENSIONS = 8
# Hardware leaves whatever the block held before. Zeros would hide a program that reads it, and NaN
# would break one that multiplies it by zero. This fits every dtype, and its square fits float16.
UNWRITTEN = 113


def need_dtypes(allowed: tuple[torch.dtype, ...], *tensors: Tensor | None) -> None:
    """Refuse any of the tensors whose dtype is not allowed."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype not in allowed:
            names = ", ".join(str(dtype).removeprefix("torch.") for dtype in allowed)
            text = f"it takes {' or '.join(names.rsplit(', ', 1))}, not {tensor.dtype}"
            need(False, f"{text}, for its tensor of shape {list(tensor.shape)}")


def need_floats(*tensors: Tensor | None) -> None:
    """Refuse any of the tensors that is not float16, bfloat16 or float32."""
    need_dtypes(FLOATS, *tensors)


def need_dims(name: str, tensor: Tensor, least: int, most: int = MOST_DIMENSIONS) -> None:
    """Refuse a tensor that has too few or too many dimensions."""
    wanted = least if least == most else f"{least} to {most}"
    text = f"{name} should have {wanted} dimensions, not {tensor.dim()}"
    need(least <= tensor.dim() <= most, text)


def need_shape(name: str, tensor: Tensor | None, *shapes: Sequence[int]) -> None:
    """Refuse a tensor that is given, and has none of these shapes."""
    if tensor is not None and not any(tuple(tensor.shape) == tuple(shape) for shape in shapes):
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        need(False, f"{name} should have the shape {wanted}, not {list(tensor.shape)}")


def unwritten_like(tensor: Tensor) -> Tensor:
    """Return a result that hardware allocates, but does not write."""
    return torch.full_like(tensor, UNWRITTEN)


def with_unwritten_rows(tensor: Tensor, rows: int) -> Tensor:
    """Return a result of so many rows, of which hardware writes only the given first ones."""
    if len(tensor) == rows:
        return tensor
    return torch.cat([tensor, tensor.new_full((rows - len(tensor), *tensor.shape[1:]), UNWRITTEN)])


def unwritten_from(first_row: Tensor, tensor: Tensor) -> Tensor:
    """Return a result that hardware writes only up to a row, which the device has counted."""
    is_past = torch.arange(len(tensor), device=tensor.device) >= first_row
    return tensor.masked_fill(is_past.view(-1, *[1] * (tensor.dim() - 1)), UNWRITTEN)


def wide(tensor: Tensor) -> Tensor:
    """Return the tensor in float32 or wider. Kernels compute in that, and round once at the end."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
