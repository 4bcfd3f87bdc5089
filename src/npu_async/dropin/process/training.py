"""Watches a script's modules and optimizers: for `target=` and `step=`, and for its result."""

import contextlib
import functools
import gc
import os
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.modules import module as modules
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from npu_async.checks.silent_corruption import SilentCheck
from npu_async.dropin import environment
from npu_async.dropin.native import rules
from npu_async.dropin.native.load import native
from npu_async.dropin.process.trained import Optimizers, parameters_of
from npu_async.errors import Failure, loggable
from npu_async.events.inputs import Phase
from npu_async.faults.trial import Trial
from npu_async.runtime.training import Located, is_inner_step, named_tensors, parameter_names

if TYPE_CHECKING:
    from npu_async.dropin.process.session import Session
    from npu_async.dropin.process.weights import WeightsWatch


class TrainingWatch:
    """Models exist before the runtime does, so this watches from the import of torch_npu on."""

    def __init__(self) -> None:
        self.weights: WeightsWatch | None = None  # in a job with faults
        self._session: Session | None = None
        self._silent_check: SilentCheck | None = None
        self._trained = Optimizers()
        self._trial: Trial | None = None
        self._modules: weakref.WeakValueDictionary[int, torch.nn.Module]
        self._modules = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, torch.optim.Optimizer]
        self._optimizers = weakref.WeakValueDictionary()

    def watch(self) -> None:
        def note(module: torch.nn.Module, *_: object) -> None:
            self._modules[id(module)] = module

        modules.register_module_parameter_registration_hook(note)
        modules.register_module_module_registration_hook(note)  # a copy registers no parameter
        register_optimizer_step_pre_hook(self._before_step)
        if os.environ.get(environment.HAS_FAULTS) or Trial.wanting_a_result():
            self._trained.watch()
            register_optimizer_step_post_hook(self._after_step)

    def use(self, session: "Session | None") -> None:
        self._session, self.weights = session, None
        if session is not None and (trial := Trial.wanting_a_result()):
            self._trial = trial
            self._watch_backward()
        if session is not None and session.has_faults:
            from npu_async.dropin.process.weights import WeightsWatch

            self.weights = WeightsWatch(session.bridge, self._trained)

    def at_end(self) -> None:
        if self.weights is not None:
            self.weights.at_end()

    def record_result(self, rank: int) -> None:
        """For `explore`, whatever state the device is in."""
        if self._trial and (final := self._trained.final()):
            parameters = [tensor for each in final for tensor in each.tensors()[0]]
            self._trial.record(f"rank {rank}", parameters)

    def tensors(self) -> Iterator[Located]:
        """Each one's block, label and place in the block."""
        optimizers = _alive(self._optimizers)
        # Sharding optimizers wrap torch's, and keep the gradients. No hook tells of them.
        wrappers = gc.get_referrers(*optimizers) if optimizers else []
        for each in named_tensors(_alive(self._modules), optimizers, wrappers):
            if native.block_of(each.tensor) is not None:
                block, start = native.place_of(each.tensor.untyped_storage())
                yield block, each.label, each.extent(start)

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._session is None or torch.compiler.is_compiling():
            return
        self._optimizers[id(optimizer)] = optimizer
        trained = self._trained.note_step(optimizer)
        if not is_inner_step():
            around: Any = contextlib.nullcontext
            if self.weights is not None and trained is not None:
                around = self.weights.around_step(
                    optimizer, trained, lambda: self._names(optimizer)
                )
            self._session.launches.step(_device_of(optimizer), around)
        self._check_silently(optimizer)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._session is not None and not torch.compiler.is_compiling() and not is_inner_step():
            if self.weights is not None:
                self.weights.after_step(_device_of(optimizer))
            self._enter("forward")

    def _names(self, optimizer: torch.optim.Optimizer) -> list[str]:
        names = parameter_names(_alive(self._modules), [optimizer])
        return [loggable(names[each]) for each in parameters_of(optimizer)]

    def _check_silently(self, optimizer: torch.optim.Optimizer) -> None:
        if self._silent_check is None:
            self._silent_check = SilentCheck(
                *rules.setting("NPU_ASD_ENABLE", "NPU_ASD_CONFIG").silent_check
            )
        if self._silent_check.is_on:
            try:
                self._silent_check.inspect(optimizer, rules.note)
            except Failure as failure:
                raise rules.to_exception(failure) from None

    def _watch_backward(self) -> None:
        backward = torch.autograd.backward

        @functools.wraps(backward)
        def enter_and_run(*args: Any, **options: Any) -> None:
            self._enter("backward")
            backward(*args, **options)

        vars(torch.autograd)["backward"] = enter_and_run

    def _enter(self, phase: str) -> None:
        if self._trial and self._session is not None:
            self._session.call(Phase(phase))


def _device_of(optimizer: torch.optim.Optimizer) -> int | None:
    devices = (each.device for each in parameters_of(optimizer))
    return next((each.index for each in devices if each.type == "npu"), None)


def _alive(objects: weakref.WeakValueDictionary[int, Any]) -> list[Any]:
    return [each for reference in objects.valuerefs() if (each := reference()) is not None]
