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
    """Run `function` under autograd, and return the gradients of the named arguments.

    This is for use within a kernel, where autograd is switched off.
    """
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
    """A kernel that autograd records, with a second kernel for its backward."""

    def __init__(self, name: str, function: Callable[..., Any], derivative: Derivative) -> None:
        super().__init__(name, function)
        self.derivative = derivative
        self.backward = Kernel(f"{name}_backward.derived", self._differentiate)

    def record(self, arguments: Arguments) -> Outputs:
        """Launch the kernel, as a node of autograd's graph if any input needs a gradient."""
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
    """The node that stands for one launch of a kernel in autograd's graph."""

    @staticmethod
    def forward(
        ctx: Any, kernel: DifferentiableKernel, arguments: Arguments, names: list[str], *_: Tensor
    ) -> tuple[Any, ...]:
        """Launch the kernel, and save the arguments with which its backward runs it again."""
        outputs, derivative = kernel.launch(arguments), kernel.derivative
        replaced = derivative.saved(arguments, outputs) if derivative.saved else {}
        ctx.call, tensors = pack(arguments | replaced)
        ctx.kernel, ctx.names = kernel, names
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        others = [output for index, output in enumerate(outputs) if index not in derivative.outputs]
        ctx.mark_non_differentiable(*(output for output in others if output is not None))
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Any, ...]:
        """Launch the backward kernel, and return a gradient for each named input."""
        if all(gradient is None for gradient in given):
            return None, None, None, *(None for _ in ctx.names)
        arguments = unpack(ctx.call, ctx.saved_tensors)
        found = ctx.kernel.backward(names=ctx.names, given=given, arguments=arguments)
        return None, None, None, *found
