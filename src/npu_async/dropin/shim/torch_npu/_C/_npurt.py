"""The runtime's calls on a program's own memory and streams. Each returns an error code."""

import ctypes

import torch

from npu_async.dropin.native.load import native
from torch_npu._not_emulated import stand_ins

__getattr__ = stand_ins(__name__)


def npuHostRegister(ptr: int, size: int, flags: int) -> int:
    native.pin(ptr, size)
    return 0


def npuHostUnregister(ptr: int) -> int:
    native.unpin(ptr)
    return 0


def npuStreamCreate(address: int) -> int:
    """Take a stream from the pool, and write its handle to the address."""
    ctypes.c_void_p.from_address(address).value = vars(torch)["npu"].Stream().npu_stream
    return 0


def npuStreamDestroy(stream: int) -> int:
    """Do nothing, since the stream came from a pool and stays there."""
    return 0
