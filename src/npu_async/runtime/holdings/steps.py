"""Counts a program's training steps, to say when a plan has seen enough of them."""

import itertools
import weakref
from collections.abc import Sequence

from torch.optim import Optimizer

from npu_async.checks.state.names import parameters_of

# An optimizer makes its state in its first step, so only the second has that beside activations.
WANTED_STEPS = 2
# One optimizer may step less often than another, as a generator's does, or never.
MOST_STEPS = 12
# A wrapper may make its state by a step for each part of a model, and there may be hundreds.
MOST_STEPS_BEFORE_A_MODELS_PASS = 1024
# A program that has no optimizer of torch's may be updating its weights by hand, for ever.
MOST_BACKWARD_PASSES = 32


class StepCount:
    """Counts each optimizer's steps. Those with no pass between them are one.

    A wrapper may step its optimizer once for each part of the parameters. Steps before the
    first pass only make its state, and count for nothing unless no pass ever comes.
    """

    def __init__(self) -> None:
        self.current = 1  # the number of the step that is under way
        self._passes = 0
        self._most = 0
        self._early_steps = weakref.WeakKeyDictionary[Optimizer, int]()  # before the first pass
        self._most_early = 0
        self._steps: weakref.WeakKeyDictionary[Optimizer, tuple[int, int]]
        self._steps = weakref.WeakKeyDictionary()  # how many, and the passes before the last
        self._indices = weakref.WeakKeyDictionary[Optimizer, int]()
        self._next_index = itertools.count()

    @property
    def has_had_a_pass(self) -> bool:
        return self._passes > 0

    @property
    def most(self) -> int:
        """The most steps of any one optimizer."""
        return self._most if self.has_had_a_pass else self._most_early

    def note_pass(self) -> None:
        """Note that a forward or a backward pass is running."""
        self._passes += 1

    def is_new_step(self, optimizer: Optimizer) -> bool:
        """Return whether a step of this optimizer would count towards `MOST_STEPS` now."""
        if not self.has_had_a_pass:
            return self._most_early < MOST_STEPS
        return self._steps.get(optimizer, (0, -1))[1] != self._passes

    def note_step(self, optimizer: Optimizer) -> int | None:
        """Count a step that has ended and return its number, unless it is a part of the last."""
        if not self.has_had_a_pass:
            steps = self._early_steps[optimizer] = self._early_steps.get(optimizer, 0) + 1
            self._most_early = max(self._most_early, steps)
            return steps
        if not self.is_new_step(optimizer):
            return None
        steps = self._steps_of(optimizer) + 1
        self._steps[optimizer] = steps, self._passes
        self._most = max(self._most, steps)
        self.current = 1 + min(steps for steps, _ in self._steps.values())
        return steps

    def index_of(self, optimizer: Optimizer) -> int:
        """Return an optimizer's place among those that this has been asked about."""
        if optimizer not in self._indices:
            self._indices[optimizer] = next(self._next_index)
        return self._indices[optimizer]

    def is_enough(self, optimizers: Sequence[Optimizer], has_modules: bool) -> bool:
        """Return whether each of the optimizers has made its steps, or is waited for no longer."""
        if not self.has_had_a_pass:
            return self.most >= (MOST_STEPS_BEFORE_A_MODELS_PASS if has_modules else MOST_STEPS)
        steps = self._steps_by_optimizer(optimizers)
        return self.most >= MOST_STEPS or min(steps, default=0) >= WANTED_STEPS

    def has_each_stepped_once(self, optimizers: Sequence[Optimizer]) -> bool:
        return set(self._steps_by_optimizer(optimizers)) == {1}

    def idle(self, optimizers: Sequence[Optimizer]) -> int:
        """Count the optimizers that have never stepped."""
        unprimed = [optimizer for optimizer in optimizers if optimizer not in self._early_steps]
        return self._steps_by_optimizer(unprimed).count(0)

    def _steps_by_optimizer(self, optimizers: Sequence[Optimizer]) -> list[int]:
        """Count the steps of each optimizer, leaving out an idle one that has no parameters."""
        counted = ((self._steps_of(optimizer), optimizer) for optimizer in optimizers)
        return [steps for steps, optimizer in counted if steps or parameters_of(optimizer)]

    def _steps_of(self, optimizer: Optimizer) -> int:
        return self._steps.get(optimizer, (0, 0))[0]
