"""Watches a script's modules and optimizers, for a fault's `target=` and `step=`."""

import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.optim.optimizer import register_optimizer_step_pre_hook

from npu_async.checks.silent_corruption import SilentCheck
from npu_async.dropin.native.load import native
from npu_async.dropin.process import rules
from npu_async.dropin.process.trained import TrainedParameters
from npu_async.errors import Failure
from npu_async.runtime.training import Located, is_inner_step, named_tensors


class TrainingWatch:
    """Models exist before the runtime does, so this watches from the import of torch_npu on."""

    def __init__(self) -> None:
        self._silent_check: SilentCheck | None = None
        self.trained = TrainedParameters()
        self.count_step: Callable[[int | None], None] | None = None  # given a device, if it has one
        self._modules: weakref.WeakValueDictionary[int, torch.nn.Module]
        self._modules = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, torch.optim.Optimizer]
        self._optimizers = weakref.WeakValueDictionary()

    def watch(self) -> None:
        def note(module: torch.nn.Module, *_: object) -> None:
            self._modules[id(module)] = module

        modules.register_module_parameter_registration_hook(note)
        modules.register_module_module_registration_hook(note)  # a copy registers no parameter
        register_optimizer_step_pre_hook(self._on_step)
        self.trained.watch_optimizers()

    def _on_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self.count_step is None or torch.compiler.is_compiling():
            return
        self._optimizers[id(optimizer)] = optimizer
        self.trained.note_step(optimizer)
        if not is_inner_step():
            parameters = (each for group in optimizer.param_groups for each in group["params"])
            devices = (each.device.index for each in parameters if each.device.type == "npu")
            self.count_step(next(devices, None))
        if self._silent_check is None:
            self._silent_check = SilentCheck(
                *rules.setting("NPU_ASD_ENABLE", "NPU_ASD_CONFIG").silent_check
            )
        if self._silent_check.is_on:
            try:
                self._silent_check.inspect(optimizer, rules.note)
            except Failure as failure:
                raise rules.to_exception(failure) from None

    def tensors(self) -> Iterator[Located]:
        """Each one's block, label and place in the block."""
        optimizers = _alive(self._optimizers)
        # Sharding optimizers wrap torch's, and keep the gradients. No hook tells of them.
        wrappers = gc.get_referrers(*optimizers) if optimizers else []
        for each in named_tensors(_alive(self._modules), optimizers, wrappers):
            if native.block_of(each.tensor) is not None:
                block, start = native.place_of(each.tensor.untyped_storage())
                yield block, each.label, each.extent(start)


def _alive(objects: weakref.WeakValueDictionary[int, Any]) -> list[Any]:
    return [each for reference in objects.valuerefs() if (each := reference()) is not None]
