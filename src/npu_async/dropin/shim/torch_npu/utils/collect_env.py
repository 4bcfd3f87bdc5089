"""The versions that a bug report would quote."""

from npu_async.dropin.machine import CANN_VERSION, torch_npu_version
from torch_npu._not_emulated import stand_ins

__getattr__ = stand_ins(__name__)
get_torch_npu_version = torch_npu_version


def get_cann_version() -> str:
    return CANN_VERSION
