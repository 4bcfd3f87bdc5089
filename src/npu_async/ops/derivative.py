"""The backward of a kernel: a second kernel, which runs the forward again under autograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npu_async.ops.kernel import Arguments, Kernel, Outputs, has_values, listed, pack, unpack


@dataclass(frozen=True)
class Derivative:
    """Which arguments get a gradient, from which outputs, as in op-plugin's derivatives.yaml.

    `saved` replaces arguments that hardware does not keep for the backward, and that a program
    may therefore free or overwrite.
    """

    inputs: str
    outputs: tuple[int, ...] = (0,)
    saved: Callable[[Arguments, Outputs], Arguments] | None = None


def gradients(
    function: Callable[..., Any],
    names: Sequence[str],
    output_gradients: Sequence[Tensor | None],
    /,
    **arguments: Any,
) -> list[Tensor]:
    """Of the named arguments. For use within a kernel, where autograd is switched off."""
    if not has_values(arguments[names[0]]):
        return [torch.empty_like(arguments[name]) for name in names]
    # The program's hooks, such as activation checkpointing's, must not see these steps.
    no_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), no_hooks:
        leaves = {name: arguments[name].detach().clone().requires_grad_() for name in names}
        outputs = listed(function(**arguments | leaves))
        pairs = [
            (output, gradient)
            for output, gradient in zip(outputs, output_gradients, strict=False)
            if gradient is not None and output.requires_grad
        ]
        if not pairs:
            return [torch.zeros_like(leaf) for leaf in leaves.values()]
        results, given = zip(*pairs, strict=True)
        return list(torch.autograd.grad(results, [*leaves.values()], given, materialize_grads=True))


class DifferentiableKernel(Kernel):
    def __init__(self, name: str, function: Callable[..., Any], derivative: Derivative) -> None:
        super().__init__(name, function)
        self.derivative = derivative
        self.backward = Kernel(f"{name}_backward.derived", self._differentiate)

    def record(self, arguments: Arguments) -> Outputs:
        names = [
            name
            for name in self.derivative.inputs.split()
            if arguments.get(name) is not None and arguments[name].requires_grad
        ]
        if not names or not torch.is_grad_enabled():
            return self.launch(arguments)
        function: Any = _Recorded
        return list(function.apply(self, arguments, names, *map(arguments.get, names)))

    def _follows_steps(self) -> bool:
        return torch.is_grad_enabled()

    def _differentiate(self, names: list[str], given: Outputs, arguments: Arguments) -> Outputs:
        return gradients(self.function, names, given, **arguments)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: DifferentiableKernel, arguments: Arguments, names: list[str], *_: Tensor
    ) -> tuple[Any, ...]:
        outputs, derivative = kernel.launch(arguments), kernel.derivative
        replaced = derivative.saved(arguments, outputs) if derivative.saved else {}
        ctx.call, tensors = pack(arguments | replaced)
        ctx.kernel, ctx.names = kernel, names
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        others = [each for at, each in enumerate(outputs) if at not in derivative.outputs]
        ctx.mark_non_differentiable(*(each for each in others if each is not None))
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Any, ...]:
        if all(each is None for each in given):
            return (None,) * (3 + len(ctx.names))
        arguments = unpack(ctx.call, ctx.saved_tensors)
        found = ctx.kernel.backward(names=ctx.names, given=given, arguments=arguments)
        return None, None, None, *found
