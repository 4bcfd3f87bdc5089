"""Follows a plan's process through its passes and steps, to report its part in the training."""

import sys
import weakref
from collections.abc import Callable

import torch
from torch.nn import Module
from torch.optim import Optimizer

from npu_async.checks.state.names import modules_in, own_shard, own_tensors
from npu_async.checks.state.registry import Registry
from npu_async.dropin.native.load import native
from npu_async.events.inputs import Collective
from npu_async.events.training import Batch, GradientSum, SavedState, Training, longest_hang_timeout
from npu_async.hccl.group import Group
from npu_async.runtime.holdings.origins import modules_running
from npu_async.runtime.stepping.batches import BatchWatch, Entry, Tally, dense_tensors_in
from npu_async.runtime.stepping.saved import saved_state
from npu_async.runtime.stepping.traffic import TrafficWatch


class StepWatch:
    """Says in which part of a step each module and collective runs. Any thread may call it."""

    def __init__(self, registry: Registry, is_activation: Callable[[int | None], bool]) -> None:
        self._registry, self._is_activation = registry, is_activation
        self._batches, self._traffic = BatchWatch(), TrafficWatch()
        self._models = weakref.WeakValueDictionary[int, Module]()
        self._is_in_forward = False  # from a model's call until a backward pass begins
        self._has_had_backward = False
        self._fed: Entry | None = None  # the latest pass that was given a batch
        self._state: SavedState | None = None
        self._sums_of_last_step: tuple[GradientSum, ...] = ()
        self._hang_timeouts: dict[str, int | None] = {}  # by group

    def before_forward(self, module: Module, arguments: object) -> None:
        """Note a module's call, unless it is for an evaluation or a recomputation."""
        if is_in_backward():
            return
        if modules_running(sys._getframe(), at_most=2) > 1:
            if self._traffic.stage_peers:
                self._batches.note_arguments_of_a_stage(arguments)
            self._batches.note_module(module, arguments)
        elif torch.is_grad_enabled() and _has_parameters(module):
            self._models[id(module)], self._is_in_forward = module, True
            self._batches.begin_pass(module, arguments, self._was_received(arguments))
        else:
            self._batches.entry = None
        if (entry := self._batches.entry) is not None:
            if _is_compiled(module):
                self._batches.note_compiled(module, arguments)
            if entry.tokens or entry.samples:
                self._fed = entry

    def note_backward(self) -> None:
        """Note that a backward pass is running."""
        if self._is_in_forward:
            self._traffic.begin_backward()
        self._is_in_forward, self._has_had_backward = False, True

    def note_call(self, call: Collective, group: Group) -> None:
        """Note a collective or a message that this thread has issued."""
        ranks, traffic = tuple(group.ranks), self._traffic
        if len(ranks) < 2 or not (self._models or self._has_had_backward):
            return
        self._hang_timeouts[group.name] = group.hang_timeout
        is_in_module = modules_running(sys._getframe(), at_most=1) > 0
        if is_in_backward():
            self.note_backward()
            if not is_in_module:
                traffic.note_in_backward(call, ranks, self._fed)
        elif call.peers and not is_in_module:
            traffic.note_stage_message(call, ranks)
        elif self._is_in_forward:
            has_activations = any(self._is_activation(tensor.block) for tensor in call.inputs)
            traffic.note_in_forward(call, ranks, self._fed, has_activations)
        elif not is_in_module:
            traffic.note_between_passes(call, ranks, has_stepped=self._state is not None)

    def after_step(self, optimizer: Optimizer) -> None:
        self._is_in_forward = False
        self._batches.end_step(id(optimizer))
        self._sums_of_last_step = self._traffic.gradient_sums()

    def begin_cycle(self) -> None:
        self._batches.begin_cycle()

    def read_state(self) -> None:
        """Add up the weights and the optimizers' state, which may be gone when the program ends."""
        registry = self._registry
        models, split_over = list(self._models.values()), self._traffic.split_over
        self._state = saved_state(models, registry.modules, registry.optimizers, split_over)

    def training(self, is_within_a_step: bool) -> Training | None:
        """Return what has been seen, or None if no optimizer has stepped."""
        if self._state is None:
            return None
        traffic = self._traffic
        tally, sums = self._batches.second_step(), traffic.gradient_sums()
        if is_within_a_step:
            tally, sums = self._batches.first_cycle(), self._sums_of_last_step
        [(gatherers, gathered)] = traffic.gathered.most_common(1) or [((), 0)]
        return Training(
            batch=None if tally is None else self._batch_of(tally),
            state=self._state,
            gradient_sums=sums,
            gathered_elements=gathered,
            gathered_among=max(1, len(gatherers)),
            stage_peers=tuple(sorted(traffic.stage_peers)),
            exchanges_activations=traffic.exchanges_activations,
            hang_timeout_ns=longest_hang_timeout(self._hang_timeouts.values()),
        )

    def _was_received(self, arguments: object) -> bool:
        """Return whether another rank has sent one of these floats, as an earlier stage does."""
        if not self._traffic.stage_peers:
            return False
        floats = (
            own_shard(tensor)
            for tensor in dense_tensors_in(arguments)
            if tensor.is_floating_point()
        )
        stored = (tensor for tensor in floats if torch._C._has_storage(tensor))
        return any(self._traffic.has_received(native.block_of(tensor)) for tensor in stored)

    def _batch_of(self, tally: Tally) -> Batch:
        traffic = self._traffic
        tokens, samples = tally.tokens(), tally.samples()
        if traffic.exchanges_activations:
            # Each rank may have only a part of every sample, as under context parallelism.
            if samples:
                samples = None
            # The model may also cut up a batch that all of those ranks were given.
            if tally.usual_divisor() not in (1, len(traffic.shared_by)):
                tokens = None
        return Batch(tokens, samples, traffic.shared_by)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def _has_parameters(model: Module) -> bool:
    return any(own_tensors(module, "_parameters") for _, module in modules_in(model))


def _is_compiled(module: Module) -> bool:
    return "_orig_mod" in vars(module).get("_modules", {})
