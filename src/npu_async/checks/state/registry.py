"""The modules, optimizers, schedulers and scalers that a program has made and still holds."""

import weakref
from typing import Any

from torch.amp import GradScaler
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_Objects = weakref.WeakValueDictionary[int, Any]


class Registry:
    """Refers to them weakly, and so keeps none alive. Any thread may read it."""

    def __init__(self) -> None:
        self.has_had_an_optimizer = False
        self._modules, self._optimizers, self._schedulers = _Objects(), _Objects(), _Objects()
        self._scalers = _Objects()

    @property
    def modules(self) -> list[Module]:
        return _alive(self._modules)

    @property
    def optimizers(self) -> list[Optimizer]:
        """Return the optimizers, without one whose constructor is still running."""
        return [found for found in _alive(self._optimizers) if "param_groups" in vars(found)]

    @property
    def schedulers(self) -> list[LRScheduler]:
        return _alive(self._schedulers)

    @property
    def scalers(self) -> list[GradScaler]:
        return _alive(self._scalers)

    def has_module(self, module: Module) -> bool:
        return id(module) in self._modules

    def add_scaler(self, scaler: GradScaler) -> None:
        self._scalers[id(scaler)] = scaler

    def add_module(self, module: Module) -> None:
        self._modules[id(module)] = module

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers[id(optimizer)] = optimizer
        self.has_had_an_optimizer = True

    def add_scheduler(self, scheduler: LRScheduler) -> None:
        self._schedulers[id(scheduler)] = scheduler


def _alive(objects: _Objects) -> list[Any]:
    return [found for reference in objects.valuerefs() if (found := reference()) is not None]
