"""torch's autocast and its decorators, with the NPU as their device."""

import functools

import torch

from torch_npu._not_emulated import stand_ins

__getattr__ = stand_ins(__name__)


class autocast(torch.autocast):
    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("npu", dtype, enabled, cache_enabled)


custom_fwd = functools.partial(torch.amp.custom_fwd, device_type="npu")
custom_bwd = functools.partial(torch.amp.custom_bwd, device_type="npu")
