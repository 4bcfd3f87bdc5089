"""The runtime's calls that pin a program's own host memory. Each returns an error code."""

from npu_async.dropin.native.load import native
from torch_npu._not_emulated import stand_ins

__getattr__ = stand_ins(__name__)


def npuHostRegister(ptr: int, size: int, flags: int) -> int:
    native.set_pinned(ptr, size)
    return 0


def npuHostUnregister(ptr: int) -> int:
    native.set_pinned(ptr, 0)
    return 0
