"""The backward of a kernel, which is a second kernel, and what is saved for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npu_async.ops.costs import Cost, CostCall, CostRule
from npu_async.ops.kernel import (
    Arguments,
    Kernel,
    Outputs,
    ShapeOnly,
    has_values,
    listed,
    pack,
    unpack,
)
from npu_async.ops.workspaces import Workspace, WorkspaceCall


@dataclass(frozen=True)
class Derivative:
    """Which arguments get a gradient, from which outputs, as in op-plugin's derivatives.yaml.

    The backward keeps the call's arguments, and by default runs the forward again under autograd.
    """

    inputs: str
    outputs: tuple[int, ...] = (0,)
    # Replaces the arguments that hardware does not keep, and that a program may therefore free or
    # overwrite. It may also add outputs, for `function` to read.
    saved: Callable[[Arguments, Outputs], Arguments] | None = None
    # The other outputs that hardware keeps. They take memory, and must not be changed in place.
    keeps: tuple[int, ...] = ()
    # Returns the gradient of each of `inputs`, from those of the outputs and from what was saved.
    function: Callable[..., Outputs] | None = None
    workspace: Workspace | None = None  # of the backward, if it is not found as the forward's is


def only_shapes(*names: str) -> Callable[[Arguments, Outputs], Arguments]:
    """Return a `saved` that keeps no values of the named arguments."""

    def saved(arguments: Arguments, _: Outputs) -> Arguments:
        given = (name for name in names if arguments.get(name) is not None)
        return {name: ShapeOnly.of(arguments[name]) for name in given}

    return saved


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

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        workspace: Workspace,
        cost: CostRule,
        derivative: Derivative,
        opaque: bool,
    ) -> None:
        super().__init__(name, function, workspace, cost, opaque=opaque)
        self.derivative = derivative
        self.backward = Kernel(
            f"{name}_backward.derived",
            self._differentiate,
            self._workspace_of_backward,
            self._cost_of_backward,
            opaque=opaque,
        )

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
        if self.derivative.function is None:
            return gradients(self.function, names, given, **arguments)
        found = self.derivative.function(given, **arguments)
        return [found[self.derivative.inputs.split().index(name)] for name in names]

    def _workspace_of_backward(self, call: WorkspaceCall) -> int:
        arguments = call.arguments["arguments"] | {"given": call.arguments["given"]}
        return (self.derivative.workspace or self._workspace)(call._replace(arguments=arguments))

    def _cost_of_backward(self, call: CostCall) -> Cost:
        return self._cost(call._replace(arguments=call.arguments["arguments"], is_backward=True))


class _Recorded(torch.autograd.Function):
    """The node that stands for one launch of a kernel in autograd's graph."""

    @staticmethod
    def forward(
        ctx: Any, kernel: DifferentiableKernel, arguments: Arguments, names: list[str], *_: Tensor
    ) -> tuple[Any, ...]:
        """Launch the kernel, and save what its backward needs and what hardware keeps."""
        outputs, derivative = kernel.launch(arguments), kernel.derivative
        replaced = derivative.saved(arguments, outputs) if derivative.saved else {}
        ctx.call, tensors = pack(arguments | replaced)
        ctx.kernel, ctx.names = kernel, names
        ctx.save_for_backward(*tensors, *(outputs[index] for index in derivative.keeps))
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
