"""What the rules may know of a call: its tensors' dtypes, dimensions and devices, but no values."""

from typing import NamedTuple

import torch


class Operand(NamedTuple):
    """What the rules may know of one tensor among a call's arguments."""

    position: int  # of its argument in the schema
    device: str
    dtype: torch.dtype
    dimensions: int
    is_empty: bool
    is_contiguous: bool
    # Only a tensor in an internal format has these two, since shapes seldom repeat.
    format: int | None = None
    shape: tuple[int, ...] = ()

    @property
    def is_on_device(self) -> bool:
        return self.device.startswith("npu")


class Signature(NamedTuple):
    """What the rules may know of a call."""

    device: str  # where it runs
    operands: tuple[Operand, ...]
    wanted_dtype: torch.dtype | None  # its `dtype` argument
    wants_channels_last: bool
    is_nested: bool  # torch makes it on behalf of an op that allocates or copies

    @property
    def stays_on_one_device(self) -> bool:
        return all(operand.device == self.device for operand in self.operands)
