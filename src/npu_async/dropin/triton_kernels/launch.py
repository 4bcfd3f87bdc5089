"""Makes each launch of a Triton kernel one op of the device."""

import functools
import math
import os
import re
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from npu_async.dropin.notes import note
from npu_async.dropin.triton_kernels.front_end import Program, translate
from npu_async.errors import NotEmulatedError
from npu_async.ops import declare, workspaces
from npu_async.ops.kernel import Kernel, has_values

_MOST_PROGRAMS = 65535
# An op's arguments are plain values, so a launch names its program by its place here.
_programs: list[Program] = []


def _run(program: int, grid: list[int], arguments: list[Any], written: list[Tensor]) -> None:
    """Run a program on the host, unless its tensors have only shapes."""
    if all(has_values(value) for value in arguments if isinstance(value, Tensor)):
        _programs[program].run(grid, arguments)


@functools.cache
def _op_for(name: str) -> Kernel:
    """Return the op of the kernels with this name. `computing.cpp` knows it by its overload."""
    overload = re.sub(r"\W", "_", name, flags=re.ASCII) + ".triton"
    return declare.kernel(
        overload, _run, writes=["written"], workspace=workspaces.nothing, opaque=True
    )


def _as_argument(value: Any) -> Any:
    """Return a number as it is, and a tensor such that autograd does not see it change."""
    if isinstance(value, triton.TensorWrapper):
        value = value.base
    if isinstance(value, Tensor):
        return value.data
    if hasattr(value, "data_ptr"):
        raise NotEmulatedError(f"a {type(value).__name__} as a Triton kernel's pointer")
    return value


def _check_grid(grid: list[int]) -> None:
    """Raise for more programs than CANN launches, unless the compiler is to fold them."""
    is_folded = os.environ.get("TRITON_ALL_BLOCKS_PARALLEL", "").lower() in ("true", "1")
    if math.prod(grid) > _MOST_PROGRAMS and not is_folded:
        raise RuntimeError(
            f"grid should be less than {_MOST_PROGRAMS + 1}! This one has {math.prod(grid)} "
            "programs. Use fewer, or set TRITON_ALL_BLOCKS_PARALLEL=1."
        )


class CompiledKernel:
    """Has what Triton's launchers use of its own class of this name."""

    function = packed_metadata = None

    def __init__(self, source: Any, program: Program) -> None:
        self.name, self._program, self._number = program.name, program, len(_programs)
        _programs.append(program)
        # A launcher also passes the arguments on whose values the kernel was specialized.
        self._is_passed = [name in program.parameters for name in source.signature]

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return lambda *values, stream=None: self._launch([*grid, 1, 1][:3], stream, values)

    def _init_handles(self) -> None:
        """Do nothing, since there is no binary to load."""

    def launch_metadata(self, *_: object) -> None:
        """Return nothing, since no profiler's hook is called."""

    def run(self, x: int, y: int, z: int, stream: int, *rest: Any) -> None:
        _function, _packed_metadata, _metadata, _enter_hook, _exit_hook, *values = rest
        self._launch([x, y, z], stream, tuple(values))

    def _launch(self, grid: list[int], stream: int | None, values: tuple[Any, ...]) -> None:
        driver = triton.runtime.driver.active
        if stream not in (None, driver.get_current_stream()):
            raise NotEmulatedError("a Triton kernel's launch on a stream that is not current")
        _check_grid(grid)
        given = zip(values, self._is_passed, strict=True)
        arguments = [_as_argument(value) for value, is_passed in given if is_passed]
        for name, value in zip(self._program.parameters, arguments, strict=True):
            if isinstance(value, Tensor) and value.is_cpu:
                raise ValueError(f"{self.name}: the pointer {name} is to a CPU tensor")
        if self._program.makes_pointers:
            note(
                f"the Triton kernel {self.name} makes pointers from integers; the checks of races "
                "and damage do not see what it reaches through them"
            )
        written = [arguments[place] for place in self._program.written]
        with torch._C.DisableTorchFunction():
            launch = _op_for(self.name)
            launch(program=self._number, grid=grid, arguments=arguments, written=written)


def compile_kernel(source: Any, target: Any = None, options: Any = None) -> CompiledKernel:
    """Serve as `triton.compile`."""
    if not isinstance(source, triton.compiler.ASTSource):
        raise NotEmulatedError("triton.compile of a file")
    backend = triton.compiler.make_backend(
        target or triton.runtime.driver.active.get_current_target()
    )
    return CompiledKernel(source, translate(source, backend, backend.parse_options(options or {})))
