"""Dropout masks: one bit for each value, which a seed and an offset decide."""

import math
from collections.abc import Sequence

import numpy
import numpy.typing
import torch
from torch import Tensor

from npu_async.ops import costs, workspaces
from npu_async.ops.declare import kernel, need, operator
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


def _is_captured(like: Tensor) -> bool:
    return not like.is_cpu and torch.get_device_module(like.device).is_current_stream_capturing()


def _draw_seed_tensors(like: Tensor) -> tuple[Tensor, ...]:
    if _is_captured(like):  # Each replay has to draw anew, so the device does it.
        return tuple(torch.randint(2**31, (1,), device=like.device) for _ in range(2))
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


def draw_for(like: Tensor) -> list[Tensor]:
    """Return a new seed and offset for this tensor's device, as scalars on the host."""
    return [number.reshape(()) for number in torch.ops.npu_async.draw_seed(like.detach())]


def kept(count: int, keep_prob: float, seed: int, offset: int) -> numpy.typing.NDArray[numpy.bool_]:
    """Return a flag for each of `count` values, which is set if dropout keeps it."""
    generator = numpy.random.PCG64([seed % 2**64, offset % 2**64])
    draws = generator.random_raw((count + 3) // 4).view(numpy.uint16)[:count]
    return draws < round(keep_prob * 2**16)


def packed_mask(count: int, keep_prob: float, seed: int, offset: int, like: Tensor) -> Tensor:
    """Return the mask of `count` values, as bytes whose set bits mark those that are kept."""
    if not has_values(like):
        return like.new_empty(_bits_for(count) // 8, dtype=torch.uint8)
    flags = kept(_bits_for(count), keep_prob, seed, offset)
    return torch.tensor(numpy.packbits(flags, bitorder="little"))


def _bits_for(count: int) -> int:
    return (count + _MASK_ALIGNMENT - 1) // _MASK_ALIGNMENT * _MASK_ALIGNMENT


def unpacked(mask: Tensor, count: int) -> Tensor:
    """Return the first `count` bits of a packed mask, as bools."""
    need(mask.dtype == torch.uint8, f"dropout_mask should be uint8, not {mask.dtype}")
    need(8 * mask.numel() >= count, f"dropout_mask has {8 * mask.numel()} bits, not {count}")
    if not has_values(mask):
        return mask.new_empty(count, dtype=torch.bool)
    flags = numpy.unpackbits(mask.numpy().ravel(), count=count, bitorder="little")
    return torch.from_numpy(flags).view(torch.bool)


def _generate_mask(like: Tensor, count: int, p: float, seed: int, offset: int) -> Tensor:
    return packed_mask(count, 1 - p, seed, offset, like)


_generate = kernel(
    "_npu_dropout_gen_mask",
    _generate_mask,
    workspace=workspaces.nothing,
    opaque=True,
    cost=costs.results_only,
)


@operator(
    "_npu_dropout_gen_mask.Tensor(Tensor self, int[] size, float p, int seed, int offset, *, "
    "bool? parallel=True, bool? sync=None) -> Tensor",
    ignores="parallel sync",
    on_host=True,
)
def _npu_dropout_gen_mask(
    self: Tensor, size: Sequence[int], p: float, seed: int, offset: int
) -> Tensor:
    need(0 <= p <= 1, f"dropout probability has to be between 0 and 1, but got {p}")
    options = {"count": math.prod(size), "p": p, "seed": seed, "offset": offset}
    mask: Tensor = _generate(like=self.detach(), **options)[0]
    return mask


def _masked(input: Tensor, mask: Tensor, scale: float) -> Tensor:
    flags = unpacked(mask, input.numel()).view(torch.uint8)  # which is quicker to cast than bool
    return flags.view(input.shape).to(input.dtype).mul_(input).mul_(scale)


def _dropped(input: Tensor, p: float, draw: list[Tensor]) -> tuple[Tensor, Tensor]:
    seed, offset = map(int, draw) if has_values(input) else (0, 0)
    mask = packed_mask(input.numel(), 1 - p, seed, offset, input)
    return _masked(input, mask, 1 / (1 - p)), mask


_drop = kernel("native_dropout", _dropped, workspace=workspaces.packing, opaque=True)
_apply_mask = kernel("native_dropout_backward", _masked, workspace=workspaces.packing, opaque=True)


def native_dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, ...]:
    """Serve torch's op. Its mask is packed, unless all values are kept or none."""
    if p == 0 or train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    if p == 1:
        return torch.zeros_like(input), torch.zeros_like(input, dtype=torch.bool)
    # As tensors, they do not make each call a new one to what remembers calls by their shapes.
    if _is_captured(input):
        draw = draw_for(input)
    else:
        draw = [torch.from_numpy(numpy.array(number)) for number in draw_seed(input.device)]
    return tuple(_drop.launch({"input": input, "p": p, "draw": draw}))


def native_dropout_backward(grad_output: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Serve torch's op, for either kind of mask."""
    if mask.dtype is not torch.uint8:
        return grad_output * mask * scale
    result: Tensor = _apply_mask.launch({"input": grad_output, "mask": mask, "scale": scale})[0]
    return result
