"""Tells the checks of a job's state which tensors have values."""

import contextlib

from torch import Tensor

from npu_async.checks.contents import Contents
from npu_async.dropin.shapes import storages
from npu_async.ops.values import Values


class ContentsByShapes(Contents):
    is_by_shapes = True

    def is_known(self, tensor: Tensor) -> bool:
        return storages.values_of(tensor) is Values.KNOWN and not storages.is_too_large(tensor)

    def is_absent(self, tensor: Tensor) -> bool:
        return storages.values_of(tensor) is Values.ABSENT or storages.is_too_large(tensor)

    def computing(self) -> contextlib.AbstractContextManager[None]:
        return storages.computing()
