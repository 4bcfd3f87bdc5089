"""`torch.npu`."""

from typing import Any

from npu_async.dropin.native.load import native
from npu_async.dropin.process.state import state
from torch_npu._C import _npurt
from torch_npu._not_emulated import stand_ins
from torch_npu.npu import _recovery, aclnn, amp, memory, npu_config, random, streams, utils  # noqa: F401
from torch_npu.npu._backends import *  # noqa: F403
from torch_npu.npu._core_limits import *  # noqa: F403
from torch_npu.npu._exported import EXPORTED
from torch_npu.npu._properties import *  # noqa: F403
from torch_npu.npu._recovery import restart_device, stop_device  # noqa: F401
from torch_npu.npu._stress import stress_detect  # noqa: F401
from torch_npu.npu._tensor_types import STORAGE_TYPES, TENSOR_TYPES
from torch_npu.npu.autocast_utils import *  # noqa: F403
from torch_npu.npu.deterministic import *  # noqa: F403
from torch_npu.npu.deterministic import _get_deterministic_level  # noqa: F401
from torch_npu.npu.graphs import *  # noqa: F403
from torch_npu.npu.memory import *  # noqa: F403
from torch_npu.npu.mstx import mstx  # noqa: F401
from torch_npu.npu.npu_config import *  # noqa: F403
from torch_npu.npu.random import *  # noqa: F403
from torch_npu.npu.streams import (  # noqa: F401
    Event,
    ExternalEvent,
    ExternalStream,
    Stream,
    SyncLaunchStream,
)
from torch_npu.npu.utils import *  # noqa: F403
from torch_npu.npu.utils import _get_device_index, _get_uce_addr, _sleep  # noqa: F401

_utils = utils  # where torch.serialization looks for `_get_device_index`
_lazy_init = init = state.lazy_init
device_count = state.device_count
globals().update(TENSOR_TYPES, **STORAGE_TYPES)


def is_initialized() -> bool:
    """Say whether the runtime has started. An older Dynamo takes no method for a constant."""
    return state.is_initialized()


def is_available() -> bool:
    return device_count() > 0


def npurt() -> Any:
    """Start the runtime, and return the module of its raw calls."""
    state.lazy_init()
    return _npurt


def _lazy_call(cb: Any, **_: object) -> None:
    """Call `cb` once the runtime is initialised, which may be now."""
    state.lazy_call(cb)


def _is_in_bad_fork() -> bool:
    return state.is_in_bad_fork


__all__ = EXPORTED
_missing = stand_ins(__name__)


def __getattr__(name: str) -> Any:
    if name == "default_generators":
        return (
            tuple(map(native.default_generator, range(device_count()))) if is_initialized() else ()
        )
    if name == "_initialized":
        return is_initialized()
    return _missing(name)
