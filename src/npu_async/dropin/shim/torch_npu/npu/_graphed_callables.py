"""Turns a function's forward and backward pass into two graphs that autograd replays."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from npu_async.events.graphs import PoolId
from torch_npu.npu import utils
from torch_npu.npu.graphs import NPUGraph, graph
from torch_npu.npu.streams import Stream

Gradients = list[Tensor | None]


class _Passes:
    """One callable's two graphs, and the tensors whose addresses they read and write."""

    def __init__(self, function: Any, samples: Sequence[Any], allow_unused: bool) -> None:
        self._function, self._samples, self._allow_unused = function, samples, allow_unused
        self._arguments = tree_leaves(tuple(samples))
        if not all(isinstance(argument, Tensor) for argument in self._arguments):
            raise AssertionError("sample_args for each callable must contain only Tensors.")
        self._parameters = _parameters_of(function) if isinstance(function, nn.Module) else []
        self._inputs = [*self._arguments, *self._parameters]
        self._forward, self._backward = NPUGraph(), NPUGraph()

    def warm_up(self) -> None:
        """Run both passes, so that nothing that happens only once is captured."""
        outputs = tree_leaves(self._function(*self._samples))
        self._differentiate(outputs, _room_for_gradients(outputs))

    def capture_forward(self, pool: PoolId) -> None:
        with graph(self._forward, pool):
            self._outputs, self._structure = tree_flatten(self._function(*self._samples))

    def capture_backward(self, pool: PoolId) -> None:
        self._output_gradients = _room_for_gradients(self._outputs)
        with graph(self._backward, pool):
            self._input_gradients = self._differentiate(self._outputs, self._output_gradients)
        self._outputs = [output.detach() for output in self._outputs]

    def replay_forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        _copy_into(self._arguments, inputs)
        self._forward.replay()
        return tuple(output.detach() for output in self._outputs)

    def replay_backward(self, gradients: Sequence[Tensor]) -> Gradients:
        _copy_into(self._output_gradients, gradients)
        self._backward.replay()
        return [None if made is None else made.detach() for made in self._input_gradients]

    def __call__(self, *arguments: Any) -> Any:
        outputs = _Replayed.apply(self, *tree_leaves(arguments), *self._parameters)  # type: ignore[no-untyped-call]
        return tree_unflatten(outputs, self._structure)

    def _differentiate(self, outputs: Sequence[Tensor], gradients: Gradients) -> Gradients:
        """Return the gradient of each input that needs one, and None for the others."""
        roots = [output for output in outputs if output.requires_grad]
        if not roots:
            return [None] * len(self._inputs)
        leaves = [tensor for tensor in self._inputs if tensor.requires_grad]
        given = [gradient for gradient in gradients if gradient is not None]
        found = iter(torch.autograd.grad(roots, leaves, given, allow_unused=self._allow_unused))
        return [next(found) if tensor.requires_grad else None for tensor in self._inputs]


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, passes: _Passes, *inputs: Tensor) -> tuple[Tensor, ...]:
        context.passes = passes
        return passes.replay_forward(inputs)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *context.passes.replay_backward(gradients)


def _parameters_of(module: nn.Module) -> list[Tensor]:
    """Return a module's parameters, or raise if it has what a graph would leave out."""
    if module._backward_hooks or module._forward_hooks or module._forward_pre_hooks:
        raise AssertionError("Modules must not have hooks registered at the time they are passed.")
    if any(buffer.requires_grad for buffer in module.buffers()):
        raise AssertionError("All buffers must have ``requires_grad=False``.")
    return list(module.parameters())


def _room_for_gradients(outputs: Sequence[Tensor]) -> Gradients:
    return [torch.empty_like(output) if output.requires_grad else None for output in outputs]


def _copy_into(captured: Sequence[Tensor | None], given: Sequence[Tensor]) -> None:
    for target, source in zip(captured, given, strict=False):
        if target is not None and target.data_ptr() != source.data_ptr():
            target.copy_(source)


def _in_place_of(function: Any, passes: _Passes) -> Callable[..., Any]:
    """Return what to call instead. A module replays only in the mode that it was captured in."""
    if not isinstance(function, nn.Module):
        return passes
    was_training, eager = function.training, function.forward

    def forward(*arguments: Any) -> Any:
        return (passes if function.training == was_training else eager)(*arguments)

    function.forward = forward
    return function


def graphed(
    functions: Sequence[Any],
    samples: Sequence[Sequence[Any]],
    warm_ups: int,
    allow_unused: bool,
    pool: PoolId,
) -> list[Callable[..., Any]]:
    """Capture the passes in the order in which training runs them, since they share a pool."""
    if torch.is_autocast_enabled("npu") and torch.is_autocast_cache_enabled():
        raise RuntimeError(
            "make_graphed_callables does not support the autocast caching. Please set "
            "`cache_enabled=False`."
        )
    calls = zip(functions, samples, strict=True)
    every = [_Passes(function, arguments, allow_unused) for function, arguments in calls]
    utils.synchronize()
    with utils.stream(Stream()):
        for passes in every:
            for _ in range(warm_ups):
                passes.warm_up()
    utils.synchronize()
    for passes in every:
        passes.capture_forward(pool)
    for passes in reversed(every):
        passes.capture_backward(pool)
    return list(map(_in_place_of, functions, every))
