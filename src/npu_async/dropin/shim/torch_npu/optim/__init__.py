"""The fused optimizers."""

from torch_npu._not_emulated import stand_ins
from torch_npu.optim._adam import (
    NpuFusedAdam,
    NpuFusedAdamP,
    NpuFusedAdamW,
    NpuFusedBertAdam,
    NpuFusedLamb,
)
from torch_npu.optim._others import (
    NpuFusedAdadelta,
    NpuFusedRMSprop,
    NpuFusedRMSpropTF,
    NpuFusedSGD,
)
from torch_npu.optim.npu_fused_optim_base import NpuFusedOptimizerBase

__all__ = [
    "NpuFusedAdadelta",
    "NpuFusedAdam",
    "NpuFusedAdamP",
    "NpuFusedAdamW",
    "NpuFusedBertAdam",
    "NpuFusedLamb",
    "NpuFusedOptimizerBase",
    "NpuFusedRMSprop",
    "NpuFusedRMSpropTF",
    "NpuFusedSGD",
]
__getattr__ = stand_ins(__name__)
