"""Puts a dispatch mode under all others, where torch can only put one on top."""

from collections.abc import Callable

from torch.utils import _python_dispatch as modes
from torch.utils._python_dispatch import TorchDispatchMode


def restack(change: Callable[[list[TorchDispatchMode]], list[TorchDispatchMode]]) -> None:
    """Replace this thread's modes, which are listed from the bottom up."""
    stack = modes._get_current_dispatch_mode_stack()
    for _ in stack:
        modes._pop_mode()
    for mode in change(stack):
        modes._push_mode(mode)
