"""Runs a function of tensors as one dispatcher op, as hardware runs a fused operator.

The device then sees one launch, autocast cannot reach the steps, and what they make takes no
device memory. The op's tensors travel as lists, and its other arguments as JSON.
"""

import json
import operator
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from npu_async.ops.costs import Cost, CostCall, CostRule
from npu_async.ops.device_rules import mixed_devices_error
from npu_async.ops.launch_key import is_in_a_launch, without_rules
from npu_async.ops.workspaces import Workspace, WorkspaceCall, packing_factors

NAMESPACE = "npu_async"

Arguments = dict[str, Any]
Outputs = list[Any]  # tensors, or None for an output that is not defined

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_kernels: dict[str, "Kernel"] = {}  # by the name of the op
_registrars: list[Callable[[str], object]] = []


def on_each_kernel(register: Callable[[str], object]) -> None:
    """Tell a device each kernel's op name, now and as more are made."""
    _registrars.append(register)
    for name in _kernels:
        register(name)


def named(op: str) -> "Kernel":
    """Return the kernel that is registered as this op."""
    return _kernels[op]


@dataclass(frozen=True)
class ShapeOnly:
    """Stands for a tensor whose values the kernel does not need. It arrives as zeros."""

    shape: Sequence[int]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "ShapeOnly":
        return cls(list(tensor.shape), tensor.dtype)


class Kernel:
    """Registers a function as one op of torch's dispatcher, to be called with keywords.

    `writes` names the arguments that it changes in place. In a job that runs by shapes, one that
    is `opaque` gets fake tensors in place of large ones. Others run their steps, so that they
    still compute with indices and counts.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        workspace: Workspace,
        cost: CostRule,
        writes: Sequence[str] = (),
        opaque: bool = False,
    ) -> None:
        self.name, self.function, self.is_opaque = name, function, opaque
        self._workspace, self._cost, self._writes = workspace, cost, writes
        if writes:
            _library.define(f"{name}(str call, Tensor[] read, Tensor(a!)[] written) -> ()")
        else:
            _library.define(f"{name}(str call, Tensor[] read) -> Tensor?[]")
        _library.impl(name, self._run, "CPU")
        torch.library.register_fake(f"{NAMESPACE}::{name}", self._run, lib=_library)
        overload = name if "." in name else f"{name}.default"
        self._op = operator.attrgetter(overload)(getattr(torch.ops, NAMESPACE))
        _kernels[self._op.name()] = self
        for register in _registrars:
            register(self._op.name())

    def __call__(self, /, **arguments: Any) -> Outputs:
        tensors = {
            name: item
            for name, value in arguments.items()
            for item in listed(value)
            if isinstance(item, Tensor)
        }
        if not _needs_its_steps(tensors.values()):
            _check_devices(self.name, tensors)
            return self.record(arguments)
        with torch._C._DisableAutocast(), torch.set_grad_enabled(self._follows_steps()):
            results = listed(self.function(**arguments))
            if self._writes:
                return results
            return [None if result is None else result.contiguous() for result in results]

    def record(self, arguments: Arguments) -> Outputs:
        """Launch it and tell autograd, which for this class has no derivative to use."""
        outputs = self.launch(arguments)
        return outputs if self._writes else without_derivative(self.name, outputs, arguments)

    def _follows_steps(self) -> bool:
        """Return whether autograd records the function's steps, when it runs as those."""
        return False

    def launch(self, arguments: Arguments) -> Outputs:
        """Run it as one op, which autograd does not see."""
        targets = listed([arguments[name] for name in self._writes])
        written = [tensor for tensor in targets if tensor is not None]
        call, tensors = pack(arguments, first=written)
        with torch.no_grad():
            if not self._writes:
                return list(self._op(call, tensors))
            self._op(call, tensors[len(written) :], written)
        torch.autograd.graph.increment_version(written)
        return written

    def workspace_bytes(
        self, vector_cores: int, call: str, read: list[Tensor], written: Sequence[Tensor] = ()
    ) -> int:
        """Return the workspace of one call of its op."""
        arguments = unpack(call, [*written, *read])
        return self._workspace(WorkspaceCall(arguments, vector_cores, tuple(self._writes)))

    def cost(
        self, results: list[Tensor], call: str, read: list[Tensor], written: Sequence[Tensor] = ()
    ) -> Cost:
        """Return the cost of one call of its op, which has given these results."""
        tensors = [*written, *read]
        arguments = unpack(call, tensors)
        copied = packing_factors(WorkspaceCall(arguments, vector_cores=0))
        on_device = [tensor for tensor in tensors if tensor.is_meta]
        return self._cost(CostCall(arguments, on_device, [*written, *results], copied))

    def _run(self, call: str, read: list[Tensor], written: Sequence[Tensor] = ()) -> Outputs | None:
        """Serve as the op's kernel, for CPU tensors and fake ones."""
        tensors = [*written, *read]

        def zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            return tensors[0].new_zeros(shape, dtype=dtype)

        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast(),
            torch.no_grad(),
            without_rules(),
        ):
            results = self.function(**unpack(call, tensors, zeros))
            if self._writes:
                return None
            return [_own(result, tensors) for result in listed(results)]


def without_derivative(operator: str, outputs: Outputs, arguments: Arguments) -> Outputs:
    """Return the outputs of an operator that has no derivative, as autograd is to know them."""
    values = listed(list(arguments.values()))
    leaves = [value for value in values if getattr(value, "requires_grad", False)]
    if not leaves or not torch.is_grad_enabled():
        return outputs
    function: Any = _WithoutDerivative
    return list(function.apply(operator, outputs, *leaves))


class _WithoutDerivative(torch.autograd.Function):
    """Warns in a backward and gives no gradient, as torch does for an op with no derivative."""

    @staticmethod
    def forward(ctx: Any, name: str, outputs: Outputs, *inputs: Tensor) -> tuple[Any, ...]:
        ctx.operator, ctx.count = name, len(inputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        text = "an autograd kernel was not registered to the Autograd key(s)"
        warnings.warn(f"npu::{ctx.operator}: {text}, so its inputs get no gradient", stacklevel=1)
        return (None,) * (2 + ctx.count)


def _needs_its_steps(tensors: Collection[Tensor]) -> bool:
    """Return whether a kernel has to run as its steps, and cannot be one op.

    `torch.func` transforms each op, and plain CPU tensors have no device to launch on.
    """
    if torch._C._are_functorch_transforms_active():
        return True
    has_a_device = is_in_a_launch() or not all(tensor.is_cpu for tensor in tensors)
    return not (tensors and has_a_device)


def _check_devices(kernel: str, tensors: dict[str, Tensor]) -> None:
    device = next((tensor.device for tensor in tensors.values() if not tensor.is_cpu), None)
    for name, tensor in tensors.items():
        is_a_host_scalar = tensor.is_cpu and tensor.dim() == 0
        if device is not None and tensor.device != device and not is_a_host_scalar:
            raise mixed_devices_error(name, str(tensor.device), str(device), f"in {kernel}")


def has_values(tensor: Tensor) -> bool:
    """Return whether its values are known, which they are not while a graph is traced."""
    # `is_fake` is slow, and only a subclass or a wrapper of torch's own can be or hold a fake.
    is_wrapper = torch._is_functional_tensor(tensor) or not torch._C._has_storage(tensor)
    may_be_fake = type(tensor) is not Tensor or is_wrapper
    return not (tensor.is_meta or (may_be_fake and is_fake(tensor)))


def pack(arguments: Arguments, first: Sequence[Tensor] = ()) -> tuple[str, list[Tensor]]:
    """Return the arguments as JSON, and the tensors that it refers to, after those in `first`."""
    tensors = list(first)

    def encode(value: Any) -> Any:
        if isinstance(value, Tensor):
            for index, tensor in enumerate(tensors):
                if tensor is value:
                    return {"$tensor": index}
            tensors.append(value)
            return {"$tensor": len(tensors) - 1}
        if isinstance(value, ShapeOnly):
            return {"$zeros": value.shape, "dtype": value.dtype}
        if isinstance(value, torch.dtype):
            return {"$dtype": str(value).removeprefix("torch.")}
        return operator.index(value) if hasattr(value, "__index__") else float(value)

    return json.dumps(arguments, default=encode), tensors


def unpack(
    call: str, tensors: Sequence[Tensor], zeros: Callable[..., Any] = ShapeOnly
) -> Arguments:
    """Undo `pack`. `zeros` makes what stands for each `ShapeOnly`."""

    def decode(fields: dict[str, Any]) -> Any:
        if "$zeros" in fields:
            return zeros(fields["$zeros"], fields["dtype"])
        if "$dtype" in fields:
            return getattr(torch, fields["$dtype"])
        return tensors[fields["$tensor"]] if "$tensor" in fields else fields

    arguments: Arguments = json.loads(call, object_hook=decode)
    return arguments


def listed(values: Any) -> Outputs:
    """Return a value, or all that nested lists hold, as one flat list."""
    if not isinstance(values, list | tuple):
        return [values]
    return [item for value in values for item in listed(value)]


def _own(result: Tensor | None, inputs: Sequence[Tensor]) -> Tensor | None:
    """Copy a result that is a view or is not contiguous, since hardware gives each a new block."""
    if result is None:
        return None
    is_view = result._base is not None or any(
        result.untyped_storage() is tensor.untyped_storage() for tensor in inputs
    )
    fills_storage = result.storage_offset() == 0 and result.is_contiguous() and not is_view
    result = result.detach()
    return result if fills_storage else result.clone(memory_format=torch.contiguous_format)
