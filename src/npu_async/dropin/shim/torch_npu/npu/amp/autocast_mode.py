"""torch's autocast and its decorators, with the NPU as their device."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from torch_npu._not_emulated import stand_ins

__all__ = ["autocast", "custom_bwd", "custom_fwd"]
__getattr__ = stand_ins(__name__)


class autocast(torch.autocast):
    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("npu", dtype, enabled, cache_enabled)


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, cast_inputs: torch.dtype | None = None
) -> Any:
    _deprecated("custom_fwd")
    return torch.amp.custom_fwd(fwd, device_type="npu", cast_inputs=cast_inputs)


def custom_bwd(bwd: Callable[..., Any]) -> Any:
    _deprecated("custom_bwd")
    return torch.amp.custom_bwd(bwd, device_type="npu")


def _deprecated(name: str) -> None:
    text = f"torch_npu.npu.amp.{name} is deprecated; use torch.amp.{name} with device_type='npu'"
    warnings.warn(text, FutureWarning, stacklevel=3)
