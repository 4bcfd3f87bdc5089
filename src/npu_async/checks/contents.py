"""Tells the checks which tensors have bytes that mean something."""

import contextlib

from torch import Tensor


class Contents:
    """Answers for a job with real values. One that runs by shapes has a subclass."""

    is_by_shapes = False

    def is_known(self, tensor: Tensor) -> bool:
        """Return whether the tensor has the values that hardware would have computed."""
        return True

    def is_absent(self, tensor: Tensor) -> bool:
        """Return whether the tensor has no bytes at all, not even stand-ins."""
        return False

    def computing(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which this thread's host ops are computed, whatever their size."""
        return contextlib.nullcontext()
