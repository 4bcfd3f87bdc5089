"""The core's rules as hooks: these only give its failures and warnings a real process's form."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import torch

from npu_async.device import formats
from npu_async.dropin import environment
from npu_async.dropin.native.load import native
from npu_async.errors import ErrCode, Failure, say
from npu_async.hccl import support
from npu_async.ops import acceptance, device_rules
from npu_async.settings.environment import Settings, read_settings

P = ParamSpec("P")
T = TypeVar("T")
_warned: set[str] = set()
note: Callable[[str], None] = say  # logs a text once, from when `LazyInit.install` has set it


def setting(*names: str) -> Settings:
    """As these variables have it now. A bad value in another is not this caller's error."""
    return read_settings({name: os.environ.get(name, "") for name in names})


def errors_are_compact() -> bool:
    return setting("TORCH_NPU_COMPACT_ERROR_OUTPUT").compact_errors


def to_exception(failure: Failure) -> Exception:
    return failure.as_raised(native.current_device(), environment.rank_id(), errors_are_compact())


def warn_once(text: str) -> None:
    if text not in _warned:
        _warned.add(text)
        if environment.warnings_are_shown():
            warnings.warn(text, stacklevel=3)


def _raising(rule: Callable[P, T]) -> Callable[P, T]:
    def hook(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return rule(*arguments, **options)
        except Failure as failure:
            raise to_exception(failure) from None

    return hook


@_raising
def fall_back(op: str, has_cpu_kernel: bool) -> None:
    is_allowed = os.environ.get("TORCH_NPU_FALLBACK_CPU_DISABLE") != "1"
    device_rules.fall_back(op, has_cpu_kernel, is_allowed, warn_once)


@_raising
def keeps_inf_and_nan() -> bool:
    modes = setting("INF_NAN_MODE_ENABLE", "INF_NAN_MODE_FORCE_DISABLE").inf_nan
    return device_rules.keeps_inf_and_nan(environment.chip().family, *modes)


sync_debug_mode = 0


@_raising
def report_sync() -> None:
    text = "called a synchronizing NPU operation"
    if sync_debug_mode == 2:
        raise Failure(text, ErrCode.ACL)
    if sync_debug_mode:
        warnings.warn(text, stacklevel=3)


def _checker() -> acceptance.Checker:
    only_warns = setting("NPU_ASYNC_OPERATOR_REFUSALS").refusals_only_warn
    return acceptance.Checker(environment.chip().family, note if only_warns else None)


@_raising
def check_dtype(op: str, dtype: torch.dtype) -> None:
    _checker().dtype(op, dtype)


@_raising
def check_dimensions(op: str, count: int) -> None:
    _checker().dimensions(op, count)


@_raising
def check_second_factor(op: str, format: int, sizes: Sequence[int]) -> None:
    _checker().second_factor(op, format, sizes)


is_bad_index = acceptance.is_bad_index
cast_dtype = functools.partial(device_rules.cast_dtype, warn=warn_once)
view_needs_a_copy = functools.partial(formats.view_needs_a_copy, warn=warn_once)
check_rng_offset = _raising(device_rules.check_rng_offset)
check_rng_state = _raising(device_rules.check_rng_state)
refuse_channels_last = _raising(device_rules.refuse_channels_last)
refuse_collective = _raising(support.refuse_collective)
refuse_event_device = _raising(device_rules.refuse_event_device)
refuse_layout = device_rules.refuse_layout
refuse_mixed_devices = _raising(device_rules.refuse_mixed_devices)
