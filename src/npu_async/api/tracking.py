"""Keeps a model's and an optimizer's tensors on the device, and counts optimizer steps."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from npu_async.api.gradients import Gradients
from npu_async.api.host_settings import HostSettings
from npu_async.api.rank_client import RankClient
from npu_async.checks.silent_corruption import SilentCheck
from npu_async.checks.state.registry import Registry
from npu_async.errors import Failure
from npu_async.events.inputs import KernelStep
from npu_async.runtime.training import Located, is_inner_step, named_tensors, optimizer_state


class Tracker:
    """Holds what `Rank.track` was given. Its rank's launches call it before and after they run."""

    def __init__(self, client: RankClient) -> None:
        self._client = client
        self.gradients = Gradients(client)
        self._optimizers: dict[torch.optim.Optimizer, RemovableHandle] = {}
        self._modules: dict[torch.nn.Module, None] = {}
        # The gradients of these tensors go on the device too, when backward makes them.
        self._leaves: dict[int, weakref.ref[torch.Tensor]] = {}
        self.registry = Registry()
        self.settings = HostSettings(self._modules.keys(), self._optimizers.keys())
        check = SilentCheck(*client.process.backend.settings.silent_check)
        self._silent_check = check if check.is_on else None

    @property
    def counts_steps(self) -> bool:
        return bool(self._optimizers)

    @property
    def parameters(self) -> list[torch.Tensor]:
        return self.gradients.parameters

    def track(
        self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None, stream: int
    ) -> None:
        """Put a model's and an optimizer's tensors on the device, and hook the optimizer's step."""
        groups = optimizer.param_groups if optimizer else []
        for parameter in (
            *model.parameters(),
            *(tensor for group in groups for tensor in group["params"]),
        ):
            self._client.adopt(parameter, stream, "param")
            self._note_leaf(parameter)
            if parameter.requires_grad:
                self.gradients.track(parameter, stream)
        self._modules.update(dict.fromkeys(model.modules()))
        self.registry.add_module(model)
        if optimizer is not None:
            self.registry.add_optimizer(optimizer)
        for buffer in model.buffers():
            self._client.adopt(buffer, stream, "buffer")
        if optimizer is not None and optimizer not in self._optimizers:
            self._optimizers[optimizer] = optimizer.register_step_pre_hook(self._on_step)
        self._adopt_optimizer_state(stream)

    def before_launch(self, op: int, arguments: Iterable[torch.Tensor]) -> None:
        """Note the settings that a launch is made with, and which arguments may get gradients."""
        self.settings.note_launch(op)
        for tensor in arguments:
            if (
                tensor.requires_grad
                and tensor.is_leaf
                and self._client.block_of(tensor) is not None
            ):
                self._note_leaf(tensor)

    def after_launch(self, stream: int) -> None:
        """Put the gradients and the optimizer state that a launch has made on the device."""
        self.gradients.restore()
        for key, reference in tuple(self._leaves.items()):
            if (leaf := reference()) is None:
                del self._leaves[key]
            elif leaf.grad is not None and leaf not in self.gradients:
                self._client.adopt(leaf.grad, stream, "grad")
        self._adopt_optimizer_state(stream)

    def release(self) -> None:
        """Leave the optimizers as they were found."""
        for hook in self._optimizers.values():
            hook.remove()

    def find_tensors(self) -> Iterator[Located]:
        """Yield the block, label and extent of each tracked tensor, for faults to aim at."""
        for named in named_tensors(self._modules, self._optimizers):
            if (block := self._client.block_of(named.tensor)) is not None:
                yield block, named.label, named.extent()

    def _note_leaf(self, tensor: torch.Tensor) -> None:
        """Remember a tensor whose gradient belongs on the device, without keeping it alive."""
        known = self._leaves.get(id(tensor))
        if known is None or known() is not tensor:
            self._leaves.pop(id(tensor), None)  # or a reused address would decide the order
            self._leaves[id(tensor)] = weakref.ref(tensor)

    def _adopt_optimizer_state(self, stream: int) -> None:
        for state in optimizer_state(self._optimizers, {}):
            self._client.adopt(state.tensor, stream, state.label)

    def _on_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Count an optimizer's step, and run the check for silent corruption."""
        if self._client.process.running is None:
            raise RuntimeError(
                "a tracked optimizer steps on its device: use rank.stream.launch(optimizer.step)"
            )
        if not is_inner_step():
            self._client.call_from_kernel(KernelStep())
        try:
            if self._silent_check is not None:
                self._silent_check.inspect(optimizer, self._client.note_once)
        except Failure as failure:
            raise self._client.process.host.to_exception(failure) from None
