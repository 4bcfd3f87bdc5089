"""For `explore`: a script's result, which is the parameters of its optimizers as they end."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch

from npu_async.dropin.native.load import native
from npu_async.faults.trial import Trial

_NOTE = "_npu_async_trained"


@dataclass(eq=False)
class _Trained:
    groups: list[dict[str, Any]]
    made: int
    last_used: int

    @property
    def parameters(self) -> list[torch.Tensor]:
        given = (each for group in self.groups for each in group["params"])
        return [getattr(each, "_local_tensor", each) for each in given]

    def replaces(self, other: "_Trained") -> bool:
        """As when a recovery builds the model anew."""
        mine, theirs = ([each.shape for each in one.parameters] for one in (self, other))
        return self.made > other.last_used and mine == theirs


class TrainedParameters:
    def __init__(self) -> None:
        self._all: list[_Trained] = []
        self._tick = itertools.count().__next__

    def watch_optimizers(self) -> None:
        if not Trial.wanting_a_result():
            return
        optimizers: Any = torch.optim.Optimizer
        make = optimizers.__init__

        @functools.wraps(make)
        def make_and_note(optimizer: torch.optim.Optimizer, *args: Any, **options: Any) -> None:
            make(optimizer, *args, **options)
            now = self._tick()
            self._all.append(_Trained(optimizer.param_groups, now, now))
            setattr(optimizer, _NOTE, self._all[-1])

        optimizers.__init__ = make_and_note

    def note_step(self, optimizer: torch.optim.Optimizer) -> None:
        if trained := vars(optimizer).get(_NOTE):
            trained.groups, trained.last_used = optimizer.param_groups, self._tick()

    def record(self, rank: int) -> None:
        """Whatever state the device is in."""
        final = [each for each in self._all if not any(new.replaces(each) for new in self._all)]
        if final and (trial := Trial.wanting_a_result()):
            tensors = (tensor for each in final for tensor in each.parameters)
            trial.record(f"rank {rank}", list(map(native.on_host, tensors)))
