"""Gives DTensor the sharding rules, and hands it the operators' calls.

Importing this module registers the rules, which is done as soon as a program has imported DTensor.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._op_schema import OpSchema, OpStrategy, RuntimeSchemaInfo
from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

from npu_async import patches
from npu_async.dropin.native.rules import setting
from npu_async.ops import composed
from npu_async.ops.calls import op_named
from npu_async.ops.declare import Operator
from npu_async.ops.kernel import Arguments, without_derivative
from npu_async.ops.sharding import derivatives, matmul_rules, rules
from npu_async.ops.sharding.shards import run_on_shards, shards_of
from npu_async.ops.sharding.ways import Rule

_DISPATCHER = "torch.distributed.tensor:DTensor._op_dispatcher"
_aten = torch.library.Library("aten", "IMPL")


def _by_name(op: OpOverload, args: Any, kwargs: Arguments) -> Arguments:
    """Return all of a call's arguments by name, in the order of the schema."""
    formals = op._schema.arguments
    defaults = {formal.name: formal.default_value for formal in formals}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def call_with_dtensors(row: Operator, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    """Serve as an operator's autograd kernel, for a call that has DTensors."""
    op = op_named(f"{row.library}::{row.overload}")
    if op in _HANDLERS:  # Autograd follows what they do with the shards.
        return _HANDLERS[op](op, args, kwargs)

    def dispatch() -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args, **kwargs)

    arguments = _by_name(op, args, kwargs)
    if row.has_backward:
        return derivatives.record(op, arguments, dispatch)
    results = dispatch()
    if op._schema.is_mutable:
        return results
    if isinstance(results, Tensor):
        return without_derivative(row.name, [results], arguments)[0]
    return type(results)(without_derivative(row.name, list(results), arguments))


def _strategy(rule: Rule, call: OpSchema) -> OpStrategy:
    """Turn a rule's ways into the strategies among which DTensor chooses."""
    given = _by_name(call.op, call.args_schema, call.kwargs_schema)
    tensors = {
        name: value.strategies[0].output_spec
        for name, value in given.items()
        if isinstance(value, OpStrategy)
    }
    count = len(call.op._schema.returns)
    placements: Any = [
        [*map(way.of_result, range(count)), *map(way.of_argument, tensors)]
        for way in rule(**given | tensors)
    ]
    mesh = next(iter(tensors.values())).mesh
    return expand_to_full_mesh_op_strategy(
        mesh, call, placements, input_index=count, inplace_op=call.op._schema.is_mutable
    )


def _register(op: OpOverload, rule: Rule) -> None:
    # Any argument may change the ways or the results' shapes, so all are in the key of the cache.
    keywords = [formal.name for formal in op._schema.arguments if formal.kwarg_only]
    patches.call(
        f"{_DISPATCHER}.sharding_propagator.register_op_strategy",
        op,
        functools.partial(_strategy, rule),
        RuntimeSchemaInfo(static_argnum=0, static_kwargkey=keywords or None),
    )


def _apply_own_rule(rule: Rule, op: OpOverload, args: Any, kwargs: Arguments) -> Any:
    arguments = _by_name(op, args, kwargs)
    is_attention = "head_num" in arguments

    def run(**local: Any) -> Any:
        if is_attention and "N" in (layout := local["input_layout"].upper()):
            local["head_num"] = local["query"].shape[layout.index("N")]
        return op(**local)

    return run_on_shards(str(op), run, arguments, rule(**arguments), is_attention)


def _apply_adam_w(op: OpOverload, args: Any, kwargs: Arguments) -> tuple[Tensor, ...]:
    """Step each rank's shards of the weights and their state, wherever the gradient lies."""
    out = kwargs["out"]
    op(*shards_of(args, out[0].placements), out=[tensor.to_local() for tensor in out])
    return tuple(out)


def _dropout_backward(op: OpOverload, args: Any, _: Arguments) -> Tensor:
    """Bring the gradient to the mask, which is packed into bits and so cannot be cut anew."""
    gradient, mask, scale = args
    result = op(shards_of(gradient, mask.placements), mask.to_local(), scale)
    strides = torch.empty(gradient.shape, device="meta").stride()
    return DTensor.from_local(
        result, mask.device_mesh, mask.placements, shape=gradient.shape, stride=strides
    )


def _shapes_of_matmul_backward(grad: Tensor, self: Tensor, other: Tensor, _: list[bool]) -> Any:
    """Describe both gradients, wanted or not, since a rule places both."""
    return composed.matmul_backward(grad, self, other, [True, True])


_HANDLERS: dict[OpOverload, Callable[[OpOverload, Any, Arguments], Any]] = {
    **{
        op_named(f"npu::{name}"): functools.partial(_apply_own_rule, rule)
        for name, rule in rules.OWN_RULES.items()
    },
    op_named("npu::npu_apply_adam_w.out"): _apply_adam_w,
    op_named("aten::native_dropout_backward"): _dropout_backward,
}


def _register_all() -> None:
    patches.call(f"{_DISPATCHER}._custom_op_handlers.update", _HANDLERS)
    for name, rule in rules.RULES.items():
        _register(op_named(f"npu::{name}"), rule)
    if setting("TORCH_NPU_USE_COMPATIBLE_IMPL").matmul_is_one_op:
        _aten.impl("matmul_backward", _shapes_of_matmul_backward, "Meta")
        _register(op_named("aten::matmul"), matmul_rules.matmul)
        _register(op_named("aten::matmul_backward"), matmul_rules.matmul_backward)


_register_all()
