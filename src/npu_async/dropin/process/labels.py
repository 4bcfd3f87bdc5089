"""Finds the program's parameters, gradients and optimizer state, for a fault's `target=`."""

import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules import module as modules

from npu_async.dropin.native.load import native
from npu_async.runtime.tensor_names import Extent, named_tensors


class Labels:
    """Models exist before the runtime does, so this watches from the import of torch_npu on."""

    def __init__(self) -> None:
        self._modules: weakref.WeakValueDictionary[int, torch.nn.Module]
        self._modules = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, torch.optim.Optimizer]
        self._optimizers = weakref.WeakValueDictionary()

    def watch_modules(self) -> None:
        def note(module: torch.nn.Module, *_: object) -> None:
            self._modules[id(module)] = module

        modules.register_module_parameter_registration_hook(note)
        modules.register_module_module_registration_hook(note)  # a copy registers no parameter

    def note_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizers[id(optimizer)] = optimizer

    def tensors(self) -> Iterator[tuple[int, str, Extent]]:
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
