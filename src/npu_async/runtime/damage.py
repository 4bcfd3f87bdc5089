"""What a memory fault does to the bytes."""

import random

import torch

from npu_async.device.allocator import BASE_ADDRESS, Allocator, Tenant
from npu_async.device.driver_error import Range

_BAD_BYTES = 512
_OUTSIDE = Range(BASE_ADDRESS - (1 << 30), _BAD_BYTES)


def address_of(allocator: Allocator, tenant: Tenant) -> int:
    """Another process's memory lies outside this allocator."""
    block = allocator.live.get(tenant.id)
    return block.address if block else _OUTSIDE.address - tenant.nbytes


def _bytes_of(tenant: Tenant, offset: int, count: int) -> torch.Tensor | None:
    storage = tenant.storage()
    if storage is None:
        return None
    return torch.empty(0, dtype=torch.uint8).set_(storage)[offset : offset + count]


def _xor(tenant: Tenant, offset: int, pattern: list[int]) -> None:
    with torch.inference_mode():
        if (data := _bytes_of(tenant, offset, len(pattern))) is not None:
            data ^= torch.tensor(pattern[: len(data)], dtype=torch.uint8)


def scramble(allocator: Allocator, tenant: Tenant, rng: random.Random) -> Range:
    """Change every byte of a stretch. Not to NaN, which a program could cheaply look for."""
    nbytes = tenant.nbytes - tenant.padding
    offset = _BAD_BYTES * rng.randrange(-(-nbytes // _BAD_BYTES))
    count = min(_BAD_BYTES, nbytes - offset)
    _xor(tenant, offset, [rng.randrange(1, 256) for _ in range(count)])
    return Range(address_of(allocator, tenant) + offset, count)


def flip_bit(allocator: Allocator, tenant: Tenant, rng: random.Random) -> Range:
    """A bit of an element's top byte, so that rounding cannot hide it."""
    nbytes = tenant.nbytes - tenant.padding
    elements = max(1, nbytes // tenant.itemsize)
    offset = min(nbytes, (rng.randrange(elements) + 1) * tenant.itemsize) - 1
    _xor(tenant, offset, [1 << rng.randrange(6)])
    return Range(address_of(allocator, tenant) + offset, 1)


def unoccupied(allocator: Allocator, target: str | None) -> Range:
    if target == "outside":
        return _OUTSIDE
    return Range(allocator.used_workspace().address, _BAD_BYTES)
