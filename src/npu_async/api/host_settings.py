"""Gives each launch the optimizer settings and training modes that were in force when it was made.

On hardware `optimizer.step()` reads the learning rate at the call. Here it runs later, by when a
scheduler on the host may have moved on.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from npu_async.engine.queues import EMPTY, appended

_ABSENT = object()
# Each module's training flag, and each optimizer's settings by group and name.
_Values = dict[Module | tuple[Optimizer, int, str], Any]


def _changed(now: _Values, before: _Values) -> _Values:
    """Return the values of `now` that are new, or are other objects than they were `before`."""
    return {key: value for key, value in now.items() if before.get(key, _ABSENT) is not value}


def _write(values: _Values) -> None:
    """Set the values in their modules and optimizers."""
    for key, value in values.items():
        if isinstance(key, Module):
            key.training = value
        else:
            optimizer, index, name = key
            optimizer.param_groups[index][name] = value


class HostSettings:
    """Keeps the host's edits to the settings, and replays them as the device catches up."""

    def __init__(self, modules: Iterable[Module], optimizers: Iterable[Optimizer]) -> None:
        self._modules = modules  # both are live views
        self._optimizers = optimizers
        self._on_host: _Values = {}
        self._on_device: _Values = {}
        self._edits: deque[tuple[int, _Values]] = EMPTY  # by the launch that they came before

    def note_launch(self, op: int) -> None:
        """Record what the host has changed since its previous launch."""
        values = self._read()
        if edits := _changed(values, self._on_host):
            self._on_host = values
            self._edits = appended(self._edits, (op, edits))

    @contextmanager
    def as_of(self, op: int) -> Iterator[None]:
        """Put back the settings of launch `op` while it runs, and keep the edits that it makes."""
        while self._edits and self._edits[0][0] <= op:
            self._on_device |= self._edits.popleft()[1]
        on_host = self._read()
        behind = _changed(self._on_device, on_host)
        _write(behind)
        try:
            yield
        finally:
            edits = _changed(self._read(), on_host | behind)  # such as a launched scheduler's
            self._on_device |= edits
            self._on_host |= edits
            _write({key: on_host[key] for key in behind if key not in edits})

    def _read(self) -> _Values:
        """Return the values that the modules and optimizers have now."""
        values: _Values = {module: module.training for module in self._modules}
        for optimizer in self._optimizers:
            for index, group in enumerate(optimizer.param_groups):
                for name, value in group.items():
                    if name != "params":
                        values[optimizer, index, name] = value
        return values
