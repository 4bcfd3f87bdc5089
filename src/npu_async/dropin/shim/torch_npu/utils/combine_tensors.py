"""Moves tensors into one flat buffer, so that a single op can update them all."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_async.dropin.process.storages import storages
from torch_npu.utils._error_code import ErrCode, pta_error

__all__ = ["get_part_combined_tensor", "is_combined_tensor_valid", "npu_combine_tensors"]


def _require(holds: bool, text: str, code: ErrCode) -> None:
    """Raise that the tensors must be as `text` says, unless the condition holds."""
    if not holds:
        raise RuntimeError(f"Tensors to combine must {text}{pta_error(code)}")


def npu_combine_tensors(
    list_of_tensor: Sequence[Tensor], require_copy_value: bool = True
) -> Tensor | None:
    """Move the tensors into one new flat buffer and return it, or None if they are empty."""
    tensors = list_of_tensor
    _require(all(tensor is not None for tensor in tensors), "not have `None`.", ErrCode.PARAM)
    _require(len({tensor.dtype for tensor in tensors}) < 2, "have the same dtype.", ErrCode.TYPE)
    for tensor in tensors:
        _require(
            tensor.device.type == "npu", f"be on NPU, got {tensor.device.type}.", ErrCode.VALUE
        )
        _require(
            not hasattr(tensor, "device_mesh"), "be plain tensors, not DTensors.", ErrCode.TYPE
        )
        _require(tensor.is_contiguous(), "be contiguous.", ErrCode.VALUE)
    sizes = list(map(storages.storage_numel, tensors))
    if not sum(sizes):
        return None
    combined, offset = tensors[0].new_zeros(sum(sizes)), 0
    for tensor, size in zip(tensors, sizes, strict=True):
        values = tensor.detach().clone() if require_copy_value else None
        storages.point_into(tensor, combined, offset)
        if values is not None:
            tensor.data.copy_(values)
        offset += size
    return combined


def get_part_combined_tensor(
    combined_tensor: Tensor | None, index: int, size: int
) -> Tensor | None:
    """Return a tensor over `size` elements of the buffer, from `index` on."""
    if combined_tensor is None or size == 0:
        return None
    if index + size > (total := storages.storage_numel(combined_tensor)):
        text = f"(index + size) ({index + size}) is past the combined tensor's size ({total})"
        raise RuntimeError(text + pta_error(ErrCode.VALUE))
    part = torch.empty(size, dtype=combined_tensor.dtype, device=combined_tensor.device)
    storages.point_into(part, combined_tensor, index)
    return part


def is_combined_tensor_valid(
    combined_tensor: Tensor | None, list_of_tensor: Sequence[Tensor | None]
) -> bool:
    """Return whether all of the tensors still lie within the buffer."""
    if combined_tensor is None:
        return not list_of_tensor
    start = combined_tensor.data_ptr()
    addresses = range(start, start + combined_tensor.untyped_storage().nbytes())
    return all(
        tensor is not None and tensor.is_contiguous() and tensor.data_ptr() in addresses
        for tensor in list_of_tensor
    )
