"""Moves tensors into one flat buffer, so that a single op can update them all."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_async.dropin.process.storages import storages
from torch_npu.utils._error_code import ErrCode, pta_error

__all__ = ["get_part_combined_tensor", "is_combined_tensor_valid", "npu_combine_tensors"]


def _require(holds: bool, text: str, code: ErrCode) -> None:
    if not holds:
        raise RuntimeError(f"Tensors to combine must {text}{pta_error(code)}")


def npu_combine_tensors(
    list_of_tensor: Sequence[Tensor], require_copy_value: bool = True
) -> Tensor | None:
    tensors = list_of_tensor
    _require(all(each is not None for each in tensors), "not have `None`.", ErrCode.PARAM)
    _require(len({each.dtype for each in tensors}) < 2, "have the same dtype.", ErrCode.TYPE)
    for each in tensors:
        _require(each.device.type == "npu", f"be on NPU, got {each.device.type}.", ErrCode.VALUE)
        _require(not hasattr(each, "device_mesh"), "be plain tensors, not DTensors.", ErrCode.TYPE)
        _require(each.is_contiguous(), "be contiguous.", ErrCode.VALUE)
    sizes = list(map(storages.storage_numel, tensors))
    if not sum(sizes):
        return None
    combined, offset = tensors[0].new_zeros(sum(sizes)), 0
    for each, size in zip(tensors, sizes, strict=True):
        values = each.detach().clone() if require_copy_value else None
        storages.point_into(each, combined, offset)
        if values is not None:
            each.data.copy_(values)
        offset += size
    return combined


def get_part_combined_tensor(
    combined_tensor: Tensor | None, index: int, size: int
) -> Tensor | None:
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
    """Whether they all still lie within it."""
    if combined_tensor is None:
        return not list_of_tensor
    start = combined_tensor.data_ptr()
    addresses = range(start, start + combined_tensor.untyped_storage().nbytes())
    return all(
        each is not None and each.is_contiguous() and each.data_ptr() in addresses
        for each in list_of_tensor
    )
