"""What the device refuses or warns of in an op's arguments, before the core hears of the op."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from npu_async.device.formats import Format, can_be_viewed_with
from npu_async.dropin import environment
from npu_async.dropin.native.load import native
from npu_async.errors import ErrCode, Failure, Module, NotEmulatedError, host_tensor_failure
from npu_async.settings.environment import read_settings

_UNSUPPORTED = (ErrCode.NOT_SUPPORT, Module.OPS)
_TEXTS: dict[str, tuple[str, ErrCode, Module]] = {
    "empty format": (
        "Only c10::MemoryFormat::Contiguous is supported for creating a npu tensor",
        *_UNSUPPORTED,
    ),
    "to format": ("Only contiguous_format or preserve_format is supported.", *_UNSUPPORTED),
    "contiguous format": (
        "NPU contiguous operator only supported contiguous memory format.",
        *_UNSUPPORTED,
    ),
    "rng size": ("RNG state is wrong size", ErrCode.PARAM, Module.PTA),
    "rng offset": ("offset must be a multiple of 4", ErrCode.VALUE, Module.PTA),
    "event device": (
        "Event device {} does not match recording stream's device {}.",
        ErrCode.PARAM,
        Module.PTA,
    ),
    "gather": ("ProcessGroupHCCL does not support gather", ErrCode.NOT_SUPPORT, Module.DIST),
    "recv": ("ProcessGroupHCCL does not support recv", ErrCode.NOT_SUPPORT, Module.DIST),
}
_warned: set[str] = set()


def errors_are_compact() -> bool:
    name = "TORCH_NPU_COMPACT_ERROR_OUTPUT"
    return read_settings({name: os.environ.get(name, "")}).compact_errors


def to_exception(failure: Failure) -> Exception:
    return failure.as_raised(native.current_device(), environment.rank_id(), errors_are_compact())


def warn_once(text: str) -> None:
    if text not in _warned:
        _warned.add(text)
        if environment.warnings_are_shown():
            warnings.warn(text, stacklevel=3)


def _refuse(what: str, *values: int) -> None:
    if what.startswith("layout "):
        raise NotEmulatedError(f"the sparse, nested or quantized result of {what.split()[1]}")
    if what.endswith("format") and torch._C._current_graph_task_id() != -1:
        return  # a derivative's own choice; which ones upstream replaces is unknown
    text, code, module = _TEXTS[what]
    raise to_exception(Failure(text.format(*values), code, module))


def _refuse_mixed_devices(where: str, device: int, elementwise: bool) -> None:
    name, overload, argument, other = where.split(" ")
    if elementwise and not other.startswith("npu"):
        raise to_exception(host_tensor_failure())
    wrapper = f"wrapper_NPU_{overload}_{name.partition('::')[2]}"
    raise RuntimeError(
        f"Expected all tensors to be on the same device, but got {argument} is on {other}, "
        f"different from other tensors on npu:{device} (when checking argument in method {wrapper})"
    )


def _replace_double() -> bool:
    warn_once("Device do not support double dtype now, dtype cast replace with float.")
    return True


def _view_needs_a_copy(format: int, dims: int) -> bool:
    if can_be_viewed_with(Format(format), dims):
        return False
    warn_once(
        f"A tensor in the format {Format(format).name} cannot be viewed with {dims} dimensions, so "
        "as_strided gives a copy in the base format. Writing to that leaves the original as it is."
    )
    return True


def _fall_back(name: str, has_cpu_kernel: bool) -> None:
    if not has_cpu_kernel:
        raise NotEmulatedError(f"the operator '{name}', which has no CPU kernel,")
    text = f"The operator '{name}' is not currently supported on the NPU backend"
    if os.environ.get("TORCH_NPU_FALLBACK_CPU_DISABLE") == "1":
        raise to_exception(
            Failure(f"{text}, and the fallback to the CPU is disabled.", *_UNSUPPORTED)
        )
    warn_once(f"CAUTION: {text} and will fall back to run on the CPU.")


HOOKS: dict[str, Callable[..., Any]] = {
    "refuse": _refuse,
    "refuse_mixed_devices": _refuse_mixed_devices,
    "replace_double": _replace_double,
    "view_needs_a_copy": _view_needs_a_copy,
    "fall_back": _fall_back,
}
