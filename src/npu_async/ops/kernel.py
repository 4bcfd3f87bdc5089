"""Runs a function of tensors as one dispatcher op, as hardware runs a fused operator.

The device then sees one launch, autocast cannot reach the steps, and what they make takes no
device memory. The op's tensors travel as lists, and its other arguments as JSON.
"""

import json
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

NAMESPACE = "npu_async"

Arguments = dict[str, Any]
Outputs = list[Any]  # tensors, or None for an output that is not defined

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_names: list[str] = []
_registrars: list[Callable[[str], object]] = []


def on_each_kernel(register: Callable[[str], object]) -> None:
    """Tells a device each kernel's op name, now and as more are made."""
    _registrars.append(register)
    for name in _names:
        register(name)


@dataclass(frozen=True)
class ShapeOnly:
    """Stands for a tensor whose values the kernel does not need. It arrives as zeros."""

    shape: Sequence[int]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "ShapeOnly":
        return cls(list(tensor.shape), tensor.dtype)


class Kernel:
    """A function to call with keywords. `writes` names the arguments that it changes in place."""

    def __init__(self, name: str, function: Callable[..., Any], writes: Sequence[str] = ()) -> None:
        self.name, self.function, self._writes = name, function, writes
        if writes:
            _library.define(f"{name}(str call, Tensor[] read, Tensor(a!)[] written) -> ()")
        else:
            _library.define(f"{name}(str call, Tensor[] read) -> Tensor?[]")
        for key in ("CPU", "Meta"):
            _library.impl(name, self._run, key)
        base, _, overload = name.partition(".")
        self._op = getattr(getattr(getattr(torch.ops, NAMESPACE), base), overload or "default")
        _names.append(f"{NAMESPACE}::{name}")
        for register in _registrars:
            register(_names[-1])

    def __call__(self, /, **arguments: Any) -> Outputs:
        if any(hasattr(each, "device_mesh") for each in listed(list(arguments.values()))):
            return listed(self.function(**arguments))  # DTensor knows how to shard each step
        return self.launch(arguments)

    def launch(self, arguments: Arguments) -> Outputs:
        written = listed([arguments[name] for name in self._writes])
        call, tensors = pack(arguments, first=written)
        if not self._writes:
            return list(self._op(call, tensors))
        self._op(call, tensors[len(written) :], written)
        torch.autograd.graph.increment_version(written)
        return written

    def _run(self, call: str, read: list[Tensor], written: Sequence[Tensor] = ()) -> Outputs | None:
        tensors = [*written, *read]

        def zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            return tensors[0].new_zeros(shape, dtype=dtype)

        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
            results = self.function(**unpack(call, tensors, zeros))
            return None if self._writes else [_own(each, tensors) for each in listed(results)]


def pack(arguments: Arguments, first: Sequence[Tensor] = ()) -> tuple[str, list[Tensor]]:
    tensors = list(first)

    def encode(value: Any) -> Any:
        if isinstance(value, Tensor):
            if not any(value is each for each in tensors):
                tensors.append(value)
            return {"$tensor": [value is each for each in tensors].index(True)}
        if isinstance(value, ShapeOnly):
            return {"$zeros": value.shape, "dtype": value.dtype}
        if isinstance(value, torch.dtype):
            return {"$dtype": str(value).removeprefix("torch.")}
        return operator.index(value) if hasattr(value, "__index__") else float(value)

    return json.dumps(arguments, default=encode), tensors


def unpack(
    call: str, tensors: Sequence[Tensor], zeros: Callable[..., Any] = ShapeOnly
) -> Arguments:
    def decode(fields: dict[str, Any]) -> Any:
        if "$zeros" in fields:
            return zeros(fields["$zeros"], fields["dtype"])
        if "$dtype" in fields:
            return getattr(torch, fields["$dtype"])
        return tensors[fields["$tensor"]] if "$tensor" in fields else fields

    arguments: Arguments = json.loads(call, object_hook=decode)
    return arguments


def listed(values: Any) -> Outputs:
    if not isinstance(values, list | tuple):
        return [values]
    return [each for value in values for each in listed(value)]


def _own(result: Tensor | None, inputs: Sequence[Tensor]) -> Tensor | None:
    """Hardware writes each output to a new, contiguous block."""
    if result is None:
        return None
    is_view = result._base is not None or any(
        result.untyped_storage() is each.untyped_storage() for each in inputs
    )
    fills_storage = result.storage_offset() == 0 and result.is_contiguous() and not is_view
    result = result.detach()
    return result if fills_storage else result.clone(memory_format=torch.contiguous_format)
