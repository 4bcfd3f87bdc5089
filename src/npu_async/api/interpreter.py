"""The async API's interpreter of the op table, for the ops of a launched function.

Those run on CPU tensors. So the kernels that a script's device has are registered here for two
spare dispatch keys, which are switched on while the function runs.
"""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from npu_async.api.launch_kernels import run_on_device
from npu_async.api.rank_client import RankClient
from npu_async.errors import Failure
from npu_async.ops import launch_key, overloads
from npu_async.ops.autocast import Autocaster, autocast_ops
from npu_async.ops.calls import OpCall, op_named, operand_of, traits_of, with_scalars_restored
from npu_async.ops.declare import raise_refusals_as
from npu_async.ops.indices import has_bad_index
from npu_async.ops.kernel import NAMESPACE, has_values, on_each_kernel
from npu_async.ops.row import Runs
from npu_async.ops.rulings import Ruling, ruling_for
from npu_async.ops.signature import Operand
from npu_async.ops.table import row_of

_DEVICE = "npu"  # within a launch, a host tensor cannot be told from the device's
_CPU_AUTOCAST = DispatchKeySet(DispatchKey.AutocastCPU)
_ABOVE_AUTOGRAD = DispatchKeySet(launch_key.ABOVE_AUTOGRAD_KEY)
_CHOICES = (torch.dtype, torch.memory_format)  # the other arguments that a signature has
# It is None on torch's own threads, which inherit the dispatch keys from a launch.
_CURRENT: contextvars.ContextVar["Interpreter | None"] = contextvars.ContextVar(
    "npu_async launch", default=None
)


class _Known(NamedTuple):
    """A lasting ruling, and whether the calls that it is for need their arguments adjusted."""

    ruling: Ruling
    adjusts: bool


# Describing a call takes longer than a small op, so rulings are remembered by the call's outline.
_known_rulings: dict[Hashable, _Known] = {}


class Interpreter:
    """Applies the op table to the ops of one launch."""

    def __init__(self, client: RankClient) -> None:
        self.bad_index: Exception | None = None  # the error that is the device's, not the call's
        self.is_fetching_a_cast = False
        self._client = client
        settings = client.process.backend.settings
        self.chip_family = client.process.job.topology.chip.family
        self.gelu_is_tanh = settings.gelu_is_tanh
        self.refusals_only_warn = settings.refusals_only_warn
        self.allows_fallback = settings.allows_fallback

    def warn(self, text: str) -> None:
        self._client.warn_once(text)

    def note(self, text: str) -> None:
        self._client.note_once(text)

    def to_exception(self, failure: Failure) -> Exception:
        return self._client.process.host.to_exception(failure)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Send this thread's ops to the interpreter while this lasts."""
        _register_kernels()
        token = _CURRENT.set(self)
        try:
            with (
                torch._C._IncludeDispatchKeyGuard(launch_key.ABOVE_AUTOGRAD_KEY),
                torch._C._IncludeDispatchKeyGuard(launch_key.DEVICE_KEY),
            ):
                yield
        finally:
            _CURRENT.reset(token)

    def run(
        self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], packs_above: int
    ) -> Any:
        """Run a call that the rules have accepted."""
        return run_on_device(self._client, op, args, kwargs, packs_above)

    def cast(self, dtype: torch.dtype, tensor: Tensor) -> Tensor:
        """Cast a tensor as autocast does, which casts a weight once however often it is used."""
        if dtype is torch.float32:
            return tensor.to(dtype)
        # Python cannot reach that cache. So the CPU's autocast is given an op that it casts for,
        # and `_run_above_autograd` returns the argument in place of running the op.
        unused = torch.empty(0, dtype=dtype)
        self.is_fetching_a_cast = True
        try:
            cast: Tensor = torch.ops.aten.prelu.default.redispatch(_CPU_AUTOCAST, tensor, unused)
        finally:
            self.is_fetching_a_cast = False
        return cast

    def apply_rules(self, call: OpCall) -> Ruling | None:
        """Raise what the device would, or else adjust the call's arguments.

        It returns None for a call on tensors that have no values, which are on no device.
        """
        if not all(has_values(tensor) for _, tensor in call.tensors()):
            call.restore_scalars()
            return None
        outline = self.outline(call.op.name(), call.args, call.kwargs)
        known = _known_rulings.get(outline)
        ruling = self._rule_on(call) if known is None else known.ruling
        call.restore_scalars()
        call.adjust(ruling)
        if known is None and ruling.is_lasting:
            _known_rulings[outline] = _Known(ruling, call.is_changed)
        return ruling

    def outline(self, op: str, args: Iterable[Any], kwargs: dict[str, Any]) -> Hashable:
        """Return a key that two calls share only if they get the same ruling."""
        values = self._outlines_of((*args, *kwargs.values()), row_of(op).has_rules_on_formats)
        return op, self.chip_family, self.gelu_is_tanh, *kwargs, *values

    def _outlines_of(self, values: Iterable[Any], with_formats: bool) -> list[object]:
        outlines: list[object] = []
        for value in values:
            if isinstance(value, Tensor):
                traits = self._operand_of(0, value) if with_formats else traits_of(value)
                outlines.append((traits, value.is_meta))
            elif isinstance(value, list):
                outlines.append(tuple(dict.fromkeys(self._outlines_of(value, with_formats))))
            elif isinstance(value, _CHOICES):
                outlines.append(value)
            else:
                outlines.append(type(value))
        return outlines

    def _rule_on(self, call: OpCall) -> Ruling:
        try:
            return ruling_for(call.op, call.signature(_DEVICE, self._operand_of), self)
        except Failure as failure:
            raise self.to_exception(failure) from None

    def _operand_of(self, position: int, tensor: Tensor) -> Operand:
        # The tensors that `torch.func` wraps have no storage.
        record = self._client.storage_record(tensor) if torch._C._has_storage(tensor) else None
        if record is None or not record.descriptor.format.is_internal:
            return operand_of(position, tensor, _DEVICE, None)
        return operand_of(position, tensor, _DEVICE, int(record.descriptor.format))


class _DeviceKernel:
    """Applies the rules and runs the CPU's kernel, whose own steps the device does not see."""

    def __init__(self, name: str) -> None:
        self._name = name

    @functools.cached_property
    def _op(self) -> OpOverload:
        return op_named(self._name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with launch_key.without_rules():
            interpreter = _CURRENT.get()
            if interpreter is None:
                return self._op(*with_scalars_restored(self._op, args, kwargs), **kwargs)
            known = _known_rulings.get(interpreter.outline(self._name, args, kwargs))
            if known is not None and not known.adjusts:
                ruling = known.ruling
            else:
                call = OpCall(self._op, args, kwargs)
                if (applied := interpreter.apply_rules(call)) is None:
                    return self._op(*call.args, **call.kwargs)
                ruling, args, kwargs = applied, tuple(call.args), call.kwargs
            try:
                results = interpreter.run(self._op, args, kwargs, ruling.packs_above)
            except (IndexError, RuntimeError) as error:
                if ruling.checks_indices_late and has_bad_index(OpCall(self._op, args, kwargs)):
                    interpreter.bad_index = error
                raise
            return results if ruling.result_dtype is None else results.to(ruling.result_dtype)


def _run_fused(op: OpOverload, *args: Any) -> Any:
    """Run a fused operator's kernel, which has checks of its own in place of a ruling."""
    with launch_key.without_rules():
        interpreter = _CURRENT.get()
        return op(*args) if interpreter is None else interpreter.run(op, args, {}, sys.maxsize)


def _ruled(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpCall:
    """Return the call as the rules leave it, if this thread is in a launch."""
    call = OpCall(op, args, kwargs)
    if (interpreter := _CURRENT.get()) is not None:
        interpreter.apply_rules(call)
    return call


def _run_composed(op: OpOverload, composed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = _ruled(op, args, kwargs)
    return composed(*call.args, **call.kwargs)


def _run_above_autograd(
    op: OpOverload, is_cast: bool, keys: DispatchKeySet, *args: Any, **kwargs: Any
) -> Any:
    """Apply the device's autocast in place of the CPU's, and the rules of a composite op."""
    interpreter = _CURRENT.get()
    if interpreter and interpreter.is_fetching_a_cast and op is torch.ops.aten.prelu.default:
        return args[0]
    if interpreter and is_cast and torch.is_autocast_enabled("cpu"):
        autocaster = Autocaster("cpu", "AutocastCPU", interpreter.cast)
        return autocaster.run(op, *with_scalars_restored(op, args, kwargs), **kwargs)
    below = keys.remove(launch_key.ABOVE_AUTOGRAD_KEY).remove(DispatchKey.AutocastCPU)
    if row_of(op.name()).allocates:
        call = _ruled(op, args, kwargs)
        # What it allocates in turn is torch's choice and not the program's.
        with torch._C._ExcludeDispatchKeyGuard(_ABOVE_AUTOGRAD):
            return op.redispatch(below, *call.args, **call.kwargs)
    if not overloads.runs_by_steps(op):
        return op.redispatch(below, *with_scalars_restored(op, args, kwargs), **kwargs)
    if (composed := overloads.composed_kernel(op)) is not None:
        return _run_composed(op, composed, *args, **kwargs)
    call = _ruled(op, args, kwargs)
    return op.redispatch(below, *call.args, **call.kwargs)


def _exception_in_a_launch(failure: Failure) -> Exception | None:
    interpreter = _CURRENT.get()
    return None if interpreter is None else interpreter.to_exception(failure)


@functools.cache
def _register_kernels() -> list[torch.library.Library]:
    """Register the kernels for both keys, once. They last as long as the returned libraries."""
    raise_refusals_as(_exception_in_a_launch)
    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for key in (launch_key.ABOVE_AUTOGRAD, launch_key.AS_THE_DEVICE):
        everything.fallback(torch.library.fallthrough_kernel, key)

    kernels: dict[str, Callable[..., Any]] = {}
    for name in (*overloads.names_with_a_cpu_kernel(), "aten::copy_"):
        is_launched = row_of(name).runs not in (Runs.AS_A_VIEW, Runs.NEVER)
        kernels[name] = _DeviceKernel(name) if is_launched else torch.library.fallthrough_kernel
    for op, composed in overloads.composed_ops():
        kernels[op.name()] = functools.partial(_run_composed, op, composed)
    for name, kernel in kernels.items():
        aten.impl(name, kernel, launch_key.AS_THE_DEVICE)

    cast = set(autocast_ops())
    cast_on_the_cpu = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU")
    above = {*cast, *overloads.ops_run_by_steps(), *overloads.allocating_ops()}
    above |= {op_named(name) for name in cast_on_the_cpu if name.startswith("aten::")}
    for op in above:
        kernel = functools.partial(_run_above_autograd, op, op in cast)
        aten.impl(op, kernel, launch_key.ABOVE_AUTOGRAD, with_keyset=True)

    fused = torch.library.Library(NAMESPACE, "IMPL")

    def register_fused(name: str) -> None:
        fused.impl(name, functools.partial(_run_fused, op_named(name)), launch_key.AS_THE_DEVICE)

    on_each_kernel(register_fused)
    return [aten, everything, fused]
