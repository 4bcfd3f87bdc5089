"""Tells the checks of a job's state which tensors have values."""

import contextlib

from torch import Tensor

from npu_async.checks.contents import Contents
from npu_async.dropin.shapes import storages
from npu_async.ops.values import Values


class ContentsByShapes(Contents):
    is_by_shapes = True

    def is_known(self, tensor: Tensor) -> bool:
        return storages.values_of(tensor) is Values.KNOWN and not _is_large(tensor)

    def is_absent(self, tensor: Tensor) -> bool:
        return storages.values_of(tensor) is Values.ABSENT or _is_large(tensor)

    def computing(self) -> contextlib.AbstractContextManager[None]:
        return storages.computing()


def _is_large(tensor: Tensor) -> bool:
    """Return whether no op would read it, even if it has values that came from outside torch."""
    return storages.is_large(tensor.nbytes, tensor.dtype)
