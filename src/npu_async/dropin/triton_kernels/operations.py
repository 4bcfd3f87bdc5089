"""The operations of Triton's interpreter, with Ascend's additions and the device's arithmetic.

As in Triton's IR, integers have no sign of their own: all are held as signed, and an operation says
if it means otherwise. So an array of uint16 is bfloat16, and one of uint64 holds pointers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from torch import Tensor
from triton._C.libtriton import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, _get_np_dtype

from npu_async.dropin.triton_kernels.memory import Memory
from npu_async.errors import NotEmulatedError

_BFLOAT16 = np.dtype(np.uint16)
_numpy_dtype = functools.cache(_get_np_dtype)
_ON_UNSIGNED = "udiv urem lshr minui maxui icmpULE icmpULT icmpUGE icmpUGT umulhi"
_ON_FLOATS = """
    fadd fsub fmul fdiv frem mod precise_divf minimumf maximumf minnumf maxnumf clampf fma cos sin
    exp exp2 log log2 floor ceil sqrt precise_sqrt rsqrt erf tanh sort fcmpOLT fcmpOGT fcmpOLE
    fcmpOGE fcmpOEQ fcmpONE fcmpULT fcmpUGT fcmpULE fcmpUGE fcmpUEQ fcmpUNE
"""
# Ascend's library, by its symbols without their prefix and the suffix for a dtype.
_LIBRARY: dict[str, Callable[..., Any]] = {
    "atan": np.arctan,
    "ilogb": lambda x: np.frexp(x)[1] - 1,
    "isinf": np.isinf,
    "isnan": np.isnan,
    "ldexp": lambda x, exponent: np.ldexp(x, exponent.astype(np.int32)),
    "log1p": np.log1p,
    "pow": np.power,
    "recip": np.reciprocal,
    "relu": lambda x: np.maximum(x, 0),
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "tan": np.tan,
    "tanh": np.tanh,
}
_SYMBOLS = {
    f"__hmf_{name}{suffix}": function
    for name, function in _LIBRARY.items()
    for suffix in ("", "f", "i", "Dh")
}


def _widened(data: Any) -> Any:
    """Return bfloat16 as float32, and all else as it is."""
    return (data.astype(np.uint32) << 16).view(np.float32) if data.dtype == _BFLOAT16 else data


def _converted(data: Any, kind: Any) -> Any:
    """Return the values in a type of Triton. bfloat16 rounds to the nearest, and ties to even."""
    dtype = _numpy_dtype(kind.scalar) if not kind.scalar.is_ptr() else np.uint64
    if dtype != _BFLOAT16:
        return TensorHandle(_widened(data).astype(dtype), kind.scalar)
    wide = _widened(data).astype(np.float32)
    bits = wide.view(np.uint32)
    rounded = np.where(np.isnan(wide), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return TensorHandle(rounded.astype(_BFLOAT16), kind.scalar)


def _unsigned(data: Any) -> Any:
    return data.view(f"u{data.itemsize}") if data.dtype.kind == "i" else data


def _signed(data: Any) -> Any:
    return data.view(f"i{data.itemsize}") if data.dtype.kind == "u" else data


def _taking_bfloat16(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Compute bfloat16 in float32, where the interpreter would take its bits for integers."""

    def compute(first: Any, *others: Any) -> Any:
        if first.data.dtype != _BFLOAT16:
            return operation(first, *others)
        operands = [
            _converted(operand.data, tl.float32) if isinstance(operand, TensorHandle) else operand
            for operand in (first, *others)
        ]
        result = operation(*operands)
        return result if result.data.dtype == bool else _converted(result.data, tl.bfloat16)

    return compute


def _taking_unsigned(operation: Callable[..., Any]) -> Callable[..., Any]:
    def compute(*operands: Any) -> Any:
        result = operation(*(TensorHandle(_unsigned(x.data), x.dtype) for x in operands))
        return TensorHandle(_signed(result.data), result.dtype)

    return compute


def _part(offsets: Sequence[Any], sizes: Sequence[Any], strides: Sequence[Any]) -> Any:
    """Return the index of a slice of a block."""
    axes = zip(offsets, map(int, map(_plain, sizes)), map(_plain, strides), strict=True)
    return np.ix_(*(offset.data + stride * np.arange(size) for offset, size, stride in axes))


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


class Operations(InterpreterBuilder):  # type: ignore[misc]
    """Computes the steps of one kernel."""

    def __init__(self, kernel: str) -> None:
        super().__init__()
        self.memory = Memory(kernel)
        for names, adapt in ((_ON_FLOATS, _taking_bfloat16), (_ON_UNSIGNED, _taking_unsigned)):
            for name in names.split():
                setattr(self, f"create_{name}", adapt(getattr(self, f"create_{name}")))

    def argument(self, value: Any, kind: Any) -> Any:
        """Return a tensor's address or a number as a value of the kernel."""
        number = value.data_ptr() if isinstance(value, Tensor) else value
        return _converted(np.array([number]), kind.to_ir(self))

    def get_bf16(self, value: float) -> Any:
        return _converted(np.array([value]), tl.bfloat16)

    def get_uint8(self, value: int) -> Any:
        return _converted(np.array([value]), tl.int8)

    def get_uint16(self, value: int) -> Any:
        return _converted(np.array([value]), tl.int16)

    def get_uint32(self, value: int) -> Any:
        return _converted(np.array([value]), tl.int32)

    def get_uint64(self, value: int) -> Any:
        return _converted(np.array([value]), tl.int64)

    def get_all_ones_value(self, kind: Any) -> Any:
        return _converted(np.array([-1]), kind)

    def cast_impl(self, source: Any, kind: Any) -> Any:
        return _converted(source.data, kind)

    def create_int_cast(self, source: Any, kind: Any, is_signed: bool) -> Any:
        if is_signed:
            return _converted(source.data, kind)
        return _converted(_unsigned(source.data).astype(np.uint64), kind)

    def create_ui_to_fp(self, source: Any, kind: Any) -> Any:
        return _converted(_unsigned(source.data).astype(np.uint64), kind)

    def create_fp_to_ui(self, source: Any, kind: Any) -> Any:
        return _converted(_widened(source.data).astype(np.uint64), kind)

    def create_fp_to_fp(self, source: Any, kind: Any, rounding: Any) -> Any:
        raise NotEmulatedError("a Triton cast that rounds towards zero, or is to or from float8")

    def create_fabs(self, x: Any) -> Any:
        return _converted(np.abs(_widened(x.data)), x.dtype)

    def create_minnumf(self, x: Any, y: Any) -> Any:
        return self.binary_op(x, y, np.fmin)

    def create_maxnumf(self, x: Any, y: Any) -> Any:
        return self.binary_op(x, y, np.fmax)

    def create_mod(self, x: Any, y: Any) -> Any:
        return self.binary_op(x, y, np.remainder)

    def create_tanh(self, x: Any) -> Any:
        return self.unary_op(x, np.tanh)

    def create_extern_elementwise(
        self, _library: str, _path: str, symbol: str, operands: list[Any], kind: Any, _is_pure: bool
    ) -> Any:
        if symbol not in _SYMBOLS:
            raise NotEmulatedError(f"Triton's external function {symbol}")
        return _converted(_SYMBOLS[symbol](*(_widened(x.data) for x in operands)), kind)

    def create_dot(self, x: Any, y: Any, total: Any, *_precision: object) -> Any:
        wide = np.int32 if x.data.dtype.kind == "i" else np.float32
        product = np.matmul(_widened(x.data), _widened(y.data), dtype=wide)
        return _converted(product + _widened(total.data), total.dtype)

    def create_histogram(self, values: Any, bins: int) -> Any:
        return _converted(super().create_histogram(values, bins).data, tl.int32)

    def create_splat(self, scalar: Any, shape: Sequence[int]) -> Any:
        return TensorHandle(np.full(shape, scalar.data.reshape(())), scalar.dtype)

    def create_half(self, pairs: Any, index: int) -> Any:
        """Return one of the two results of a split."""
        return TensorHandle(np.atleast_1d(pairs.data[..., index]), pairs.dtype)

    def create_extract_scalar(self, block: Any, indices: list[Any]) -> Any:
        return TensorHandle(block.data[tuple(index.data for index in indices)], block.dtype)

    def create_extract_slice(self, block: Any, *where: Any) -> Any:
        return TensorHandle(block.data[_part(*where)], block.dtype)

    def create_insert_slice(self, block: Any, part: Any, *where: Any) -> Any:
        result = block.clone()
        result.data[_part(*where)] = part.data
        return result

    def create_gather(self, block: Any, indices: Any, axis: int) -> Any:
        return TensorHandle(np.take_along_axis(block.data, indices.data, axis), block.dtype)

    def create_flip(self, block: Any, axis: int) -> Any:
        return TensorHandle(np.flip(block.data, axis), block.dtype)

    def create_sort(self, block: Any, axis: int, descending: bool) -> Any:
        ascending = np.sort(block.data, axis)
        return TensorHandle(np.flip(ascending, axis) if descending else ascending, block.dtype)

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *options: object) -> Any:
        allowed = self.memory.to_read(pointers.data, mask.data, _itemsize(pointers))
        kind = pointers.get_element_ty()
        dtype = _numpy_dtype(kind)
        others = np.zeros(allowed.shape, dtype) if other is None else other.data
        return TensorHandle(interpreter.load(pointers.data, allowed, others, dtype), kind)

    def create_masked_store(self, pointers: Any, values: Any, mask: Any, *options: object) -> None:
        allowed = self.memory.to_write(pointers.data, mask.data, _itemsize(pointers))
        super().create_masked_store(pointers, values, _as_mask(allowed), *options)

    def create_tensor_pointer_load(
        self, block: Any, checked: Sequence[int], padding: Any, *options: object
    ) -> Any:
        pointers, mask = _pointers_of(block, checked)
        filling = np.nan if padding is not None and padding.name == "PAD_NAN" else 0
        other = _converted(np.full(pointers.data.shape, filling), pointers.get_element_ty())
        return self.create_masked_load(pointers, mask, other, *options)

    def create_tensor_pointer_store(
        self, block: Any, values: Any, checked: Sequence[int], *options: object
    ) -> None:
        pointers, mask = _pointers_of(block, checked)
        self.create_masked_store(pointers, values, mask, *options)

    def create_atomic_rmw(
        self, kind: Any, pointers: Any, values: Any, mask: Any, *rest: Any
    ) -> Any:
        allowed = self.memory.to_write(pointers.data, mask.data, _itemsize(pointers))
        if values.data.dtype in (np.int32, np.int64, np.float32):
            return super().create_atomic_rmw(kind, pointers, values, _as_mask(allowed), *rest)
        raise NotEmulatedError(f"an atomic operation of Triton on {values.dtype}")

    def create_atomic_cas(self, pointers: Any, *rest: Any) -> Any:
        everywhere = np.ones(pointers.data.shape, bool)
        if not self.memory.to_write(pointers.data, everywhere, _itemsize(pointers)).all():
            raise RuntimeError("tl.atomic_cas was given a pointer past the end of its tensor")
        return super().create_atomic_cas(pointers, *rest)


def _itemsize(pointers: Any) -> int:
    return max(1, int(pointers.get_element_ty().primitive_bitwidth) // 8)


def _as_mask(data: Any) -> Any:
    return TensorHandle(data, tl.int1)


def _pointers_of(block: Any, checked: Sequence[int]) -> tuple[Any, Any]:
    """Return a block's pointers and mask. The interpreter's own mask lets negative offsets pass."""
    pointers, mask = block.materialize_pointers(checked)
    places = np.indices(mask.shape, sparse=True)
    for axis in checked:
        mask = mask & (block.offsets[axis].data + places[axis] >= 0)
    return pointers, _as_mask(mask)
