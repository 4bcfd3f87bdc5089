"""`@operator`, which makes a function into one of torch_npu's operators."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from npu_async.errors import ErrCode, Failure, Module, NotEmulatedError
from npu_async.ops.costs import CostRule, by_bytes
from npu_async.ops.derivative import Derivative, DifferentiableKernel
from npu_async.ops.kernel import Kernel
from npu_async.ops.workspaces import Workspace, of_ascend_c

Function = Callable[..., Any]


@dataclass(frozen=True)
class Operator:
    """A fused operator's row in the op table."""

    overload: str  # such as `npu_grouped_matmul.List`
    schema: str
    function: Function
    derivative: Derivative | None
    library: str  # its namespace in `torch.ops`
    keeps_first: str | None  # a tensor argument whose first value a process goes on using

    @property
    def name(self) -> str:
        return self.overload.partition(".")[0]

    @property
    def has_backward(self) -> bool:
        return self.derivative is not None

    @property
    def communicates(self) -> bool:
        """Whether it includes a collective, on the communicator that its `hcom` names."""
        return "hcom" in inspect.signature(self.function).parameters


DECLARED: list[Operator] = []
_running = contextvars.ContextVar("running", default="an operator")
_front_doors: list[Callable[[Failure], Exception | None]] = []
_note_takers: list[Callable[[str], object]] = []


def raise_refusals_as(to_exception: Callable[[Failure], Exception | None]) -> None:
    """Have a front door give its device and rank to the errors of `need`.

    It returns None for a call that is not its own. The one that was added last is asked first.
    """
    _front_doors.insert(0, to_exception)


def need(holds: object, text: str) -> None:
    """Unless a condition holds, refuse the running operator's arguments as torch_npu does."""
    if holds:
        return
    failure = Failure(f"{_running.get()}: {text}", ErrCode.PARAM, Module.OPS)
    for to_exception in _front_doors:
        if (error := to_exception(failure)) is not None:
            raise error
    raise failure.as_raised(device=-1, rank=-1, compact=False)


def send_notes_to(take: Callable[[str], object]) -> None:
    """Have a front door log what the operators `note`."""
    _note_takers.append(take)


def note(text: str) -> None:
    """Tell the user something about the running operator, whose name comes before the text."""
    for take in _note_takers:
        take(f"{_running.get()} {text}")


def not_emulated(what: str) -> NotEmulatedError:
    """Return the error for a form of the running operator that is not emulated."""
    return NotEmulatedError(f"{_running.get()} with {what}")


def kernel(
    name: str,
    function: Function,
    derivative: Derivative | None = None,
    writes: Sequence[str] = (),
    workspace: Workspace = of_ascend_c,
    opaque: bool = False,
    cost: CostRule = by_bytes,
) -> Kernel:
    """Return the function as one launch, which is logged under this name."""
    named = _named(name.partition(".")[0], function)
    if derivative is None:
        return Kernel(name, named, workspace, cost, writes, opaque)
    return DifferentiableKernel(name, named, workspace, cost, derivative, opaque)


def operator(
    schema: str,
    derivative: Derivative | None = None,
    ignores: str = "",
    on_host: bool = False,
    workspace: Workspace = of_ascend_c,
    cost: CostRule = by_bytes,
    takes: Sequence[str] = (),
    library: str = "npu",
    keeps_first: str | None = None,
    check: Callable[..., None] | None = None,
) -> Callable[[Function], Function]:
    """Declare an operator by op-plugin's schema. The result takes the schema's arguments.

    The function names the arguments that it uses, or else `takes` does. Of the others, those in
    `ignores` are tuning hints, and the rest raise "not emulated" unless they keep their defaults.
    It runs as one kernel, unless it is `on_host`: then it launches kernels itself, and they have
    the derivative, the workspace and the cost.

    `check` gets every argument by name before the launch, on the caller's thread. It is the place
    for a `note`, and for a refusal that goes by strides or by an argument that is ignored.
    """
    parsed = torch._C.parse_schema(schema)
    overload = schema.partition("(")[0]
    signature = inspect.Signature([_parameter(argument) for argument in parsed.arguments])
    writes = [argument.name for argument in parsed.arguments if argument.is_write]
    ignored = ignores.split()
    returns_one = [str(result.type) for result in parsed.returns] == ["Tensor"]

    def declare(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        has_keywords = any(given.kind is given.VAR_KEYWORD for given in parameters.values())
        used = takes or (signature.parameters if has_keywords else parameters)
        run = function
        if not on_host:
            run = kernel(overload, function, derivative, writes, workspace, cost=cost)

        def call(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            arguments = {}
            for name, value in bound.arguments.items():
                if name in ignored:
                    continue
                if name in used:
                    arguments[name] = value
                elif not _is_unset(value, signature.parameters[name].default):
                    raise not_emulated(f"`{name}`")
            if check is not None:
                check(**bound.arguments)
            results = run(**arguments)
            if on_host:
                return results
            if not parsed.returns:
                return None
            if returns_one:
                return results[0]
            return tuple(results) if len(parsed.returns) > 1 else results

        declared: Any = _named(parsed.name, call)
        declared.__name__ = declared.__qualname__ = parsed.name
        declared.__doc__, declared.__module__ = function.__doc__, function.__module__
        declared.__signature__ = signature
        DECLARED.append(Operator(overload, schema, declared, derivative, library, keeps_first))
        return declared  # type: ignore[no-any-return]

    return declare


def refusing_as(name: str) -> Callable[[Function], Function]:
    """Return a decorator for a check that runs outside any operator, whose errors get this name."""
    return functools.partial(_named, name)


def _named(name: str, function: Function) -> Function:
    """Return the function such that its errors name this operator."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        token = _running.set(name)
        try:
            return function(*args, **kwargs)
        finally:
            _running.reset(token)

    return run


def _parameter(argument: Any) -> inspect.Parameter:
    """Return an argument of a schema as a parameter of a Python signature."""
    kinds = inspect.Parameter
    kind = kinds.KEYWORD_ONLY if argument.kwarg_only else kinds.POSITIONAL_OR_KEYWORD
    default = argument.default_value if argument.has_default_value() else kinds.empty
    return inspect.Parameter(argument.name, kind, default=default)


def _is_unset(value: Any, default: Any) -> bool:
    """Return whether an argument is None, an empty list or its scalar default."""
    if isinstance(value, list | tuple):
        return not value
    return value is None or (not isinstance(value, torch.Tensor) and value == default)
