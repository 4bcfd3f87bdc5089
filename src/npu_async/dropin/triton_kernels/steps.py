"""The steps of a Triton kernel, and the builder that records them for Triton's front end.

Checking types takes ten times as long as computing, so it is done once and not in each turn of a
loop. The record also shows, before a kernel runs, which of its arguments it writes.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from triton._C.libtriton import ir
from triton.runtime.interpreter import TensorHandle

from npu_async.dropin.triton_kernels.operations import Operations
from npu_async.errors import NotEmulatedError

Step = Callable[[], object]

_LOADS = ("create_load", "create_masked_load", "create_tensor_pointer_load")
_WRITES = (
    *("create_store", "create_masked_store", "create_tensor_pointer_store"),
    *("create_atomic_cas", "create_atomic_rmw"),
)
# These have another effect or result each time, even with the same operands.
_NEVER_CONSTANT = (
    *_LOADS,
    *_WRITES,
    *("create_get_program_id", "create_get_num_programs", "create_print", "create_assert"),
)
_HINTS = (
    *("create_annotation", "create_assume", "create_barrier", "get_unit_attr", "get_bool_attr"),
    *("get_int32_attr", "get_str_attr", "get_i64_array_attr"),
)


@dataclass(eq=False, slots=True)
class Slot:
    """Stands for a value while a kernel is translated, and holds it while that runs."""

    value: Any = None
    is_constant: bool = False
    sources: list["Slot"] = field(default_factory=list)  # from which it may be computed

    def get_context(self) -> Any:
        """Serve Triton's hints of alignment, such as `multiple_of`, which change no result."""
        return _context()

    def set_attr(self, *_: object) -> None:
        """Drop such a hint."""


@functools.cache
def _context() -> Any:
    return ir.context()


def origins_of(slots: Iterable[Slot]) -> set[Slot]:
    """Return these slots, and all from which they may be computed."""
    found, waiting = set(), list(slots)
    while waiting:
        if (slot := waiting.pop()) not in found:
            found.add(slot)
            waiting += slot.sources
    return found


def run_steps(steps: Sequence[Step]) -> bool:
    """Run the steps until one of them returns from its function, and return whether one did."""
    return any(step() for step in steps)


def copying(targets: Sequence[Slot], sources: Sequence[Slot]) -> Step:
    """Return a step that reads all sources, and only then sets the targets."""
    for target, source in zip(targets, sources, strict=True):
        target.sources.append(source)

    def copy() -> None:
        for target, value in zip(targets, [source.value for source in sources], strict=True):
            target.value = value

    return copy


def _value_of(operand: Any) -> Any:
    if isinstance(operand, Slot):
        return operand.value
    return [_value_of(item) for item in operand] if isinstance(operand, list) else operand


def _slots_in(operands: Sequence[Any]) -> list[Slot]:
    lists = (operand if isinstance(operand, list) else [operand] for operand in operands)
    return [item for items in lists for item in items if isinstance(item, Slot)]


class Combining:
    """A reduction or a scan. Its function gets whole arrays, so it runs log(n) times and not n."""

    def __init__(self, inputs: list[Slot], axis: int) -> None:
        self._inputs, self._axis = inputs, axis
        self._operands = [Slot() for _ in 2 * inputs]
        self._results = [Slot(sources=[source]) for source in inputs]
        self.steps: list[Step] = []
        self.combined: Sequence[Slot] = ()

    def get_region(self, _index: int) -> "Combining":
        return self

    def arg(self, index: int) -> Slot:
        return self._operands[index]

    def get_result(self, index: int) -> Slot:
        return self._results[index]

    def verify(self) -> None:
        if len(self.combined) != len(self._inputs):
            raise TypeError("combine_fn should return one value for each input")

    def reduce(self) -> None:
        rows = self._rows()
        while (count := len(rows[0])) > 1:
            paired = count - count % 2
            pairs = self._combine([row[:paired:2] for row in rows], [row[1::2] for row in rows])
            rows = [
                np.concatenate([new, row[paired:]]) for new, row in zip(pairs, rows, strict=True)
            ]
        self._give([np.atleast_1d(row[0]) for row in rows])

    def scan(self, reverse: bool) -> None:
        order = slice(None, None, -1 if reverse else 1)
        rows, reach = [row[order] for row in self._rows()], 1
        while reach < len(rows[0]):
            pairs = self._combine([row[:-reach] for row in rows], [row[reach:] for row in rows])
            rows = [
                np.concatenate([row[:reach], new]) for new, row in zip(pairs, rows, strict=True)
            ]
            reach *= 2
        self._give([np.moveaxis(row[order], 0, self._axis) for row in rows])

    def _rows(self) -> list[Any]:
        return [np.moveaxis(slot.value.data, self._axis, 0) for slot in self._inputs]

    def _combine(self, left: list[Any], right: list[Any]) -> list[Any]:
        for operand, source, data in zip(
            self._operands, 2 * self._inputs, left + right, strict=True
        ):
            operand.value = TensorHandle(data, source.value.dtype)
        run_steps(self.steps)
        return [np.broadcast_to(slot.value.data, left[0].shape) for slot in self.combined]

    def _give(self, arrays: list[Any]) -> None:
        for result, source, data in zip(self._results, self._inputs, arrays, strict=True):
            result.value = TensorHandle(data, source.value.dtype)


class Recorder:
    """Stands for Triton's builder of IR, and records each call as a step of the interpreter."""

    def __init__(self, operations: Operations, options: Any, codegen_fns: Any) -> None:
        self.operations, self.options, self.codegen_fns = operations, options, codegen_fns
        self.steps: list[Step] = []
        self.written_pointers: list[Slot] = []
        self.makes_pointers = False
        self._combining: list[Combining] = []

    def __getattr__(self, name: str) -> Any:
        if name in _HINTS:
            return lambda *_: None
        if name == "create_inline_asm" or not hasattr(self.operations, name):
            raise NotEmulatedError(f"Triton's {name}")
        if name.endswith("_ty"):
            return getattr(self.operations, name)
        return functools.partial(self._record, name)

    @contextlib.contextmanager
    def apart(self) -> Iterator[list[Step]]:
        """Record into a list of its own meanwhile."""
        outer, self.steps = self.steps, []
        try:
            yield self.steps
        finally:
            self.steps = outer

    def _record(self, name: str, *given: Any, **named: Any) -> Slot:
        operation = getattr(self.operations, name)
        operands = inspect.signature(operation).bind(*given, **named).args if named else given
        slots = _slots_in(operands)
        result = Slot(sources=[] if name in _NEVER_CONSTANT else slots)
        if name in _WRITES:
            self.written_pointers.append(slots[0])
        self.makes_pointers |= name == "create_int_to_ptr"

        def compute() -> None:
            result.value = operation(*map(_value_of, operands))

        if name not in _NEVER_CONSTANT and all(slot.is_constant for slot in slots):
            compute()
            result.is_constant = True
        else:
            self.steps.append(compute)
        return result

    def create_split(self, pairs: Slot) -> tuple[Slot, Slot]:
        return self._record("create_half", pairs, 0), self._record("create_half", pairs, 1)

    def create_reduce(self, inputs: list[Slot], axis: int) -> Combining:
        combining = Combining(inputs, axis)
        self.steps.append(combining.reduce)
        return combining

    def create_scan(self, inputs: list[Slot], axis: int, reverse: bool) -> Combining:
        combining = Combining(inputs, axis)
        self.steps.append(functools.partial(combining.scan, bool(reverse)))
        return combining

    def create_block_with_parent(self, combining: Combining, _types: object) -> Combining:
        self._combining.append(combining)
        self.steps = combining.steps
        return combining

    def create_reduce_ret(self, *results: Slot) -> None:
        self._combining.pop().combined = results

    create_scan_ret = create_reduce_ret

    def get_insertion_point(self) -> list[Step]:
        return self.steps

    def restore_insertion_point(self, steps: list[Step]) -> None:
        self.steps = steps

    def get_loc(self) -> None:
        """Return nothing, since steps keep no place in the source."""

    def set_loc(self, *_: object) -> None:
        """Drop a place in the source."""

    @property
    def is_combining(self) -> bool:
        return bool(self._combining)
