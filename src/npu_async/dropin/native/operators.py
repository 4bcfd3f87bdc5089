"""Gives torch's ops their kernels on the device, as their rows in the op table say."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from npu_async.dropin.native import rules
from npu_async.dropin.native.load import native
from npu_async.errors import NotEmulatedError
from npu_async.ops import overloads
from npu_async.ops.autocast import Autocaster, autocast_ops
from npu_async.ops.calls import OpCall, op_named, operand_of
from npu_async.ops.declare import raise_refusals_as
from npu_async.ops.fallbacks import falls_back
from npu_async.ops.kernel import has_values, on_each_kernel
from npu_async.ops.row import Runs, base_name
from npu_async.ops.rows.kernels import WITH_A_KERNEL
from npu_async.ops.rulings import Ruling
from npu_async.ops.signature import Operand, Signature
from npu_async.ops.table import row_of

_AUTOCAST = "AutocastPrivateUse1"
_aten = torch.library.Library("aten", "IMPL")
_everything = torch.library.Library("_", "IMPL")
_registered_for = torch._C._dispatch_get_registrations_for_dispatch_key
_lasting_rulings: dict[tuple[OpOverload, Signature], Ruling] = {}  # on composed ops


def register_operators() -> None:
    """Register every kernel. Those for memory ops must have been registered already."""
    _register_composed()
    for op in overloads.ops_run_by_steps():
        if overloads.composed_kernel(op) is None:
            native.register_steps(op.name())
    raise_refusals_as(rules.to_exception)
    on_each_kernel(native.register_launch)
    _register_cpu_kernels()
    for name in _registered_for("PrivateUse1"):
        if name.startswith("c10d::"):
            native.watch_collective(name)
    for key in ("SparsePrivateUse1", "SparseCsrPrivateUse1"):
        _everything.fallback(_refuse_sparse_tensors, key)
    _register_autocast()


def _register_cpu_kernels() -> None:
    """Let the CPU's kernel serve each op that the device has no other for."""
    for name in sorted(overloads.names_with_a_cpu_kernel() - set(_registered_for("PrivateUse1"))):
        runs = row_of(name).runs
        if runs is Runs.AS_A_VIEW:
            native.register_view(name)
        elif _draws_on_the_host(name):
            op = op_named(name)
            on_the_host = functools.partial(_run_on_the_host, op)
            _aten.impl(op, functools.partial(_run_composed, op, on_the_host), "PrivateUse1")
        elif runs is not Runs.NEVER:
            native.register_launch(name)


def _draws_on_the_host(name: str) -> bool:
    """Return whether it is a random op that falls back, and so uses the CPU's generator."""
    if base_name(name) in WITH_A_KERNEL:  # That spares most ops a slow look-up.
        return False
    op = op_named(name)
    return any(formal.name == "generator" for formal in op._schema.arguments) and falls_back(op)


def _run_on_the_host(op: OpOverload, first: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Run an op on copies of its tensors, and copy its one result back."""
    result = op(first.cpu(), *tree_map_only(Tensor, Tensor.cpu, args), **kwargs)
    return first.copy_(result) if op._schema.is_mutable else result.to(first.device)


def _register_composed() -> None:
    for op, composed in overloads.composed_ops():
        kernel = functools.partial(_run_composed, op, composed)
        _aten.impl(op, kernel, "PrivateUse1")
        if overloads.runs_by_steps(op):
            above_autograd = functools.partial(_run_above_autograd, op, kernel)
            _aten.impl(op, above_autograd, "AutogradPrivateUse1")


def _run_above_autograd(
    op: OpOverload, steps: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Run the op's steps, unless a DTensor takes it whole and autograd need not follow them."""
    name, overload = op._schema.name, op._schema.overload_name
    if not torch.is_grad_enabled() and rules.has_sharding_rule(name, overload, args[0]):
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args, **kwargs)
    return steps(*args, **kwargs)


def _run_composed(op: OpOverload, composed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Apply the op's rules, unless it is only being traced, and compute it from other ops."""
    call = OpCall(op, args, kwargs)
    tensors = [tensor for _, tensor in call.tensors()]
    if all(map(has_values, tensors)):
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), "npu")
        call.adjust(_ruling_on(op, call.signature(str(device), _operand_of)))
    return composed(*call.args, **call.kwargs)


def _ruling_on(op: OpOverload, signature: Signature) -> Ruling:
    if (ruling := _lasting_rulings.get((op, signature))) is None:
        ruling = rules.rule_on(op._schema.name, op._schema.overload_name, signature)
        if ruling.is_lasting:
            _lasting_rulings[op, signature] = ruling
    return ruling


def _operand_of(position: int, tensor: Tensor) -> Operand:
    format = native.internal_format_of(tensor) if native.block_of(tensor) else None
    return operand_of(position, tensor, str(tensor.device), format)


def _refuse_sparse_tensors(op: object, *_: object, **__: object) -> NoReturn:
    raise NotEmulatedError(f"{op} on a sparse tensor")


def _register_autocast() -> None:
    autocaster = Autocaster("npu", _AUTOCAST, native.cached_cast)
    _everything.fallback(torch.library.fallthrough_kernel, _AUTOCAST)
    for op in autocast_ops():
        _aten.impl(op, functools.partial(autocaster.run, op), _AUTOCAST)
