"""What a memory fault does to the bytes."""

import random

import torch

from npu_async.checks.contents import Contents
from npu_async.device.allocator import Allocation, Allocator
from npu_async.device.driver_error import Range
from npu_async.device.segments import BASE_ADDRESS

_BAD_BYTES = 512
_OUTSIDE = Range(BASE_ADDRESS - (1 << 30), _BAD_BYTES)


def address_of(allocator: Allocator, allocation: Allocation) -> int:
    """Return an allocation's address. Another process's lies outside this allocator."""
    block = allocator.live.get(allocation.id)
    return block.address if block else _OUTSIDE.address - allocation.nbytes


def _bytes_of(allocation: Allocation, offset: int, count: int) -> torch.Tensor | None:
    """Return a view of some of an allocation's bytes, or None if it has no storage."""
    storage = allocation.storage()
    if storage is None:
        return None
    return torch.empty(0, dtype=torch.uint8).set_(storage)[offset : offset + count]


def _xor(allocation: Allocation, offset: int, pattern: list[int], contents: Contents) -> None:
    """Flip the bits that `pattern` has set, from `offset` on, if there are any to flip."""
    with torch.inference_mode():
        data = _bytes_of(allocation, offset, len(pattern))
        if data is not None and not contents.is_absent(data):
            data ^= torch.tensor(pattern[: len(data)], dtype=torch.uint8)


def scramble(
    allocator: Allocator, allocation: Allocation, rng: random.Random, contents: Contents
) -> Range:
    """Change every byte of a random stretch, and return where it lies.

    The values do not become NaN, which a program could cheaply look for.
    """
    nbytes = allocation.nbytes - allocation.padding
    stretches = (nbytes + _BAD_BYTES - 1) // _BAD_BYTES
    offset = _BAD_BYTES * rng.randrange(stretches)
    count = min(_BAD_BYTES, nbytes - offset)
    _xor(allocation, offset, [rng.randrange(1, 256) for _ in range(count)], contents)
    return Range(address_of(allocator, allocation) + offset, count)


def flip_bit(
    allocator: Allocator, allocation: Allocation, rng: random.Random, contents: Contents
) -> Range:
    """Flip a bit of a random element's top byte, so that rounding cannot hide it."""
    nbytes = allocation.nbytes - allocation.padding
    elements = max(1, nbytes // allocation.itemsize)
    offset = min(nbytes, (rng.randrange(elements) + 1) * allocation.itemsize) - 1
    _xor(allocation, offset, [1 << rng.randrange(6)], contents)
    return Range(address_of(allocator, allocation) + offset, 1)


def bytes_in(allocator: Allocator, allocation: Allocation, span: Range) -> torch.Tensor | None:
    """Return a view of the bytes at those addresses, or None in a replay, which has none."""
    return _bytes_of(allocation, span.address - address_of(allocator, allocation), span.nbytes)


def unoccupied(allocator: Allocator, target: str | None) -> Range:
    """Return a range that no tensor occupies: outside the allocator, or in a workspace."""
    if target == "outside":
        return _OUTSIDE
    return Range(allocator.used_workspace().address, _BAD_BYTES)
