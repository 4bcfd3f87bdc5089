"""Storage formats: their padded sizes, and what a cast gives.

Values never depend on the format here. A storage holds its elements as a base format would, and
its padding after them.
"""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch

from npu_async.errors import ErrCode, Failure, Module

NOT_ALLOWED = (
    "Cannot create tensor with internal format while allow_internal_format=False, "
    "tensor will be created with base format."
)
_BLOCK = 16


class Format(IntEnum):
    """torch_npu's ids of storage formats."""

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54

    def __str__(self) -> str:
        return self.name

    @property
    def base(self) -> "Format":
        """The plain format that this one is a padded form of, or itself."""
        return _BASES[self]

    @property
    def is_internal(self) -> bool:
        """Whether it is one of the device's padded formats."""
        return self.base is not self


_BASES = {
    **{base: base for base in (Format.NCHW, Format.NHWC, Format.ND, Format.NCDHW)},
    **dict.fromkeys((Format.NC1HWC0, Format.FRACTAL_Z), Format.NCHW),
    **dict.fromkeys((Format.NDHWC, Format.NDC1HWC0, Format.FRACTAL_Z_3D), Format.NCDHW),
    **{format: Format.ND for format in Format if format.name.startswith("FRACTAL_NZ")},
}


def find_format(wanted: object) -> Format:
    """Return the format with that id or name. Not all members of the enum can be a storage's."""
    for format in _BASES:
        if isinstance(wanted, int | str) and wanted in (format.value, format.name):
            return format
    shown = int(wanted) if isinstance(wanted, int) else wanted
    raise Failure(f"unknown format type:{shown}", ErrCode.PARAM, Module.OPS)


def default_format(dims: int) -> Format:
    """Return the base format of a new tensor with that many dimensions."""
    return {4: Format.NCHW, 5: Format.NCDHW}.get(dims, Format.ND)


class Descriptor(NamedTuple):
    """Describes a whole storage, and so is the same for all views of it."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    format: Format

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Descriptor":
        """Return the descriptor of a storage that holds just this tensor, in its base format."""
        sizes = tuple(tensor.shape)
        return cls(sizes, tensor.stride(), tensor.dtype, default_format(len(sizes)))

    @property
    def data_bytes(self) -> int:
        """The bytes that the elements span, without padding."""
        last = sum((size - 1) * step for size, step in zip(self.sizes, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if all(self.sizes) else 0

    @property
    def nbytes(self) -> int:
        """The bytes that the storage takes, with its format's padding."""
        if not self.format.is_internal:
            return self.data_bytes
        itemsize = self.dtype.itemsize
        return max(self.data_bytes, _padded_numel(self.format, self.sizes, itemsize) * itemsize)

    def covering(self, nbytes: int) -> "Descriptor":
        """Return a descriptor of all `nbytes`, which is flat if this one has another size.

        That happens when it was taken from a tensor that views only part of the storage.
        """
        if self.nbytes == nbytes:
            return self
        dtype = torch.int8 if nbytes % self.dtype.itemsize else self.dtype
        return Descriptor((nbytes // dtype.itemsize,), (1,), dtype, self.format.base)


def _blocks(length: int, step: int = _BLOCK) -> int:
    """Return how many blocks of `step` elements it takes to hold `length`."""
    return (length + step - 1) // step


def _padded_numel(format: Format, sizes: Sequence[int], itemsize: int) -> int:
    """Return the number of elements with padding, or raise if the shape does not fit."""
    if format.base is Format.ND:
        if format is Format.FRACTAL_NZ_C0_8:
            raise Failure(f"unsupport InferShape with format {format.name}", ErrCode.NOT_SUPPORT)
        width = int(format.name.partition("_C0_")[2] or (32 if itemsize == 1 else _BLOCK))
        *batch, rows, columns = sizes
        return math.prod(batch) * _blocks(columns, width) * width * _blocks(rows) * _BLOCK
    if format.base is Format.NCDHW and len(sizes) != 5:
        name = "FZ_3D" if format is Format.FRACTAL_Z_3D else format.name
        raise Failure(f"dim ({list(sizes)}) cannot convert to {name}")
    if format.base is Format.NCHW and len(sizes) > 4:
        raise Failure(f"dims of NCHW shape should not be greater than 4, which is {len(sizes)}")
    if format is Format.NDHWC:
        return math.prod(sizes)
    count, channels, *rest = sizes if len(sizes) > 3 else (1, *sizes, 1)
    if format in (Format.FRACTAL_Z, Format.FRACTAL_Z_3D):
        count = _blocks(count) * _BLOCK
    return count * _blocks(channels) * _BLOCK * math.prod(rest)


def format_for_new(wanted: Format, sizes: Sequence[int], dtype: torch.dtype) -> Format:
    """Return the format that a new storage of that shape gets, if `wanted` is asked for."""
    dims = len(sizes)
    if wanted.is_internal and dtype is not torch.float64:
        if wanted.base is Format.ND and dims < 2:
            return Format.ND
        _padded_numel(wanted, sizes, dtype.itemsize)
        return wanted
    if wanted.base is Format.NCDHW or (wanted.base is Format.ND and dims == 4):
        return default_format(dims)
    return Format.ND if wanted.base is Format.NCHW and dims != 4 else wanted.base


def only_relabels(source: Format, wanted: Format) -> bool:
    """Return whether a cast between these formats moves no data."""
    return source is wanted or not (source.is_internal or wanted.is_internal)


def format_after_cast(
    source: Format, wanted: Format, sizes: Sequence[int], dtype: torch.dtype, allowed: bool
) -> Format:
    """Return the format that a cast gives. `allowed` says whether it may be internal."""
    if only_relabels(source, wanted):
        return wanted
    result = format_for_new(wanted if allowed else wanted.base, sizes, dtype)
    if source.is_internal and result.is_internal and source.base is not result.base:
        text = f"unsupported cast from {source.name} to {result.name}"
        raise Failure(text, ErrCode.NOT_SUPPORT, Module.OPS)
    return result


def _can_be_viewed_with(format: Format, dims: int) -> bool:
    """Return whether a tensor in an internal format can have a view of that many dimensions."""
    if format.base is Format.NCDHW:
        return dims == 5
    return format.base is Format.ND or dims < 5


def view_needs_a_copy(format: int, dims: int, warn: Callable[[str], None]) -> bool:
    """Return whether `as_strided` must copy a tensor in this internal format, and warn if so."""
    if _can_be_viewed_with(Format(format), dims):
        return False
    warn(
        f"A tensor in the format {Format(format).name} cannot be viewed with {dims} dimensions, so "
        "as_strided gives a copy in the base format. Writing to that leaves the original as it is."
    )
    return True
