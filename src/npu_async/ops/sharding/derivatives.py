"""Autograd for an operator that DTensor dispatches.

As on hardware, the backward is a call of a second operator, which needs a sharding rule of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from npu_async.errors import NotEmulatedError
from npu_async.ops.kernel import Arguments, listed

_npu: Any = torch.ops.npu


class _Formula(NamedTuple):
    """Says which operator gives the gradients of another, from that of its first result."""

    backward: str
    inputs: str  # the arguments whose gradients it returns
    gradient: str  # its name for the gradient that it is given
    result: str | None = None  # its name for the forward's second result, if it takes that


_FORMULAS = {
    "fast_gelu": _Formula("npu_fast_gelu_backward", "self", "grad"),
    "npu_fast_gelu": _Formula("npu_fast_gelu_backward", "self", "grad"),
    "npu_gelu": _Formula("npu_gelu_backward", "self", "grad_output"),
    "npu_geglu": _Formula("npu_geglu_grad", "self", "grad_output", "gelu"),
    "npu_swiglu": _Formula("npu_swiglu_backward", "self", "grad_output"),
    "npu_rms_norm": _Formula("npu_rms_norm_backward", "self gamma", "dy", "rstd"),
    "npu_rotary_mul": _Formula("npu_rotary_mul_backward", "self r1 r2", "grad"),
    "npu_moe_token_permute": _Formula(
        "npu_moe_token_permute_grad", "tokens", "grad_permuted_tokens", "sorted_indices"
    ),
    "npu_moe_token_unpermute": _Formula(
        "npu_moe_token_unpermute_grad", "permuted_tokens probs", "grad_unpermuted_tokens"
    ),
    "npu_cross_entropy_loss": _Formula(
        "npu_cross_entropy_loss_backward", "input", "grad_loss", "log_prob"
    ),
}
_CASTS = ("npu_dtype_cast", "_npu_dtype_cast")


def record(op: OpOverload, arguments: Arguments, run: Callable[[], Any]) -> Any:
    """Return the results of `run`, which calls the op below autograd, as a node of its graph."""
    names = [name for name, value in arguments.items() if getattr(value, "requires_grad", False)]
    if not names or not torch.is_grad_enabled():
        return run()
    function: Any = _Recorded
    return function.apply(op._opname, arguments, run, names, *map(arguments.get, names))


def _arguments_of_backward(formula: _Formula, arguments: Arguments, results: Any) -> Arguments:
    taken = [formal.name for formal in getattr(_npu, formula.backward).default._schema.arguments]
    found = {name: arguments[name] for name in taken if name in arguments}
    return found if formula.result is None else found | {formula.result: results[1]}


class _Recorded(torch.autograd.Function):
    """The node of one call, which keeps the DTensors that its backward operator takes."""

    @staticmethod
    def forward(
        ctx: Any,
        operator: str,
        arguments: Arguments,
        run: Callable[[], Any],
        names: Sequence[str],
        *_: Tensor,
    ) -> Any:
        results = run()
        ctx.operator, ctx.names = operator, names
        if (formula := _FORMULAS.get(operator)) is not None:
            kept = _arguments_of_backward(formula, arguments, results)
            ctx.tensor_names = [name for name, value in kept.items() if isinstance(value, Tensor)]
            ctx.save_for_backward(*map(kept.pop, ctx.tensor_names))
            ctx.options = kept
            ctx.mark_non_differentiable(*listed(results)[1:])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor | None, *_: Tensor | None) -> tuple[Any, ...]:
        if ctx.operator in _CASTS:  # Autograd casts it back.
            found = {"self": gradient}
        elif (formula := _FORMULAS.get(ctx.operator)) is None:
            raise NotEmulatedError(f"the backward of {ctx.operator} on DTensors")
        elif gradient is None:
            found = {}
        else:
            tensors = dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
            backward = getattr(_npu, formula.backward)
            results = backward(**tensors, **ctx.options, **{formula.gradient: gradient})
            found = dict(zip(formula.inputs.split(), listed(results), strict=True))
        return None, None, None, None, *map(found.get, ctx.names)
