"""The integers that attention for inference takes and gives."""

from typing import NamedTuple

import torch
from torch import Tensor

from npu_async.ops import integers
from npu_async.ops.declare import need, not_emulated
from npu_async.ops.dtypes import need_dtypes, need_shape

_BY_CHANNEL, _BY_TOKEN = 0, 1  # values of the antiquant modes


class Antiquant(NamedTuple):
    """What turns keys or values of int8 back into floats."""

    scale: Tensor | None
    offset: Tensor | None
    mode: int | None

    def check(self, query: Tensor) -> None:
        if self.mode not in (None, _BY_CHANNEL, _BY_TOKEN):
            raise not_emulated(f"the antiquant mode {self.mode}")
        need(self.scale is not None, "keys and values of int8 need their scales")
        assert self.scale is not None
        need_dtypes((torch.float32 if self.mode else query.dtype,), self.scale, self.offset)
        need_shape("an antiquant offset", self.offset, self.scale.shape)

    def apply(self, tensor: Tensor, sequence: int) -> Tensor:
        """Return one sequence's keys or values of [N, S, D] in float32."""
        assert self.scale is not None
        values = tensor.float()
        if self.offset is not None:
            values = values + self._spread(self.offset, tensor, sequence)
        return values * self._spread(self.scale, tensor, sequence)

    def _spread(self, factors: Tensor, tensor: Tensor, sequence: int) -> Tensor:
        if not self.mode:
            return by_channel("an antiquant scale", factors, tensor)
        rows, tokens = factors.reshape(-1, factors.shape[-1]), tensor.shape[1]
        text = f"scales of {list(factors.shape)} do not cover sequence {sequence}"
        need(sequence < len(rows) and tokens <= rows.shape[1], text)
        return rows[sequence, :tokens, None]


def of_both(scale: Tensor, offset: Tensor | None, mode: int | None) -> list[Antiquant]:
    """Split the factors that are given for keys and values together."""
    need(scale.shape[:1] == (2,), "antiquant_scale should begin with a size of 2")
    need_shape("antiquant_offset", offset, scale.shape)
    return [
        Antiquant(scale[part], None if offset is None else offset[part], mode) for part in (0, 1)
    ]


def by_channel(name: str, factors: Tensor, tensor: Tensor) -> Tensor:
    """Return one factor, or one for each channel, in a shape that fits heads of [..., N, S, D]."""
    heads, _, width = tensor.shape[-3:]
    text = f"{name} should hold 1 or {heads * width} values, not {factors.numel()}"
    need(factors.numel() in (1, heads * width), text)
    return factors.reshape(()) if factors.numel() == 1 else factors.reshape(heads, 1, width)


def single_scale(name: str, scale: Tensor | None) -> Tensor:
    """Return one of the three scales that a query of int8 needs."""
    need(scale is not None and scale.numel() == 1, f"a query of int8 needs one {name}")
    assert scale is not None
    need_dtypes((torch.float32, *integers.PACKED_SCALES), scale)
    return integers.scale_of(scale).reshape(())


def result(output: Tensor, query: Tensor, scale: Tensor | None, offset: Tensor | None) -> Tensor:
    """Return attention's output of [B, N, S, D] in int8 if it has a scale, and else in floats."""
    if scale is None:
        need(offset is None, "the output's offset needs its scale")
        return output.to(query.dtype if query.is_floating_point() else torch.float16)
    allowed = (torch.float32, torch.bfloat16) if query.dtype == torch.bfloat16 else (torch.float32,)
    need_dtypes(allowed, scale)
    need_dtypes((scale.dtype,), offset)
    need_shape("the output's offset", offset, scale.shape)
    values = output.float() * by_channel("the output's scale", scale, output)
    if offset is not None:
        values = values + by_channel("the output's offset", offset, output)
    return integers.as_int8(values)
