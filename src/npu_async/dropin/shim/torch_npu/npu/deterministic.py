"""The switches for deterministic kernels. The CPU's kernels, which run here, always are."""

import operator
import warnings
from typing import Any

import torch

from torch_npu._not_emulated import stand_ins
from torch_npu.utils._error_code import ErrCode, pta_error

__all__ = [
    "disable_deterministic_with_backward",
    "enable_deterministic_with_backward",
    "set_deterministic_level",
]
__getattr__ = stand_ins(__name__)
_level = 0


class _Switch(torch.autograd.Function):
    """Sets torch's switch in the forward pass, and sets it the other way in the backward."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, is_on: bool) -> torch.Tensor:
        ctx.is_on = is_on
        torch.use_deterministic_algorithms(is_on)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        torch.use_deterministic_algorithms(not ctx.is_on)
        return gradient, None


def enable_deterministic_with_backward(tensor: torch.Tensor) -> Any:
    return _Switch.apply(tensor, True)  # type: ignore[no-untyped-call]


def disable_deterministic_with_backward(tensor: torch.Tensor) -> Any:
    return _Switch.apply(tensor, False)  # type: ignore[no-untyped-call]


def set_deterministic_level(level: int) -> None:
    """Set the level, and torch's own switch to match. Level 3 needs a later CANN than 9.0."""
    global _level
    name = "torch_npu.npu.set_deterministic_level"
    if operator.index(level) == 3:
        text = f"'{name}(3)' requires CANN runtime and operator packages of 9.2.0 or later."
        raise RuntimeError(text + pta_error(ErrCode.VALUE))
    if level not in (0, 1, 2):
        raise RuntimeError(f"'{name}' supports configuring 0/1/2/3.{pta_error(ErrCode.VALUE)}")
    if torch.are_deterministic_algorithms_enabled() != (level > 0):
        torch.use_deterministic_algorithms(level > 0)
    _level = level
    warnings.warn(f"After '{name}', do not use 'torch.use_deterministic_algorithms'.", stacklevel=2)


def _get_deterministic_level() -> int:
    return max(_level, 1) if torch.are_deterministic_algorithms_enabled() else 0
