"""A process's part in `npu-async plan`: it watches two steps, and logs its peaks."""

import contextlib
import os
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from npu_async.checks.state import hooks
from npu_async.checks.state.names import own_shard, own_tensors
from npu_async.checks.state.registry import Registry
from npu_async.device.allocator import Allocator
from npu_async.dropin.native.load import native
from npu_async.dropin.process.bridge import Bridge
from npu_async.dropin.process.holders import Holders
from npu_async.dropin.process.stepping import StepWatch, is_in_backward
from npu_async.dropin.shapes.predictions import has_made_up_routing
from npu_async.events.inputs import CYCLE_PASS, BackwardBegan, Collective, Synchronize
from npu_async.events.memory import MemoryPeaks
from npu_async.hccl.group import Group
from npu_async.runtime.holdings.long_steps import PassCount, StepHighs
from npu_async.runtime.holdings.origins import BACKWARD, FORWARD, Origin
from npu_async.runtime.holdings.peaks import PeakWatch
from npu_async.runtime.holdings.roles import Found, weights_of
from npu_async.runtime.holdings.sorting import ModuleNames
from npu_async.runtime.holdings.steps import MOST_BACKWARD_PASSES

T = TypeVar("T")
# A rank that is done sleeps so long on the job's clock, in which the launcher ends the job. If
# other ranks still need it, the clock skips and it goes on.
_PAUSE_SECONDS = 10
_MOST_AWAITED = 16  # parameters whose gradients are looked for


class PlanningHolders(Holders):
    """Traces every block, and finds the roles while the tensors are there to be found."""

    def __init__(self, bridge: Bridge, registry: Registry) -> None:
        super().__init__(bridge, registry)
        self._watches: list[PeakWatch] = []
        self._names = ModuleNames(())
        self._awaited: deque[weakref.ref[Tensor]] = deque(maxlen=_MOST_AWAITED)
        self._last_node: object = None  # by its numbers, since a node keeps its tensors alive
        self._backward_passes: set[int] = set()
        self._has_reported = self._has_paused = False
        self._passes = PassCount()
        self._highs: list[StepHighs] = []
        self._stepping_stream = (0, 0)  # the device and the stream of an optimizer's latest step
        # A fault may be aimed at any part of the two steps.
        self._needs_whole_steps = bool(self._process.job.plan.waiting)
        self._process.on_new_allocator += (self._watch,)
        self._step_watch = StepWatch(registry, self._is_activation)
        self._listening = contextlib.ExitStack()
        self._listening.enter_context(hooks.before_forwards(self._step_watch.before_forward))

    def before_step(self, optimizer: Optimizer) -> None:
        """Find the gradients, which are gone after the step."""
        if self._is_worth_a_search(optimizer):
            self._find_roles(with_wrappers=True)
        if self._passes.step == 1 and (passes := self._passes.begun):
            self._for_each_device(lambda highs: highs.before_optimizers(passes))

    def after_step(self, optimizer: Optimizer) -> None:
        """Count the step, and log the peaks if the plan needs no more."""
        self._step_watch.after_step(optimizer)
        if self._is_worth_a_search(optimizer):
            self._step_watch.read_state()
            self._find_roles(with_wrappers=False)
        super().after_step(optimizer)
        self._passes.end_step()
        if self._passes.step == 2:
            self._for_each_device(StepHighs.after_an_optimizer)
        device = self._process.log.device or 0
        self._stepping_stream = device, native.current_stream(device)
        optimizers, has_modules = self._registry.optimizers, bool(self._registry.modules)
        if not self._has_paused and self._steps.is_enough(optimizers, has_modules):
            self._has_paused = True
            self._wait_for_stream()
            self._report(has_ended=False)
            time.sleep(_PAUSE_SECONDS)

    def before_zero_grad(self) -> None:
        """Note a first step that drops gradients, as after a warm-up. The second will differ."""
        self._needs_whole_steps |= self._passes.step == 1 and self._passes.begun > 0

    def note_call(self, call: Collective, group: Group) -> None:
        self._step_watch.note_call(call, group)

    def note_death(self, dying: object) -> None:
        """Find a dying module's tensors, since a model often dies with the main function."""
        if isinstance(dying, Module):
            self._note_weights(dying)
            for _, parameter in own_tensors(dying, "_parameters"):
                self._note_roles(_gradient_of(parameter))

    def at_end(self) -> None:
        """Log the peaks of a program that has ended before its steps were made."""
        self._report(has_ended=True)

    def _report(self, has_ended: bool, is_within_a_step: bool = False) -> None:
        """Log the peaks, unless that has been done."""
        if self._has_reported:
            return
        self._has_reported = True
        self._listening.close()
        if self._steps.most and not (has_ended or is_within_a_step):
            self._step_watch.read_state()
        self._find_roles(with_wrappers=True)
        found = self._bridge.do(lambda: [watch.peak(self._names) for watch in self._watches])
        size = os.environ.get("WORLD_SIZE", "")
        world_size = int(size) if size.isdecimal() else 0
        if torch.distributed.is_initialized():
            world_size = torch.distributed.get_world_size()
        report = MemoryPeaks(
            peaks=tuple(filter(None, found)),
            steps=self._steps.most,
            has_ended=has_ended,
            idle_optimizers=self._steps.idle(self._registry.optimizers),
            world_size=world_size,
            has_had_a_pass=self._steps.has_had_a_pass,
            has_made_up_routing=has_made_up_routing(),
            training=self._step_watch.training(is_within_a_step),
        )
        if is_within_a_step:
            report.passes_run = self._passes.begun - 1
            report.passes_of_a_step = self._passes.of_first_step
        self._bridge.call(report)

    def _wait_for_stream(self) -> None:
        """Wait as a read of the loss would, so that a hang or an error of the steps shows."""
        device, stream = self._stepping_stream
        self._bridge.call(Synchronize(device=device, stream=stream))

    def _begin_backward(self) -> None:
        """Log that a pass begins, and log the peaks if the rest of a long step would add nothing.

        The rank then goes on until the launcher ends the job, since others may need it.
        """
        step, begun = self._passes.step, self._passes.begun
        if step > 2 or self._needs_whole_steps:
            return
        self._bridge.call(BackwardBegan(step, begun))
        self._for_each_device(lambda highs: highs.end_pass(step, begun - 1))
        if begun == CYCLE_PASS:
            self._step_watch.begin_cycle()
        if (
            self._passes.may_stop
            and self._steps.has_each_stepped_once(self._registry.optimizers)
            and all(self._for_each_device(lambda highs: highs.has_peaked(begun)))
        ):
            self._wait_for_stream()
            self._report(has_ended=False, is_within_a_step=True)

    def _for_each_device(self, action: Callable[[StepHighs], T]) -> list[T]:
        return self._bridge.do(lambda: list(map(action, self._highs)))

    def _watch(self, allocator: Allocator) -> None:
        self._watches.append(PeakWatch(allocator, self._origins))
        self._highs.append(StepHighs(allocator))

    def _is_activation(self, block: int | None) -> bool:
        origin = self._origins.by_block.get(block or 0)
        return origin is not None and self._origins.role_of(origin) == "activations"

    def _traces_every_block(self) -> bool:
        return True

    def _is_worth_a_search(self, optimizer: Optimizer) -> bool:
        """Return whether to search at this step. Within a backward pass there may be hundreds."""
        return not (self._has_reported or is_in_backward()) and self._steps.is_new_step(optimizer)

    def _see_origin(self, origin: Origin) -> None:
        """Name a new block's module, and find the tensors that may be there only now."""
        origin.step = self._steps.current
        super()._see_origin(origin)
        if self._has_reported or origin.phase not in (FORWARD, BACKWARD):
            return
        if origin.module is not None and (module := origin.module()) is not None:
            if not self._names.knows(module) and self._registry.has_module(module):
                self._names = ModuleNames(self._registry.modules)
                self._find_roles(with_wrappers=False)
            origin.name = self._names.name_of(origin)
            self._note_weights(module)
        if origin.phase == BACKWARD:
            self._step_watch.note_backward()
            self._follow_gradients()
            task = torch._C._current_graph_task_id()
            if self._passes.note_task(task, sys._getframe()):
                self._begin_backward()
            if not self._registry.has_had_an_optimizer:
                self._backward_passes.add(task)
                if len(self._backward_passes) > MOST_BACKWARD_PASSES:
                    self._report(has_ended=False)

    def _note_weights(self, module: Module) -> None:
        """Find a module's own weights. This runs for each block, and seldom finds a new one."""
        tensors = own_tensors(module, "_parameters") + own_tensors(module, "_buffers")
        if all(self._origins.is_found(native.block_of(tensor)) for _, tensor in tensors):
            return
        path = self._names.path_of(module)
        self._note_roles(weights_of(module, f"{path}." if path else ""))

    def _follow_gradients(self) -> None:
        """Find the gradients that have just come, since a sharding wrapper soon frees them."""
        for reference in tuple(self._awaited):
            parameter = reference()
            if parameter is not None and parameter.is_leaf and parameter.grad is not None:
                self._note_roles(_gradient_of(parameter))
        node = torch._C._current_autograd_node()
        place = torch._C._current_graph_task_id(), node and node._sequence_nr()
        if place == self._last_node:
            return
        self._last_node = place
        awaited = {id(reference()) for reference in self._awaited}
        for parameter in _leaves_near(node):
            if id(parameter) not in awaited:
                self._awaited.append(weakref.ref(parameter))


def _gradient_of(parameter: Tensor) -> Iterator[Found]:
    if parameter.is_leaf and (gradient := parameter.grad) is not None:
        yield Found(own_shard(gradient), "gradients", "grad")


def _leaves_near(node: Any, hops: int = 2) -> Iterator[Tensor]:
    """Yield the parameters that a node of autograd passes gradients to, as through a transpose."""
    for following, _ in node.next_functions if node is not None else ():
        if isinstance(parameter := getattr(following, "variable", None), torch.nn.Parameter):
            yield parameter
        elif hops > 1:
            yield from _leaves_near(following, hops - 1)
