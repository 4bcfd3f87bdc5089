"""Files of the safetensors format by shapes.

A tensor with no values is a hole in its file. So the header is true, for programs that parse it.
"""

import importlib
import itertools
import json
import math
import os
import struct
import sys
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch import Tensor

from npu_async import patches
from npu_async.checks.state.hooks import origin_of, restore_origin
from npu_async.dropin.shapes.storages import is_large, mark, values_of
from npu_async.ops.values import Values

_MODULE = "safetensors.torch"
_METADATA = "__metadata__"
_MARKS = "npu_async_values"  # the key of the metadata that lists the tensors with unknown values
_ORIGINS = "npu_async_origins"  # and the key for what the checks of a recovery know of them
_HEADER_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 8
_DTYPES = {
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
}

Function = Callable[..., Any]


def patch_safetensors() -> None:
    """Patch the library when it is imported, or now if it has been."""
    patches.wrap("safetensors:safe_open", _opening_by_shapes, lazily=True, everywhere=True)
    if _MODULE in sys.modules and not hasattr(sys.modules[_MODULE], "save_file"):
        # It is that module which is importing torch. Its importer will get this finished copy.
        del sys.modules[_MODULE]
        importlib.import_module(_MODULE)
    patches.wrap(f"{_MODULE}:save_file", _saving_holes, lazily=True, everywhere=True)


def _saving_holes(plain: Function) -> Function:
    @wrapt.decorator
    def save_file(_plain: Function, _instance: None, args: Any, options: Any) -> None:
        save_holes(*args, **options)

    def save_holes(tensors: Any, filename: Any, metadata: dict[str, str] | None = None) -> None:
        if not _is_acceptable(tensors):
            plain(tensors, filename, metadata)  # It raises the library's own error.
            return
        on_host = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
        states = {name: values_of(tensor) for name, tensor in on_host.items()}
        marks = {name: values for name, values in states.items() if values is not Values.KNOWN}
        if marks:
            metadata = {**(metadata or {}), _MARKS: json.dumps(marks)}
        if origins := {name: text for name in marks if (text := origin_of(on_host[name]))}:
            metadata = {**(metadata or {}), _ORIGINS: json.dumps(origins)}
        absent = {name: on_host[name] for name in marks if marks[name] is Values.ABSENT}
        empty = {name: tensor.new_empty(0, *tensor.shape) for name, tensor in absent.items()}
        plain(on_host | empty, filename, metadata)
        if absent:
            _widen(filename, {name: tensor.nbytes for name, tensor in absent.items()})

    return save_file(plain)


def _is_acceptable(tensors: object) -> bool:
    """Return whether these are dense tensors with no bytes in common, as the library demands."""
    if not isinstance(tensors, dict):
        return False
    spans = []
    for tensor in tensors.values():
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_meta:
            return False
        if not tensor.is_contiguous() or (tensor.numel() and not tensor.data_ptr()):
            return False
        if tensor.numel():
            spans.append((str(tensor.device), tensor.data_ptr(), tensor.nbytes))
    return not any(
        device == next_device and start + nbytes > next_start
        for (device, start, nbytes), (next_device, next_start, _) in itertools.pairwise(
            sorted(spans)
        )
    )


def _widen(path: Any, sizes: dict[str, int]) -> None:
    """Rewrite a file so that these tensors, saved with a first dimension of 0, are holes."""
    with open(path, "r+b") as file:
        header = _read_header(file)
        data, end, parts = file.read(), 0, []
        names = [name for name in header if name != _METADATA]
        for name in sorted(names, key=lambda name: header[name]["data_offsets"]):
            entry = header[name]
            part = data[slice(*entry["data_offsets"])]
            if name in sizes:
                del entry["shape"][0]
            parts.append((end, part))
            entry["data_offsets"] = [end, end := end + sizes.get(name, len(part))]
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _ALIGNMENT)
        file.seek(0)
        file.truncate()
        start = file.write(_HEADER_LENGTH.pack(len(text)) + text)
        for offset, part in parts:
            file.seek(start + offset)
            file.write(part)
        file.truncate(start + end)


def _read_header(file: Any) -> dict[str, Any]:
    [length] = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))
    header: dict[str, Any] = json.loads(file.read(length))
    return header


def _opening_by_shapes(plain: Any) -> Any:
    @wrapt.decorator
    def safe_open(_plain: Any, _instance: None, args: Any, options: Any) -> Any:
        return open_file(*args, **options)

    def open_file(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        if framework not in ("pt", "torch", "pytorch"):
            return plain(filename, framework, device, **options)
        # For torch the library maps the file writable, which fails beyond the host's memory.
        reader = _Reader(plain(filename, "numpy", **options), filename, device or "cpu")
        if reader.knows_all_dtypes():
            return reader
        reader.__exit__()
        return plain(filename, framework, device, **options)

    return safe_open(plain)


class _Reader(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Gives a file's tensors, and reads only those that are small and have values."""

    def __init__(self, handle: Any, path: Any, device: Any) -> None:
        super().__init__(handle)
        self._self_device = device
        self._self_file = os.open(path, os.O_RDONLY)
        with open(self._self_file, "rb", closefd=False) as file:
            self._self_header = _read_header(file)
            self._self_start = file.tell()
        metadata = self._self_header.pop(_METADATA, None) or {}
        self._self_marks = json.loads(metadata.get(_MARKS, "{}"))
        self._self_origins = json.loads(metadata.get(_ORIGINS, "{}"))

    def __enter__(self) -> "_Reader":
        return self

    def __exit__(self, *_: object) -> None:
        self.__wrapped__.__exit__(None, None, None)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        """Close the file only now, since a slice can be read after the handle has been closed."""
        if hasattr(self, "_self_file"):
            close(self._self_file)

    def knows_all_dtypes(self) -> bool:
        return all(entry["dtype"] in _DTYPES for entry in self._self_header.values())

    def metadata(self) -> dict[str, str] | None:
        metadata: dict[str, str] | None = self.__wrapped__.metadata()
        if metadata and metadata.pop(_MARKS, None):
            metadata.pop(_ORIGINS, None)
            return metadata or None
        return metadata

    def get_slice(self, name: str) -> "_Slice":
        def read(index: Any) -> Tensor:
            whole = self._on_host(name)
            part = whole[index]
            if part.numel() != whole.numel():
                part = part.clone(memory_format=torch.contiguous_format)
            return part.to(self._self_device)

        return _Slice(self.__wrapped__.get_slice(name), read)

    def get_tensor(self, name: str) -> Tensor:
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self.__wrapped__.offset_keys()}

    def _on_host(self, name: str) -> Tensor:
        entry = self._self_header[name]
        shape, dtype = entry["shape"], _DTYPES[entry["dtype"]]
        nbytes = math.prod(shape) * dtype.itemsize
        values = Values(self._self_marks.get(name, Values.KNOWN))
        if is_large(nbytes, dtype):
            values = Values.ABSENT
        if values is Values.ABSENT or not nbytes:
            storage = torch.UntypedStorage(nbytes)
        else:
            data = os.pread(self._self_file, nbytes, self._self_start + entry["data_offsets"][0])
            storage = torch.frombuffer(bytearray(data), dtype=torch.uint8).untyped_storage()
        mark(storage, values)
        tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(shape)
        if name in self._self_origins:
            restore_origin(tensor, self._self_origins[name])
        return tensor


class _Slice(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Gives parts of one tensor of a file."""

    def __init__(self, plain: Any, read: Callable[[Any], Tensor]) -> None:
        super().__init__(plain)
        self._self_read = read

    def __getitem__(self, index: Any) -> Tensor:
        return self._self_read(index)
