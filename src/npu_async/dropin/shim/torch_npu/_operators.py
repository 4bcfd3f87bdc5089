"""Defines `torch.ops.npu` and `.atb`: the fused operators, and those on storages and formats."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_async import patches
from npu_async.dropin.notes import note
from npu_async.dropin.process.state import state
from npu_async.dropin.process.storages import storages
from npu_async.events.inputs import FirstUse
from npu_async.ops import catalog
from npu_async.ops.declare import Operator, send_notes_to
from npu_async.ops.kernel import has_values
from npu_async.ops.sharding import has_dtensors
from torch_npu._float_status import ON_THE_FLAG
from torch_npu._not_emulated import add_missing_operators, stand_in
from torch_npu.distributed import _communicators
from torch_npu.npu._format import Format
from torch_npu.npu.utils import _checked_index
from torch_npu.utils._error_code import ErrCode, pta_error

_CAST_OPTIONS = "*, int? customize_dtype=None, int? input_dtype=None"


@functools.cache
def _library(name: str) -> torch.library.Library:
    return torch.library.Library(name, "FRAGMENT")


def _casting(cast: Callable[[Tensor, object], Tensor]) -> Callable[..., Tensor]:
    """Return a format cast as a kernel that takes the schema's further options."""

    def kernel(
        self: Tensor, format: object, customize_dtype: int | None = None, input_dtype: object = None
    ) -> Tensor:
        if customize_dtype is not None:
            text = "customize_dtype is not supported by the current soc version."
            raise RuntimeError(text + pta_error(ErrCode.NOT_SUPPORT))
        return cast(self, format)

    return kernel


def _cast_from(self: Tensor, source: object) -> Tensor:
    """Take the other tensor's values and keep the format, as this form of the cast does."""
    assert isinstance(source, Tensor)
    storages.held(self), storages.held(source)
    return self.copy_(source)


def _change_data_ptr(dst: Tensor, src: Tensor, index: int) -> int:
    storages.point_into(dst, src, index)
    return 0


def _empty_with_format(
    size: Sequence[int],
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    acl_format: int = 2,
    **_: object,
) -> Tensor:
    return storages.empty(size, dtype, _checked_index(device), acl_format)


def _empty_with_swapped_memory(size: Sequence[int], **options: Any) -> Tensor:
    note("empty_with_swapped_memory takes the device's memory here, and the host's on hardware")
    return _empty_with_format(size, **options)


_ON_STORAGES: dict[str, Callable[..., Any]] = {
    f"npu_format_cast(Tensor self, int acl_format, {_CAST_OPTIONS}) -> Tensor": _casting(
        storages.cast
    ),
    f"npu_format_cast.Tensor(Tensor self, Tensor dst, {_CAST_OPTIONS}) -> Tensor": _casting(
        storages.cast
    ),
    f"npu_format_cast_.acl_format(Tensor(a!) self, int acl_format, {_CAST_OPTIONS}) "
    "-> Tensor(a!)": _casting(storages.cast_in_place),
    f"npu_format_cast_(Tensor(a!) self, Tensor src, {_CAST_OPTIONS}) -> Tensor(a!)": _casting(
        _cast_from
    ),
    "get_npu_format(Tensor self) -> int": lambda self: int(storages.held(self).descriptor.format),
    "npu_change_data_ptr(Tensor dst, Tensor src, int index) -> int": _change_data_ptr,
    "empty_with_swapped_memory(int[] size, *, ScalarType? dtype=None, Device? device=None) "
    "-> Tensor": _empty_with_swapped_memory,
    "get_storage_size(Tensor self) -> int": storages.storage_numel,
    "empty_with_format(int[] size, *, ScalarType? dtype=None, Layout? layout=None, "
    "Device? device=None, bool? pin_memory=None, int acl_format=2, "
    "int? base_addr_aligned_kb=None) -> Tensor": _empty_with_format,
}


def get_npu_format(self: Tensor) -> Any:
    return Format(torch.ops.npu.get_npu_format(self))  # type: ignore[operator]


def _with_communicator(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the operator such that it gets the communicator that its `hcom` names."""
    signature = inspect.signature(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        size = given.get("world_size") or given.get("ep_world_size", 1)
        given["hcom"] = _communicators.named(given["hcom"], args[0], size)
        return function(**given)

    return call


@functools.cache
def _log_first_use(name: str) -> None:
    state.lazy_call(lambda: state.session().call(FirstUse(name)))


def _logging_first_use(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        _log_first_use(name)
        return function(*args, **kwargs)

    return call


def _or_dtensor(function: Callable[..., Any], row: Operator) -> Callable[..., Any]:
    """Return the operator such that DTensor sees it whole, and not the kernels that it launches."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not has_dtensors(*args, *kwargs.values()):
            return function(*args, **kwargs)
        from torch_npu._sharding import call_with_dtensors

        return call_with_dtensors(row, args, kwargs)

    return call


def _keeping_first(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Return the operator such that it goes on using its first value of the named tensor."""
    signature = inspect.signature(function)
    first: list[tuple[int, Tensor]] = []  # its address, and a copy

    def call(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if has_values(tensor := given[name]):
            if not first:
                first.append((tensor.data_ptr(), tensor.clone()))
            address, given[name] = first[0]
            if address != tensor.data_ptr():
                note(f"{function.__name__} ignores any {name} but a process's first, as upstream")
        return function(**given)

    return call


def define(row: Operator) -> None:
    """Define a fused operator in `torch.ops`."""
    library = _library(row.library)
    library.define(row.schema)
    function = _with_communicator(row.function) if row.communicates else row.function
    if row.keeps_first:
        function = _keeping_first(function, row.keeps_first)
    function = _logging_first_use(function, row.name)
    # It runs above autograd, which then sees its kernels. As upstream, the CPU has none.
    for key in ("PrivateUse1", "Meta"):
        library.impl(row.overload, function, key)
        library.impl(row.overload, _or_dtensor(function, row), f"Autograd{key}")


def define_missing(library: str, name: str) -> None:
    """Give an extension's operator a stand-in, and a definition for which kernels may be added."""
    _library(library).define(f"{name}(...) -> ...")
    path = f"ops.{library}.{name}"
    patches.assign(f"torch:{path}", stand_in(f"torch.{path}"))


def register_operators() -> dict[str, Any]:
    """Define each operator in `torch.ops`, and return them by name."""
    send_notes_to(note)
    library_of = {}
    for row in catalog.operators():
        define(row)
        library_of[row.name] = row.library
    for schema, kernel in (_ON_STORAGES | ON_THE_FLAG).items():
        _library("npu").define(schema)
        overload = schema.partition("(")[0]
        _library("npu").impl(overload, kernel, "CompositeImplicitAutograd")
        library_of[overload.partition(".")[0]] = "npu"
    add_missing_operators(library_of)
    operators = {
        name: getattr(getattr(torch.ops, library), name) for name, library in library_of.items()
    }
    return operators | {"get_npu_format": get_npu_format}
