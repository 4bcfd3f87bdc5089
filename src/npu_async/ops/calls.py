"""An op's call as Python gets it from the dispatcher: describes it, and applies a ruling to it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from npu_async.ops.rulings import Ruling
from npu_async.ops.signature import Operand, Signature

_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def op_named(name: str) -> OpOverload:
    """Return the op for a name such as `aten::relu` or `aten::add.Tensor`."""
    namespace, _, own_name = name.partition("::")
    base, _, overload = own_name.partition(".")
    op: OpOverload = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
    return op


def tensors_of(*values: object) -> list[Tensor]:
    """Return the arguments that are tensors, and the tensors in those that are lists or tuples."""
    tensors = []
    for value in values:
        items = value if isinstance(value, list | tuple) else (value,)
        tensors += [item for item in items if isinstance(item, Tensor)]
    return tensors


class _Formals(NamedTuple):
    names: tuple[str, ...]
    positions: dict[str, int]
    tensor_positions: tuple[int, ...]  # of the arguments that are one tensor


@functools.cache
def _formals_of(op: OpOverload) -> _Formals:
    formals = op._schema.arguments
    return _Formals(
        tuple(formal.name for formal in formals),
        {formal.name: position for position, formal in enumerate(formals)},
        tuple(at for at, formal in enumerate(formals) if formal.type == torch._C.TensorType.get()),
    )


class OpCall:
    """Holds the arguments that were given, which a ruling may change."""

    def __init__(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, list(args), dict(kwargs)
        self.is_changed = False
        self._formals = _formals_of(op)

    def by_name(self) -> dict[str, Any]:
        return dict(zip(self._formals.names, self.args, strict=False), **self.kwargs)

    def tensors(self) -> Iterator[tuple[int, Tensor]]:
        """Yield each tensor, also within a list, with its argument's position."""
        positions = self._formals.positions
        keywords = ((positions[name], value) for name, value in self.kwargs.items())
        for position, value in (*enumerate(self.args), *keywords):
            if isinstance(value, Tensor):
                yield position, value
            elif isinstance(value, list):
                yield from ((position, item) for item in value if isinstance(item, Tensor))

    def signature(self, device: str, operand_of: Callable[[int, Tensor], Operand]) -> Signature:
        operands = dict.fromkeys(operand_of(*pair) for pair in self.tensors())
        operands |= dict.fromkeys(self._numbers())
        given = self.by_name()
        wants_channels_last = given.get("memory_format") in _CHANNELS_LAST
        return Signature(device, tuple(operands), given.get("dtype"), wants_channels_last, False)

    def _numbers(self) -> Iterator[Operand]:
        """Describe the numbers that stand for tensors, which C++ sees as scalars on the host."""
        for position in self._formals.tensor_positions:
            if position < len(self.args) and (dtype := _NUMBERS.get(type(self.args[position]))):
                yield Operand(position, "cpu", dtype, 0, is_empty=False, is_contiguous=True)

    def adjust(self, ruling: Ruling) -> None:
        """Cast and replace the arguments as the ruling says."""
        for position, dtype in ruling.casts:
            given = self.by_name()[self._formals.names[position]]
            self._set(position, given.to(dtype) if isinstance(given, Tensor) else dtype)
        for position, text in ruling.texts:
            self._set(position, text)

    def restore_scalars(self) -> None:
        """Make tensors of the numbers that stand for torch's own scalar tensors.

        The dispatcher shows Python those as numbers, and only arithmetic takes them back as such.
        """
        for position in self._formals.tensor_positions:
            number: Any = self.args[position] if position < len(self.args) else None
            if type(number) not in _NUMBERS or _takes_numbers(self.op):
                continue
            tensor = torch.tensor(number, dtype=_NUMBERS[type(number)])
            other = next((other for _, other in self.tensors()), None)
            dtype = tensor.dtype if other is None else torch.result_type(other, number)
            self._set(position, tensor.to(dtype))

    def _set(self, position: int, value: Any) -> None:
        self.is_changed = True
        if position < len(self.args):
            self.args[position] = value
        else:
            self.kwargs[self._formals.names[position]] = value


def with_scalars_restored(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Sequence[Any]:
    """Return `args` after `OpCall.restore_scalars`, which few calls need."""
    for position in _formals_of(op).tensor_positions:
        if position < len(args) and type(args[position]) in _NUMBERS:
            call = OpCall(op, args, kwargs)
            call.restore_scalars()
            return call.args
    return args


def traits_of(tensor: Tensor) -> tuple[torch.dtype, int, bool, bool]:
    """Return the fields of an `Operand` that come from the tensor alone."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    # `torch.jit.trace` would record `numel`, with ops that come here in turn.
    is_empty = is_dense and tensor.nbytes == 0
    is_contiguous = not is_dense or tensor.is_contiguous()
    return tensor.dtype, tensor.ndim, is_empty, is_contiguous


def operand_of(position: int, tensor: Tensor, device: str, format: int | None) -> Operand:
    """Describe a tensor. `format` is its internal format, if it has one."""
    shape = () if format is None else tuple(tensor.shape)
    return Operand(position, device, *traits_of(tensor), format, shape)


@functools.cache
def _takes_numbers(op: OpOverload) -> bool:
    """Return whether it takes a number for a tensor. A view would give that back as a number."""
    allows = torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)
    return bool(allows) and not op.is_view
