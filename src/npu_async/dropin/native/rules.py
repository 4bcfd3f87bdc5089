"""The core's rules as hooks: these only give its failures and warnings a real process's form."""

import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from npu_async.checks.state.hooks import never_compiled
from npu_async.device import formats
from npu_async.dropin import environment
from npu_async.dropin.native.load import native
from npu_async.dropin.notes import note
from npu_async.errors import ErrCode, Failure
from npu_async.events.program_warnings import warn_the_program
from npu_async.hccl import support
from npu_async.ops import device_rules, indices, rulings
from npu_async.ops.calls import OpCall, op_named
from npu_async.ops.signature import Signature
from npu_async.ops.workspace_of import OpWorkspace, workspace_bytes
from npu_async.settings.environment import Settings, read_settings

P = ParamSpec("P")
T = TypeVar("T")
_warned: set[str] = set()


def setting(*names: str) -> Settings:
    """Return the settings from these variables alone, as the program has them now."""
    return _settings_of(tuple((name, os.environ[name]) for name in names if name in os.environ))


@functools.lru_cache(maxsize=64)
def _settings_of(variables: tuple[tuple[str, str], ...]) -> Settings:
    return read_settings(dict(variables))


def errors_are_compact() -> bool:
    return setting("TORCH_NPU_COMPACT_ERROR_OUTPUT").compact_errors


def to_exception(failure: Failure) -> Exception:
    """Return a failure as torch_npu would raise it in this process."""
    return failure.as_raised(native.current_device(), environment.rank_id(), errors_are_compact())


def warn_once(text: str) -> None:
    if text not in _warned:
        _warned.add(text)
        if environment.warnings_are_shown():
            warn_the_program(text)


def _raising(rule: Callable[P, T]) -> Callable[P, T]:
    """Return the rule such that it raises a `Failure` as the program is to see it."""

    def hook(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return rule(*arguments, **options)
        except Failure as failure:
            raise to_exception(failure) from None

    return never_compiled(hook)  # an op may run between the graphs of a compiled function


class _ThisProcess:
    """Tells the op table's rules of this process, whose variables a program may change."""

    gelu_is_tanh = True

    @property
    def chip_family(self) -> str:
        return environment.chip().family

    @property
    def refusals_only_warn(self) -> bool:
        return setting("NPU_ASYNC_OPERATOR_REFUSALS").refusals_only_warn

    @property
    def allows_fallback(self) -> bool:
        return setting("TORCH_NPU_FALLBACK_CPU_DISABLE").allows_fallback

    def warn(self, text: str) -> None:
        warn_once(text)

    def note(self, text: str) -> None:
        note(text)


this_process = _ThisProcess()


def set_gelu_is_tanh(is_tanh: bool) -> None:
    this_process.gelu_is_tanh = is_tanh
    native.forget_rulings()


@_raising
def rule_on(op: str, overload: str, signature: Signature) -> rulings.Ruling:
    return rulings.ruling_for(op_named(f"{op}.{overload}"), signature, this_process)


@never_compiled
def workspace_of(op: str, overload: str, arguments: list[Any]) -> OpWorkspace:
    vector_cores = environment.chip().vector_cores
    nbytes = workspace_bytes(op_named(f"{op}.{overload}"), arguments, vector_cores)
    if not nbytes:
        return OpWorkspace(0, is_apart=False)
    is_apart = setting("TASK_QUEUE_ENABLE", "ASCEND_LAUNCH_BLOCKING").keeps_workspaces_apart
    return OpWorkspace(nbytes, is_apart)


def has_bad_index(op: str, overload: str, arguments: list[Any]) -> bool:
    call = OpCall(op_named(f"{op}.{overload}"), tuple(arguments), {})
    return indices.has_bad_index(call)


@never_compiled
def runs_on_the_cpu(op: str, overload: str) -> bool:
    return rulings.runs_on_the_cpu(op_named(f"{op}.{overload}"))


@never_compiled
def has_sharding_rule(op: str, overload: str, tensor: Any) -> bool:
    dispatcher = getattr(tensor, "_op_dispatcher", None)  # Only a DTensor has one.
    if dispatcher is None:
        return False
    return op_named(f"{op}.{overload}") in dispatcher.sharding_propagator.op_strategy_funcs


@_raising
def fall_back(op: str, has_cpu_kernel: bool) -> None:
    rulings.rule_on_missing_kernel(op_named(op), has_cpu_kernel, this_process)


@_raising
def keeps_inf_and_nan() -> bool:
    modes = setting("INF_NAN_MODE_ENABLE", "INF_NAN_MODE_FORCE_DISABLE").inf_nan
    return device_rules.keeps_inf_and_nan(environment.chip().family, *modes)


sync_debug_mode = 0


@_raising
def report_sync() -> None:
    """Warn or raise for an op that waits, as `set_sync_debug_mode` has asked."""
    text = "called a synchronizing NPU operation"
    if sync_debug_mode == 2:
        raise Failure(text, ErrCode.ACL)
    if sync_debug_mode:
        warn_the_program(text)


view_needs_a_copy = functools.partial(formats.view_needs_a_copy, warn=warn_once)
check_rng_offset = _raising(device_rules.check_rng_offset)
check_rng_state = _raising(device_rules.check_rng_state)
refuse_capture = device_rules.refuse_capture
refuse_in_capture = _raising(device_rules.refuse_in_capture)
refuse_collective = _raising(support.refuse_collective)
refuse_event_device = _raising(device_rules.refuse_event_device)
refuse_layout = device_rules.refuse_layout
refuse_resize = _raising(device_rules.refuse_resize)
