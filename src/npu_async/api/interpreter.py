"""The async API's interpreter of the op table, for the ops of a launched function.

Those run on CPU tensors. A dispatch mode sees them below autograd, as a script's device does.
Autocast and the ops that run by steps are met above it, by kernels for the launch key.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from npu_async.api.host_kernels import run_kernel
from npu_async.api.mode_stack import restack
from npu_async.api.rank_client import RankClient
from npu_async.errors import Failure
from npu_async.ops import overloads
from npu_async.ops.autocast import Autocaster, autocast_ops
from npu_async.ops.calls import OpCall, op_named, operand_of
from npu_async.ops.indices import has_bad_index
from npu_async.ops.launch_key import LAUNCH_KEY, LAUNCH_KEY_NAME
from npu_async.ops.row import Runs
from npu_async.ops.rulings import Operand, Ruling, Signature, ruling_for
from npu_async.ops.table import row_of

_DEVICE = "npu"  # within a launch, a host tensor cannot be told from the device's
_AUTOCASTER = Autocaster("cpu", "AutocastCPU", lambda dtype, tensor: tensor.to(dtype))
_CURRENT: contextvars.ContextVar["Interpreter"] = contextvars.ContextVar("npu_async launch")
_lasting_rulings: dict[tuple[OpOverload, Signature, str, bool], Ruling] = {}


class Interpreter(TorchDispatchMode):
    """Applies the op table to the ops of one launch."""

    supports_higher_order_operators = True

    def __init__(self, client: RankClient) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.bad_index: Exception | None = None  # the error that is the device's, not the call's
        self._client = client
        self._is_nested = False
        settings = client.process.backend.settings
        self.chip_family = client.process.job.topology.chip.family
        self.gelu_is_tanh = settings.gelu_is_tanh
        self.refusals_only_warn = settings.refusals_only_warn
        self.allows_fallback = settings.allows_fallback

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Say no, since torch would otherwise take seconds to import dynamo at the first op."""
        return False

    def warn(self, text: str) -> None:
        self._client.warn_once(text)

    def note(self, text: str) -> None:
        self._client.note_once(text)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Act under all other modes, so that those see the ops as the program has called them."""
        _register_above_autograd()
        token = _CURRENT.set(self)
        try:
            with torch._C._IncludeDispatchKeyGuard(LAUNCH_KEY), self:
                restack(lambda stack: [self, *stack[:-1]])
                try:
                    yield
                finally:
                    restack(lambda stack: [*(mode for mode in stack if mode is not self), self])
        finally:
            _CURRENT.reset(token)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the wrapper's own dispatch comes back with plain tensors
        if not _is_in_the_table(func):
            return func(*args, **kwargs or {})
        call = OpCall(func, args, kwargs or {})
        row, steps_key = row_of(func.name()), overloads.composite_key(func)
        if steps_key is not None and not overloads.has_rules_before_its_steps(func):
            return self._run_steps(call, steps_key)
        ruling = self.apply_rules(call)
        if (composed := overloads.composed_kernel(func)) is not None:
            with self:
                return composed(*call.args, **call.kwargs)
        if steps_key is not None and not row.is_a_copy_in_place:
            return self._run_steps(call, steps_key, is_nested=row.runs is Runs.ON_MEMORY)
        packs_above = None if row.runs is Runs.ON_MEMORY else ruling.packs_above
        try:
            results = run_kernel(call, packs_above)
        except (IndexError, RuntimeError) as error:
            if has_bad_index(call):
                self.bad_index = error
            raise
        return results if ruling.result_dtype is None else results.to(ruling.result_dtype)

    def apply_rules(self, call: OpCall) -> Ruling:
        """Raise what the device would, or else adjust the call's arguments."""
        signature = call.signature(_DEVICE, self._operand_of, self._is_nested)
        key = call.op, signature, self.chip_family, self.gelu_is_tanh
        if (ruling := _lasting_rulings.get(key)) is None:
            try:
                ruling = ruling_for(call.op, signature, self)
            except Failure as failure:
                raise self._client.process.host.to_exception(failure) from None
            if ruling.is_lasting:
                _lasting_rulings[key] = ruling
        call.restore_scalars()
        call.adjust(ruling)
        return ruling

    def _operand_of(self, position: int, tensor: Tensor) -> Operand:
        record = self._client.storage_record(tensor)
        is_internal = record is not None and record.descriptor.format.is_internal
        format = int(record.descriptor.format) if record and is_internal else None
        return operand_of(position, tensor, _DEVICE, format)

    def _run_steps(self, call: OpCall, key: DispatchKey, is_nested: bool = False) -> Any:
        """Run the kernel that makes an op of others, and see those too."""
        reentering: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if key == DispatchKey.CompositeImplicitAutograd:
            # In inference mode such an op gets here although its steps have yet to meet autocast.
            reentering = torch.overrides.enable_reentrant_dispatch()
        call.restore_scalars()
        was_nested, self._is_nested = self._is_nested, self._is_nested or is_nested
        try:
            with self, reentering:
                return call.op._op_dk(key, *call.args, **call.kwargs)
        finally:
            self._is_nested = was_nested


@functools.cache
def _is_in_the_table(op: Any) -> bool:
    """Return whether it is one of torch's own ops, and does more than make a view."""
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return False
    if not torch._C._dispatch_has_kernel(op.name()):
        return False  # it only asks a tensor for its sizes or the like
    if op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
        return True  # whether it gives a view may depend on its arguments
    is_a_view = op.is_view or torch.Tag.inplace_view in op.tags
    return not is_a_view and row_of(op.name()).runs not in (Runs.AS_A_VIEW, Runs.NEVER)


def _above_autograd(
    op: OpOverload, is_cast: bool, keys: torch._C.DispatchKeySet, *args: Any, **kwargs: Any
) -> Any:
    """Apply the device's autocast in place of the CPU's, and the rules of an op with steps."""
    call = OpCall(op, args, kwargs)
    if is_cast and torch.is_autocast_enabled("cpu"):
        call.restore_scalars()
        return _AUTOCASTER.run(op, *call.args, **call.kwargs)
    if overloads.runs_by_steps(op):
        _CURRENT.get().apply_rules(call)
        if (composed := overloads.composed_kernel(op)) is not None:
            return composed(*call.args, **call.kwargs)
    call.restore_scalars()
    below = keys.remove(LAUNCH_KEY).remove(DispatchKey.AutocastCPU)
    return op.redispatch(below, *call.args, **call.kwargs)


@functools.cache
def _register_above_autograd() -> list[torch.library.Library]:
    """Register the launch key's kernels once. They last as long as the returned libraries."""
    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, LAUNCH_KEY_NAME)
    cast_on_the_cpu = {
        op_named(name)
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU")
        if name.startswith("aten::")
    }
    cast = set(autocast_ops())
    for op in cast | cast_on_the_cpu | set(overloads.ops_run_by_steps()):
        kernel = functools.partial(_above_autograd, op, op in cast)
        aten.impl(op, kernel, LAUNCH_KEY_NAME, with_keyset=True)
    return [aten, everything]
