"""What the device does with a tensor whose storage `resize_` has shrunk or freed.

torch_npu refuses a tensor that has no memory, and CANN one that it has to reorder. Nothing checks a
contiguous one. Its op runs into whatever lies behind the storage, and here that fails the device.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from npu_async.errors import BAD_ADDRESS_TEXT, ErrCode, Failure, Module


class Reach(NamedTuple):
    """The memory that a storage lies in, as far as a copy can use it without harm."""

    owner: torch.UntypedStorage  # the storage itself, or the one that it is a part of
    offset: int  # of the storage in the owner
    block_size: int  # the owner's bytes, and those that the allocator has rounded them up by


def bytes_needed(tensor: Tensor) -> int:
    """Return how large a storage has to be to hold all of a tensor's elements."""
    if not (nbytes := tensor.nbytes):
        return 0
    start = int(tensor.storage_offset()) * tensor.itemsize
    if tensor.is_contiguous():
        return start + nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return start + (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def overruns(tensor: Tensor) -> bool:
    """Return whether a tensor has elements beyond the end of its storage."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    if tensor.layout is not torch.strided or tensor.is_nested or not torch._C._has_storage(tensor):
        return False
    if bytes_needed(tensor) <= tensor.untyped_storage().nbytes():
        return False
    return not (tensor.is_meta or torch._is_functional_tensor(tensor) or tensor._is_zerotensor())


def shortfall(shape: Sequence[int], dtype: object, storage_bytes: int) -> str:
    """Describe a tensor that overruns its storage."""
    tensor = f"a tensor of {str(dtype).removeprefix('torch.')}{list(shape)}"
    if not storage_bytes:
        return f"{tensor} whose storage has been freed by resize_"
    return f"{tensor} whose storage has been shrunk to {storage_bytes:,} bytes"


def use_in_words(op: str, tensor: Tensor) -> str:
    nbytes = tensor.untyped_storage().nbytes()
    return f"{op} uses {shortfall(tensor.shape, tensor.dtype, nbytes)}"


def refusal(op: str, tensor: Tensor) -> Failure:
    """Return the failure of a call that is refused over a tensor which overruns its storage."""
    why = f"\n{use_in_words(op, tensor)}."
    if not tensor.untyped_storage().nbytes():
        text = "The tensor has a non-zero number of elements, but its data is not allocated yet."
        return Failure(text, ErrCode.VALUE, Module.OPS, tail=why)
    text = f"{op}: NPU function error: the call has failed, error code is 561103"
    return Failure(text, ErrCode.ACL, tail=f"\nEZ1001: ViewShape overlap.{why}")


def check_at_the_call(op: str, tensors: Sequence[Tensor]) -> None:
    """Raise if the host can tell that one of these tensors overruns its storage."""
    for tensor in tensors:
        if not tensor.untyped_storage().nbytes() or not tensor.is_contiguous():
            raise refusal(op, tensor)


def device_failure(op: str, tensor: Tensor) -> Failure:
    """Return what a kernel raises to fail its device, for a tensor that no check has refused."""
    return Failure(f"{BAD_ADDRESS_TEXT}: {use_in_words(op, tensor)}.", reason="bad-address")


def stays_in_its_block(tensor: Tensor, reach: Reach) -> bool:
    return reach.offset + bytes_needed(tensor) <= reach.block_size


def remark_on_copy(tensor: Tensor, source_line: str | None) -> str:
    """Return the note on a copy that does no harm, since it stays within a block."""
    where = f" at {source_line}" if source_line else ""
    return (
        f"{use_in_words(f'a copy{where}', tensor)}; that works only while it stays within the "
        "allocator's block, and what it reads beyond the storage is NaN or -1"
    )


def copy_within_blocks(target: Tensor, source: Tensor, reach_of: Callable[[Tensor], Reach]) -> None:
    """Copy from or to a contiguous tensor that overruns its storage, but not its block."""
    if overruns(source):
        held = _held_bytes(source, reach_of(source))
        whole = torch.full((source.nbytes,), 0xFF, dtype=torch.uint8, device=source.device)
        whole[: len(held)].copy_(held)
        source = whole.view(source.dtype).view(source.shape)
    if not overruns(target):
        target.copy_(source)
        return
    held = _held_bytes(target, reach_of(target))
    whole = torch.empty(target.nbytes, dtype=torch.uint8, device=target.device)
    whole.view(target.dtype).view(target.shape).copy_(source)
    held.copy_(whole[: len(held)])


def _held_bytes(tensor: Tensor, reach: Reach) -> Tensor:
    """Return those bytes of a contiguous tensor that lie within the storage that owns them."""
    everything = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(reach.owner)
    end = reach.offset + bytes_needed(tensor)
    return everything[end - tensor.nbytes : end]
