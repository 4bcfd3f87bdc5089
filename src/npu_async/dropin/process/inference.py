"""Finds the steps of a process that runs a model, and has no optimizer to count them by."""

import sys
from collections.abc import Callable, Hashable
from types import FrameType

import torch

from npu_async.checks.state import hooks


class InferenceSteps:
    """Takes outermost forward passes and replays of graphs for steps, until training begins.

    A step may run several of them, such as a model and its head. The next step begins when one of
    those runs again.
    """

    def __init__(self, on_step: Callable[[], None]) -> None:
        self._on_step = on_step
        self._is_training = False
        self._in_this_step: set[Hashable] = set()

    def stop(self) -> None:
        """Count no more, as the process has turned out to train."""
        self._is_training = True

    def end_step(self) -> None:
        """Make whatever runs next begin a step, as the first replay does after a warm-up."""
        self._in_this_step.clear()

    def before_forward(self, module: torch.nn.Module) -> None:
        if not self._is_training and _passes_under_way() == 1 and _infers(module):
            self._note(id(module))

    def before_replay(self, graph: Hashable) -> None:
        if not self._is_training and _passes_under_way() == 0:
            self._note(("graph", graph))

    def _note(self, runner: Hashable) -> None:
        """Begin a step if this module or graph is the first to run, or has run in this one."""
        if not self._in_this_step or runner in self._in_this_step:
            self._in_this_step.clear()
            self._on_step()
        self._in_this_step.add(runner)


def _passes_under_way() -> int:
    """Return in how many modules' calls this thread is, but count no further than 2."""
    frame: FrameType | None = sys._getframe()
    count = 0
    while frame is not None and count < 2:
        if hooks.is_a_forward(frame):
            count += 1
        frame = frame.f_back
    return count


def _infers(module: torch.nn.Module) -> bool:
    """Return whether a module has weights, and runs in a way that would not train them."""
    if next(module.parameters(), None) is None:
        return False
    may_learn = torch.is_grad_enabled() and module.training
    return not (may_learn and any(weight.requires_grad for weight in module.parameters()))
