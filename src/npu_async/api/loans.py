"""Tells when the program has dropped a tensor that a launch on another stream has yet to use.

The launch has to keep the memory, so no storage dies at the moment when hardware frees the block.
"""

import functools
import weakref
from collections import Counter

import torch

from npu_async.compat import storage_use_count
from npu_async.events.inputs import LaunchCall


class Loan:
    """Holds an argument's memory, but not the program's own tensor."""

    def __init__(self, tensor: torch.Tensor, block: int, launch: LaunchCall) -> None:
        self.alias = tensor.detach()
        self.block = block
        self.launch = launch
        self._original = weakref.ref(tensor)

    @staticmethod
    def is_possible(argument: object) -> bool:
        """Return whether an alias can stand in for the argument."""
        if type(argument) is not torch.Tensor:
            return False
        return not argument.requires_grad and not vars(argument)

    def tensor(self) -> torch.Tensor:
        """Return the program's own tensor, or the alias if the program has dropped it."""
        original = self._original()
        return self.alias if original is None else original


def dropped_loans(loans: list[Loan]) -> list[Loan]:
    """Return those whose storage has no tensors left but the aliases of loans."""
    aliases = Counter(loan.block for loan in loans)
    return [loan for loan in loans if _tensors_on(loan.alias) == aliases[loan.block]]


def _tensors_on(tensor: torch.Tensor) -> int:
    """Return how many tensors share this tensor's storage."""
    return _use_count(tensor) - _uses_by_no_tensor()


def _use_count(tensor: torch.Tensor) -> int:
    """Return torch's count of the references to a tensor's storage."""
    return storage_use_count(tensor.untyped_storage())


@functools.cache
def _uses_by_no_tensor() -> int:
    """Measure what the count starts from, and check that it still counts tensors."""
    tensor = torch.empty(1, device="cpu")
    alone = _use_count(tensor)
    if _use_count(tensor.detach()) != alone + 1:
        raise RuntimeError("npu_async cannot count a storage's tensors in this version of torch")
    return alone - 1
