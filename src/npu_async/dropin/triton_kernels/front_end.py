"""Triton's front end, with branches, loops and calls that become steps and not regions of IR."""

import ast
import dataclasses
import inspect
import itertools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.compiler.code_generator import CodeGenerator
from triton.runtime.interpreter import TensorHandle

from npu_async.dropin.triton_kernels.operations import Operations
from npu_async.dropin.triton_kernels.steps import (
    Recorder,
    Slot,
    Step,
    copying,
    origins_of,
    run_steps,
)
from npu_async.errors import NotEmulatedError

Scope = dict[str, Any]


class _Function(CodeGenerator):  # type: ignore[misc]
    """Translates one call of a function. Expressions and assignments are left to Triton."""

    def __init__(self, function: Any, recorder: Recorder, arguments: Scope) -> None:
        # The inherited constructor is left out, since it makes a builder of IR.
        self.jit_fn, self.builder = function, recorder
        self.gscope, self.lscope = function.__globals__, arguments
        self.local_defs: Scope = {}
        self.file_name, self.begin_line, self.cur_node = None, 0, None
        self.visiting_arg_default_value = False
        self.dereference_name = self._define_name_lookup()
        self._results: list[Any] | None = None
        self._returns_a_tuple = False
        self._loops = 0

    def inline(self) -> Any:
        """Record the function's body as one step, and return what it returns."""
        with self.builder.apart() as steps:
            self.visit_compound_statement(self.jit_fn.parse().body[0].body)

        def call() -> None:
            run_steps(steps)

        self.builder.steps.append(call)
        if not self._results:
            return None
        return tuple(self._results) if self._returns_a_tuple else self._results[0]

    def call_JitFunction(self, fn: Any, args: Sequence[Any], kwargs: Scope) -> Any:
        call = inspect.signature(fn.fn).bind(*args, **kwargs)
        call.apply_defaults()
        arguments = {
            name: value if isinstance(value, tl.tensor) else tl.constexpr(value)
            for name, value in call.arguments.items()
        }
        return _Function(fn, self.builder, arguments).inline()

    def visit_Return(self, node: ast.Return) -> None:
        returned = self.visit(node.value)
        values = [] if returned is None else returned if type(returned) is tuple else [returned]
        tensors = [self._as_tensor(value) for value in values]
        if self._results is None:
            self._results = [tl.tensor(Slot(), tensor.type) for tensor in tensors]
            self._returns_a_tuple = len(tensors) > 1
        if _types_of(self._results) != _types_of(tensors):
            types = f"{_types_of(self._results)} and {_types_of(tensors)}"
            raise TypeError(f"Inconsistent return types: {types}")
        self.builder.steps += [copying(_slots_of(self._results), _slots_of(tensors)), lambda: True]

    def visit_If(self, node: ast.If) -> None:
        condition = self.visit(node.test)
        if not isinstance(condition, tl.tensor):
            self.visit_compound_statement(node.body if condition else node.orelse)
            return
        if self._loops and any(isinstance(inner, ast.Return) for inner in ast.walk(node)):
            text = "Cannot have `return` statements inside `while` or `for` statements in triton"
            raise self._unsupported(node, text)
        is_met = self._as_condition(condition)
        (steps, scope), (other_steps, other_scope) = map(self._apart, (node.body, node.orelse))
        for name, value in scope.items():
            other = other_scope.get(name)
            if value is not other and isinstance(value, tl.tensor) and isinstance(other, tl.tensor):
                self.lscope[name] = _merged(name, value, steps, other, other_steps)
        self.builder.steps.append(_branching(is_met, steps, other_steps))

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        condition = self.visit(node.test)
        if not isinstance(condition, tl.tensor):
            return self.visit(node.body if condition else node.orelse)
        is_met = self._as_condition(condition)
        with self.builder.apart() as steps:
            value = self._as_tensor(self.visit(node.body))
        with self.builder.apart() as other_steps:
            other = self._as_tensor(self.visit(node.orelse))
        self.builder.steps.append(_branching(is_met, steps, other_steps))
        return _merged("a conditional expression", value, steps, other, other_steps)

    def visit_For(self, node: Any) -> None:
        kind = self.visit(node.iter.func)
        if kind is tl.static_range:
            super().visit_For(node)
            return
        if kind not in (range, tl.range, tl.parallel):
            raise RuntimeError("Only `range` and `static_range` iterators are currently supported")
        given = [self.visit(argument) for argument in node.iter.args]
        named = dict(map(self.visit, node.iter.keywords))
        loop = (tl.range if kind is range else kind)(*given, **named)
        bounds = [self._as_tensor(bound) for bound in (loop.start, loop.end, loop.step)]
        if not all(bound.dtype.is_int() for bound in bounds):
            raise TypeError(f"For loop bounds and step must all be ints, are {_types_of(bounds)}")
        dtype = bounds[0].dtype
        for bound in bounds:
            dtype = tl.semantic.integer_promote_impl(dtype, bound.dtype)
        start, end, stride = (bound.to(dtype, _builder=self.builder).handle for bound in bounds)
        carried = self._carried_through(node.body)
        counter = Slot()
        steps = self._loop_body(node.body, carried, {node.target.id: tl.tensor(counter, dtype)})

        def repeat() -> bool:
            first = start.value
            for count in range(*(slot.value.data.item() for slot in (start, end, stride))):
                counter.value = TensorHandle(np.array([count], first.data.dtype), first.dtype)
                if run_steps(steps):
                    return True
            return False

        self.builder.steps.append(repeat)

    def visit_While(self, node: ast.While) -> None:
        carried = self._carried_through(node.body)
        with self.builder.apart() as test:
            is_met = self._as_condition(self._as_tensor(self.visit(node.test)))
        steps = self._loop_body(node.body, carried, {})

        def repeat() -> bool:
            run_steps(test)
            while is_met.value:
                if run_steps(steps):
                    return True
                run_steps(test)
            return False

        self.builder.steps.append(repeat)

    def _as_tensor(self, value: Any) -> Any:
        return tl.semantic.to_tensor(value, self.builder)

    def _as_condition(self, value: Any) -> Slot:
        if value.numel.value != 1:
            raise TypeError(f"a condition should be a scalar, not {value.type}")
        if self.builder.is_combining:
            raise NotEmulatedError("a branch on values in a combine_fn of Triton")
        slot: Slot = value.to(tl.int1, _builder=self.builder).handle
        return slot

    def _apart(self, body: list[ast.stmt], more: Scope | None = None) -> tuple[list[Step], Scope]:
        """Return the steps of a block and the names at its end, and keep this scope as it is."""
        outer = self.lscope
        self.lscope = inner = outer | (more or {})
        with self.builder.apart() as steps:
            self.visit_compound_statement(body)
        self.lscope = outer
        return steps, inner

    def _carried_through(self, body: list[ast.stmt]) -> Scope:
        """Give each variable that a loop may assign a slot of its own, and return them."""
        assigned = {
            node.id
            for statement in body
            for node in ast.walk(statement)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        }
        before = {
            name: value
            for name, value in self.lscope.items()
            if name in assigned and isinstance(value, tl.tensor)
        }
        carried = {name: tl.tensor(Slot(), value.type) for name, value in before.items()}
        self.builder.steps.append(copying(_slots_of(carried.values()), _slots_of(before.values())))
        self.lscope.update(carried)
        return carried

    def _loop_body(self, body: list[ast.stmt], carried: Scope, counter: Scope) -> list[Step]:
        self._loops += 1
        steps, scope = self._apart(body, counter)
        self._loops -= 1
        kept = [name for name in carried if name not in counter]
        for name, before in self.lscope.items():
            if name not in counter and scope[name] is not before:
                self._verify_loop_carried_variable(name, scope[name], before)
        targets, sources = ([values[name].handle for name in kept] for values in (carried, scope))
        return [*steps, copying(targets, sources)]


def _slots_of(tensors: Any) -> list[Slot]:
    return [tensor.handle for tensor in tensors]


def _types_of(tensors: Sequence[Any]) -> list[Any]:
    return [tensor.type for tensor in tensors]


def _branching(is_met: Slot, steps: list[Step], other_steps: list[Step]) -> Step:
    return lambda: run_steps(steps if is_met.value else other_steps)


def _merged(name: str, value: Any, steps: list[Step], other: Any, other_steps: list[Step]) -> Any:
    """Return a tensor that has the value of whichever branch has run."""
    if value.type != other.type:
        raise TypeError(f"Mismatched type for {name} between {value.type} and {other.type}")
    merged = Slot()
    steps.append(copying([merged], [value.handle]))
    other_steps.append(copying([merged], [other.handle]))
    return tl.tensor(merged, value.type)


class Program:
    """A kernel as it was specialized, which can run on host tensors."""

    def __init__(self, name: str, parameters: Scope, recorder: Recorder) -> None:
        self.name, self.parameters = name, parameters
        self.makes_pointers = recorder.makes_pointers
        origins = origins_of(recorder.written_pointers)
        # The places of the arguments through which it may write.
        self.written = [
            place
            for place, parameter in enumerate(parameters.values())
            if parameter.dtype.is_ptr() and parameter.handle in origins
        ]
        self._steps, self._operations = recorder.steps, recorder.operations
        self._slots_in_use = threading.Lock()

    def run(self, grid: Sequence[int], arguments: Sequence[Any]) -> None:
        """Run each of the grid's programs in turn."""
        operations = self._operations
        with self._slots_in_use, np.errstate(all="ignore"):
            operations.memory.bound_to(arguments, may_reach_others=self.makes_pointers)
            for parameter, value in zip(self.parameters.values(), arguments, strict=True):
                parameter.handle.value = operations.argument(value, parameter.dtype)
            operations.set_grid_dim(*grid)
            for place in itertools.product(*map(range, grid)):
                operations.set_grid_idx(*place)
                run_steps(self._steps)


def translate(source: Any, backend: Any, options: Any) -> Program:
    """Translate a kernel, and raise Triton's own `CompilationError` where its front end would."""
    function = source.fn
    if not options.debug:  # Only then are the checks of overflow that it builds ever read.
        options = dataclasses.replace(options, sanitize_overflow=False)
    operations = Operations(function.__name__)
    recorder = Recorder(operations, options, backend.get_codegen_implementation())
    constants = {name: tl.constexpr(value) for name, value in source.constants.items()}
    parameters = {
        name: tl.tensor(Slot(), tl.str_to_ty(kind))
        for name, kind in source.signature.items()
        if name not in constants
    }
    with np.errstate(all="ignore"):
        _Function(function, recorder, constants | parameters).inline()
    return Program(function.__name__, parameters, recorder)
