"""Finds the program's parameters, gradients and optimizer state, for a fault's `target=`."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules import module as modules

from npu_async.dropin.native.load import native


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

    def blocks(self) -> Iterator[tuple[int, str]]:
        """Runs on the core's thread, so it only copies containers and reads attributes."""
        optimizers = _alive(self._optimizers)
        groups = [group for optimizer in optimizers for group in tuple(optimizer.param_groups)]
        parameters = [parameter for group in groups for parameter in tuple(group["params"])]
        pending, seen = _alive(self._modules), set()
        while pending:
            module = pending.pop()
            if module is not None and id(module) not in seen:
                seen.add(id(module))
                pending += tuple(vars(module).get("_modules", {}).values())
                parameters += tuple(vars(module).get("_parameters", {}).values())
        for parameter in parameters:
            yield from _labelled(parameter, "param")
            if parameter is not None and parameter.is_leaf:
                yield from _labelled(parameter.grad, "grad")
        for state in (each for optimizer in optimizers for each in tuple(optimizer.state.values())):
            for key, value in tuple(state.items()) if isinstance(state, dict) else ():
                yield from _labelled(value, "step" if key == "step" else "optimizer")


def _alive(objects: weakref.WeakValueDictionary[int, Any]) -> list[Any]:
    return [each for reference in objects.valuerefs() if (each := reference()) is not None]


def _labelled(value: object, label: str) -> Iterator[tuple[int, str]]:
    local = getattr(value, "_local_tensor", value)  # of a DTensor
    if isinstance(local, torch.Tensor) and (block := native.block_of(local)):
        yield block, label
