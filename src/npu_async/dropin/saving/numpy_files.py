"""NumPy's `.npy` and `.npz` files by shapes.

An array over a tensor with no values is saved as one record that has its shape and dtype.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy
from torch import Tensor

from npu_async import patches
from npu_async.dropin.shapes.storages import values_of
from npu_async.ops.values import Values

_FIELDS = ("npu_async_shape", "npu_async_element")

Function = Callable[..., Any]


def patch_numpy_files() -> None:
    patches.wrap("numpy.lib.format:write_array", _writing_shape)
    patches.wrap("numpy.lib.format:read_array", _reading_shape)
    patches.wrap("numpy.lib.format:open_memmap", _reading_shape)


def _writing_shape(write: Function) -> Function:
    @functools.wraps(write)
    def write_shape(fp: Any, array: Any, *args: Any, **options: Any) -> None:
        if _has_no_values(array):
            types = ((numpy.int64, (array.ndim,)), array.dtype)
            record = numpy.zeros(1, list(zip(_FIELDS, types, strict=True)))
            record[_FIELDS[0]] = array.shape
            array = record
        write(fp, array, *args, **options)

    return write_shape


def _has_no_values(array: Any) -> bool:
    owner = array
    while isinstance(owner, numpy.ndarray):
        owner = owner.base
    return isinstance(owner, Tensor) and values_of(owner) is Values.ABSENT


def _reading_shape(read: Function) -> Function:
    @functools.wraps(read)
    def read_shape(*args: Any, **options: Any) -> Any:
        array = read(*args, **options)
        if array.dtype.names != _FIELDS:
            return array
        shape, element = (array[field][0] for field in _FIELDS)
        return numpy.zeros(shape, element.dtype)  # Its pages take memory only once written.

    return read_shape
