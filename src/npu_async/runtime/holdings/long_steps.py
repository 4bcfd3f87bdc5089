"""Says when a plan has seen enough of a long second step, going by the memory of the first."""

import os
from types import FrameType

import torch

from npu_async.device.allocator import Allocator
from npu_async.device.blocks import Action, Block

LEAST_PASSES_OF_A_LONG_STEP = 48
_LEAST_SHARE = 1 / 8  # of the first step's passes, which the second runs in any case
_COMPARED_PASSES = 8  # the latest, which show how much more the second step holds than the first
_NEGLIGIBLE = 0.001  # of the peak, such as the losses that a step keeps until its end
_FUNCTIONS = os.path.join(os.path.dirname(torch.__file__), "autograd", "function.py")


class PassCount:
    """Counts the backward passes of the first two steps.

    One that another has started does not count. Nor does one for chosen inputs, such as a pipeline
    makes once to learn its shapes. Optimizers that step with no pass between them end one step.
    """

    def __init__(self) -> None:
        self.step = 1
        self.begun = 0  # in this step
        self.of_first_step = 0
        self._task = self._uncounted_task = -1  # the latest of autograd's

    def note_task(self, task: int, frame: FrameType | None) -> bool:
        """Note the graph task that a frame runs in, and return whether it begins a pass."""
        if task <= self._task or task == self._uncounted_task:
            return False
        if _is_reentrant(frame) or not torch.autograd._is_checkpoint_valid():
            self._uncounted_task = task
            return False
        self._task = task
        self.begun += 1
        return True

    def end_step(self) -> None:
        if self.begun:
            self.of_first_step = self.of_first_step or self.begun
            self.step, self.begun = self.step + 1, 0

    @property
    def may_stop(self) -> bool:
        """Whether this is a long second step, of which the least part has been run."""
        is_long = self.step == 2 and self.of_first_step >= LEAST_PASSES_OF_A_LONG_STEP
        least = max(_COMPARED_PASSES, _LEAST_SHARE * self.of_first_step)
        return is_long and least < self.begun <= self.of_first_step


def _is_reentrant(frame: FrameType | None) -> bool:
    """Return whether an autograd function has called the engine, as one does that recomputes."""
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        frame = frame.f_back
    while frame is not None and frame.f_code.co_filename != _FUNCTIONS:
        frame = frame.f_back
    return frame is not None


class StepHighs:
    """Keeps the most that was allocated from each backward pass's start to that of the next.

    The second step repeats the first beside the optimizers' state. So its later highs can be told
    from the first's, whatever the schedule is. This runs on the core's thread.
    """

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._highs: dict[int, dict[int, int]] = {1: {}, 2: {}}  # by step and by passes begun
        self._high = self._peak = 0
        self._before_optimizers: int | None = None  # what was allocated as they first stepped
        self._deepest_fall = 0  # since then, which their temporaries make and their state does not
        self._in_optimizers = 0  # their high, without the state that they made
        allocator.watchers.append(self._see)

    def end_pass(self, step: int, number: int) -> None:
        """Note that the next pass begins, or the optimizers. Number 0 is all before the first."""
        self._highs[step][number] = self._high
        self._high = self._allocator.allocated

    def before_optimizers(self, passes: int) -> None:
        """Note the end of the first step's passes."""
        self.end_pass(1, passes)
        self._before_optimizers, self._deepest_fall = self._allocator.allocated, 0

    def after_an_optimizer(self) -> None:
        """Note that an optimizer has made its first step."""
        self._in_optimizers = (self._before_optimizers or 0) + self._deepest_fall

    def has_peaked(self, begun: int) -> bool:
        """Return whether the second step will go no higher, from the start of this pass on."""
        first, second = self._highs[1], self._highs[2]
        latest = range(begun - _COMPARED_PASSES, begun)
        growth = max(0, *(second.get(number, 0) - first.get(number, 0) for number in latest))
        to_come = [high for number, high in first.items() if number >= begun]
        return max([self._in_optimizers, *to_come]) + growth <= self._peak * (1 + _NEGLIGIBLE)

    def _see(self, action: Action, _: Block) -> None:
        allocated = self._allocator.allocated
        if action == "alloc":
            self._high, self._peak = max(self._high, allocated), max(self._peak, allocated)
        elif action == "free_requested" and self._before_optimizers is not None:
            fall = self._high - max(allocated, self._before_optimizers)
            self._deepest_fall = max(self._deepest_fall, fall)
