"""Dropout masks: one bit for each value, which a seed and an offset decide."""

import math
from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from npu_async.ops.declare import need, operator
from npu_async.ops.kernel import NAMESPACE, has_values

_MASK_ALIGNMENT = 128  # bits
_OFFSET_STEP = 12
_library = torch.library.Library(NAMESPACE, "FRAGMENT")


def draw_seed(device: torch.device) -> tuple[int, int]:
    """Return a seed and an offset from the device's default generator, and move it on."""
    if device.type == "cpu":
        return int(torch.randint(2**62, (), device="cpu")), 0
    generator = torch.get_device_module(device).default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + _OFFSET_STEP)
    return int(numpy.uint64(generator.initial_seed()).astype(numpy.int64)), offset


def _draw_seed_tensors(like: Tensor) -> tuple[Tensor, ...]:
    return tuple(torch.tensor([number], device="cpu") for number in draw_seed(like.device))


# Drawing is an op, so that a captured or compiled graph draws anew each time it runs.
_library.define(
    "draw_seed(Tensor like) -> (Tensor, Tensor)", tags=torch.Tag.nondeterministic_seeded
)
_library.impl("draw_seed", _draw_seed_tensors, "CompositeExplicitAutograd")
torch.library.register_fake(
    f"{NAMESPACE}::draw_seed",
    lambda _: tuple(torch.empty(1, dtype=torch.int64, device="cpu") for _ in range(2)),
    lib=_library,
)


def packed_mask(count: int, keep_prob: float, seed: int, offset: int, like: Tensor) -> Tensor:
    """Return the mask of `count` values, as bytes whose set bits mark those that are kept."""
    bits = (count + _MASK_ALIGNMENT - 1) // _MASK_ALIGNMENT * _MASK_ALIGNMENT
    if not has_values(like):
        return like.new_empty(bits // 8, dtype=torch.uint8)
    generator = numpy.random.default_rng([seed % 2**64, offset % 2**64])
    kept = generator.random(bits, numpy.float32) < keep_prob
    return torch.tensor(numpy.packbits(kept, bitorder="little"))


def unpacked(mask: Tensor, count: int) -> Tensor:
    """Return the first `count` bits of a packed mask, as bools."""
    need(mask.dtype == torch.uint8, f"dropout_mask should be uint8, not {mask.dtype}")
    need(8 * mask.numel() >= count, f"dropout_mask has {8 * mask.numel()} bits, not {count}")
    places = torch.arange(8, dtype=torch.uint8, device=mask.device)
    return (mask.reshape(-1, 1) >> places & 1).flatten()[:count].bool()


@operator(
    "_npu_dropout_gen_mask.Tensor(Tensor self, int[] size, float p, int seed, int offset, *, "
    "bool? parallel=True, bool? sync=None) -> Tensor",
    ignores="parallel sync",
)
def _npu_dropout_gen_mask(
    self: Tensor, size: Sequence[int], p: float, seed: int, offset: int
) -> Tensor:
    need(0 <= p <= 1, f"dropout probability has to be between 0 and 1, but got {p}")
    return packed_mask(math.prod(size), 1 - p, seed, offset, self)
