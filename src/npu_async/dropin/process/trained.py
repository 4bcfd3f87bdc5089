"""A script's optimizers and their tensors, also once the program has let go of them."""

import contextlib
import functools
import itertools
import weakref
import zlib
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from npu_async.dropin.native.load import native

_NOTE = "_npu_async_trained"
Tensors = dict[str, torch.Tensor]  # by the keys of a `Weights` event


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The same bytes. Keeping it keeps none of the device's memory."""
    local = getattr(tensor, "_local_tensor", tensor)
    alias: torch.Tensor = native.on_host(local) if local.device.type == "npu" else local.detach()
    return alias


def has_bytes(tensor: torch.Tensor) -> bool:
    local = getattr(tensor, "_local_tensor", tensor)
    is_a_wrapper = type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_lazy(local) or is_a_wrapper or local.layout is not torch.strided or local.is_quantized:
        return False
    return not (local.is_meta or local.is_nested) and local.untyped_storage().nbytes() > 0


def _is_on_device(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "npu" and has_bytes(value)


def _shapes_of(optimizer: torch.optim.Optimizer) -> list[torch.Size | None]:
    return [None if is_lazy(each) else each.shape for each in parameters_of(optimizer)]


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def device_tensors(optimizer: torch.optim.Optimizer) -> Tensors:
    found: dict[str, Any] = {}
    for index, parameter in enumerate(parameters_of(optimizer)):
        found[str(index)] = parameter
        found[f"{index}.grad"] = parameter.grad if parameter.is_leaf else None
        state = optimizer.state.get(parameter)
        for key, value in state.items() if isinstance(state, dict) else ():
            found[f"{index}.{key}"] = value
    return {key: on_host(value) for key, value in found.items() if _is_on_device(value)}


class Trained:
    def __init__(self, optimizer: torch.optim.Optimizer, now: int) -> None:
        self.made = self.last_used = now
        self.steps = 0
        self.name: str | None = None
        self.shapes = _shapes_of(optimizer)
        self._optimizer = weakref.ref(optimizer)
        self._left: tuple[list[torch.Tensor], Tensors] = [], {}

    @property
    def is_alive(self) -> bool:
        return self._optimizer() is not None

    def tensors(self) -> tuple[list[torch.Tensor], Tensors]:
        """Its parameters wherever they are, and all that it has on a device."""
        if (optimizer := self._optimizer()) is not None:
            self.keep(optimizer)
        return self._left

    def keep(self, optimizer: torch.optim.Optimizer) -> None:
        parameters = (each for each in parameters_of(optimizer) if not is_lazy(each))
        self._left = list(map(on_host, parameters)), device_tensors(optimizer)

    def replaces(self, other: "Trained") -> bool:
        """As when a recovery builds the model anew."""
        return self.made > other.last_used and self.shapes == other.shapes


class Optimizers:
    """The program's threads call it."""

    def __init__(self) -> None:
        self._all: list[Trained] = []
        self._tick = itertools.count().__next__
        self._numbers = itertools.count()

    def watch(self) -> None:
        optimizers: Any = torch.optim.Optimizer
        make = optimizers.__init__

        @functools.wraps(make)
        def make_and_note(optimizer: torch.optim.Optimizer, *args: Any, **options: Any) -> None:
            make(optimizer, *args, **options)
            self._all.append(Trained(optimizer, self._tick()))
            vars(optimizer)[_NOTE] = self._all[-1]

        def keep_tensors(optimizer: torch.optim.Optimizer) -> None:
            if trained := vars(optimizer).get(_NOTE):
                with contextlib.suppress(Exception):  # a subclass may have emptied itself
                    trained.keep(optimizer)

        optimizers.__init__, optimizers.__del__ = make_and_note, keep_tensors

    def note_step(self, optimizer: torch.optim.Optimizer) -> Trained | None:
        trained: Trained | None = vars(optimizer).get(_NOTE)
        if trained is not None:
            trained.shapes = _shapes_of(optimizer)
            self._name(trained)
            trained.last_used, trained.steps = self._tick(), trained.steps + 1
        return trained

    def final(self) -> list[Trained]:
        final = [each for each in self._all if not any(new.replaces(each) for new in self._all)]
        for each in final:
            self._name(each)
        return final

    def _name(self, trained: Trained) -> None:
        if trained.name is None:
            old = (each for each in self._all if each.steps and trained.replaces(each))
            if (replaced := next(old, None)) is not None:
                trained.name, trained.steps = replaced.name, replaced.steps
                self._all = [each for each in self._all if each is not replaced or each.is_alive]
            else:
                shapes = zlib.crc32(repr(trained.shapes).encode())
                trained.name = f"{next(self._numbers)}:{shapes:08x}"
