"""Where the device treats torch's own ops differently from the CPU. Both front doors apply it."""

from collections.abc import Callable
from typing import NoReturn

import torch

from npu_async.errors import ErrCode, Failure, Module, NotEmulatedError, host_tensor_failure

Warn = Callable[[str], None]
# No backend uses this dispatch key. The async API includes it while a launched function runs.
RULES_KEY = "TESTING_ONLY_GenericWrapper"
_WITHOUT_RULES = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(RULES_KEY))
_CHANNELS_LAST_TEXTS = {
    "empty": "Only c10::MemoryFormat::Contiguous is supported for creating a npu tensor",
    "to": "Only contiguous_format or preserve_format is supported.",
    "contiguous": "NPU contiguous operator only supported contiguous memory format.",
}


def without_rules() -> torch._C._ExcludeDispatchKeyGuard:
    """For the steps of a fused operator, which the device does not see as ops."""
    return torch._C._ExcludeDispatchKeyGuard(_WITHOUT_RULES)


def cast_dtype(wanted: torch.dtype, warn: Warn) -> torch.dtype:
    if wanted is not torch.float64:
        return wanted
    warn("Device do not support double dtype now, dtype cast replace with float.")
    return torch.float32


def keeps_inf_and_nan(family: str, is_enabled: bool, is_forced_off: bool) -> bool:
    """Or else the device is in saturation mode."""
    if family != "310P" and not is_enabled and not is_forced_off:
        raise Failure(
            "INF_NAN_MODE_ENABLE shouldn't be set to 0 on the current device. If you want to "
            "disable inf-nan mode, please export INF_NAN_MODE_FORCE_DISABLE=1"
        )
    return family != "310P" and not is_forced_off


def refuse_channels_last(op: str) -> None:
    """But not in a derivative, since it is unknown which of those upstream replaces."""
    if torch._C._current_graph_task_id() == -1:
        raise Failure(_CHANNELS_LAST_TEXTS[op], ErrCode.NOT_SUPPORT, Module.OPS)


def refuse_layout(op: str) -> NoReturn:
    raise NotEmulatedError(f"the sparse, nested or quantized result of {op}")


def mixed_devices_error(argument: str, its_device: str, device: str, where: str) -> RuntimeError:
    return RuntimeError(
        f"Expected all tensors to be on the same device, but got {argument} is on {its_device}, "
        f"different from other tensors on {device} ({where})"
    )


def refuse_mixed_devices(
    op: str, overload: str, argument: str, its_device: str, device: int, pointwise: bool
) -> NoReturn:
    if pointwise and not its_device.startswith("npu"):
        raise host_tensor_failure()
    where = f"when checking argument in method wrapper_NPU_{overload}_{op.partition('::')[2]}"
    raise mixed_devices_error(argument, its_device, f"npu:{device}", where)


def refuse_event_device(event_device: int, stream_device: int) -> NoReturn:
    text = f"Event device {event_device} does not match recording stream's device {stream_device}."
    raise Failure(text, ErrCode.PARAM)


def check_rng_state(nbytes: int) -> None:
    if nbytes not in (8, 16):
        raise Failure("RNG state is wrong size", ErrCode.PARAM)


def check_rng_offset(offset: int) -> None:
    if offset % 4:
        raise Failure("offset must be a multiple of 4", ErrCode.VALUE)


def fall_back(op: str, has_cpu_kernel: bool, is_allowed: bool, warn: Warn) -> None:
    if not has_cpu_kernel:
        raise NotEmulatedError(f"the operator '{op}', which has no CPU kernel,")
    text = f"The operator '{op}' is not currently supported on the NPU backend"
    if not is_allowed:
        text += ", and TORCH_NPU_FALLBACK_CPU_DISABLE forbids the CPU."
        raise Failure(text, ErrCode.NOT_SUPPORT, Module.OPS)
    warn(f"CAUTION: {text} and will fall back to run on the CPU.")
