"""The operators of the Ascend Transformer Boost library."""

from torch_npu._not_emulated import stand_ins

__getattr__ = stand_ins(__name__)
