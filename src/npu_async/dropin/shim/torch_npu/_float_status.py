"""The operators on a device's overflow flag, which only saturation mode sets."""

import torch
from torch import Tensor

from npu_async.dropin import environment
from npu_async.dropin.process.state import state
from npu_async.dropin.process.storages import storages
from npu_async.errors import NotEmulatedError
from torch_npu.utils._error_code import ErrCode, ops_error

_LENGTH = 8
_DEBUG_MODE = 1


def _check(status: Tensor, mode: int) -> None:
    storages.held(status)
    if mode == _DEBUG_MODE:
        raise NotEmulatedError("the overflow flag for debugging (mode=1)")
    if mode:
        text = f"mode only supported for ORIGINAL_MODE(0) DEBUG_MODE(1), but got mode:{mode}"
        raise RuntimeError(text + ops_error(ErrCode.PARAM))


def _allocate(self: Tensor) -> Tensor:
    return self.new_zeros(_LENGTH, dtype=torch.float32)


def _get(self: Tensor, mode: int = 0) -> Tensor:
    """Return the flag in a first element. A 310P writes it into the argument."""
    _check(self, mode)
    writes_argument = environment.chip().family == "310P"
    status = self.zero_() if writes_argument else self.new_zeros(_LENGTH, dtype=torch.int32)
    state.session().saturating.read_flag(status)
    return status


def _clear(self: Tensor, mode: int = 0) -> Tensor:
    _check(self, mode)
    state.session().saturating.clear_flag(self.device.index)
    return self.new_zeros(_LENGTH)


ON_THE_FLAG = {
    "npu_alloc_float_status(Tensor self) -> Tensor": _allocate,
    "npu_get_float_status(Tensor self, int mode=0) -> Tensor": _get,
    "npu_clear_float_status(Tensor self, int mode=0) -> Tensor": _clear,
}
