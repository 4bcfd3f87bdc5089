"""`torch.save` and `torch.load` by shapes, and so pickling and distributed checkpoints too.

A storage with no values is written as a mark alone. That needs no seeking, so any stream takes it,
and plain torch refuses the result.
"""

import io
import json
import os
import struct
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, BinaryIO

import torch
import wrapt
from torch import TypedStorage, UntypedStorage

from npu_async import patches
from npu_async.dropin.shapes.storages import is_large, mark, values_of
from npu_async.ops.values import Values

_MARKS = ".npu_async_values"  # the record of a zip file that lists the storages with unknown values
# The old format puts a count of elements before each storage's bytes. Its top byte takes the mark.
_COUNT = struct.Struct("<Q")
_MARK_SHIFT = 56

Function = Callable[..., Any]


def patch_torch_files(steps: dict[str, Function]) -> None:
    """Wrap these functions of `torch.serialization`, which the emulated torch_npu's own call."""
    steps["_save"] = _saving_marks(steps["_save"])
    steps["_load"] = _loading_marks(steps["_load"])
    steps["_legacy_load"] = _dropping_large_storages(steps["_legacy_load"])
    patches.wrap("torch:UntypedStorage._write_file", _writing_mark)
    patches.wrap("torch:UntypedStorage._set_from_file", _reading_mark)


# The zip format.


class _Writer(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Writes an empty record for a storage that has no values."""

    def __init__(self, writer: Any, marks: dict[str, Values]) -> None:
        super().__init__(writer)
        self._self_marks = marks

    def write_record(self, name: str, data: Any, nbytes: int) -> None:
        values = values_of(data) if isinstance(data, UntypedStorage) else Values.KNOWN
        if values is not Values.KNOWN:
            self._self_marks[name] = values
        if values is Values.ABSENT:
            data, nbytes = b"", 0
        self.__wrapped__.write_record(name, data, nbytes)


class _Reader(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Reads no record whose storage is large or had no values."""

    def __init__(self, reader: Any) -> None:
        super().__init__(reader)
        self._self_marks = (
            json.loads(reader.get_record(_MARKS)) if reader.has_record(_MARKS) else {}
        )
        self._self_dtype = torch.uint8

    def expect(self, storage_type: Any) -> None:
        """Note the type of the next storage, which torch asks for as plain bytes."""
        self._self_dtype = getattr(storage_type, "dtype", None) or self._dtype_of_untyped()

    def get_storage_from_record(self, name: str, nbytes: int, kind: object) -> torch.Tensor:
        reader, values = self.__wrapped__, Values(self._self_marks.get(name, Values.KNOWN))
        # A record that is missing or has another size gets torch's own error.
        if values is Values.ABSENT or (
            is_large(nbytes, self._self_dtype) and _has_record(reader, name, nbytes)
        ):
            storage = UntypedStorage(nbytes)
            mark(storage, Values.ABSENT)
            return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        tensor: torch.Tensor = reader.get_storage_from_record(name, nbytes, kind)
        if values is not Values.KNOWN:
            mark(tensor.untyped_storage(), values)
        return tensor

    def _dtype_of_untyped(self) -> torch.dtype:
        """Guess it. The newer dtypes are named only after their storage has been loaded."""
        if not hasattr(self, "_self_has_float8"):
            self._self_has_float8 = b"float8_" in self.__wrapped__.get_record("data.pkl")
        return torch.float8_e4m3fn if self._self_has_float8 else torch.uint8


def _has_record(reader: Any, name: str, nbytes: int) -> bool:
    knows_sizes = hasattr(reader, "get_record_size")
    return bool(reader.has_record(name)) and (
        not knows_sizes or reader.get_record_size(name) == nbytes
    )


def _saving_marks(save: Function) -> Function:
    def save_marks(value: object, writer: Any, *args: Any, **options: Any) -> None:
        marks: dict[str, Values] = {}
        save(value, _Writer(writer, marks), *args, **options)
        if marks:
            record = json.dumps(marks)
            writer.write_record(_MARKS, record, len(record))

    return save_marks


def _loading_marks(load: Function) -> Function:
    def load_marks(file: Any, location: Any, pickle_module: Any, *args: Any, **options: Any) -> Any:
        reader = _Reader(file)

        def load_storage(plain: Function, saved_id: Any) -> Any:
            reader.expect(saved_id[1])
            return plain(saved_id)

        options.pop("overall_storage", None)  # Small storages are read, and never mapped.
        return load(reader, location, _intercepted(pickle_module, load_storage), *args, **options)

    return load_marks


def _intercepted(pickle_module: Any, load_storage: Callable[[Function, Any], Any]) -> Any:
    """Return a module whose unpickler has `load_storage` call torch's loader of storages."""

    class Unpickler(pickle_module.Unpickler):  # type: ignore[misc]
        persistent_load: Function

        def load(self) -> Any:
            plain = self.persistent_load
            self.persistent_load = lambda saved_id: load_storage(plain, saved_id)
            return super().load()

    return SimpleNamespace(**{**vars(pickle_module), "Unpickler": Unpickler})


# The old format, which `pickle` also uses for a tensor on the host.


def _dropping_large_storages(load: Function) -> Function:
    """Mark each large storage as it is made, so that its bytes are skipped when they come."""

    def load_storage(plain: Function, saved_id: Any) -> Any:
        loaded = plain(saved_id)
        if isinstance(loaded, TypedStorage):
            storage = loaded._untyped_storage
            if storage.device.type != "meta" and is_large(storage.nbytes(), loaded.dtype):
                mark(storage, Values.ABSENT)
        return loaded

    def load_small(file: Any, location: Any, pickle_module: Any, **options: Any) -> Any:
        return load(file, location, _intercepted(pickle_module, load_storage), **options)

    return load_small


def _writing_mark(write: Function) -> Function:
    def write_mark(
        storage: UntypedStorage, file: BinaryIO, is_real: bool, has_count: bool, itemsize: int
    ) -> None:
        values = values_of(storage) if has_count and storage.device.type == "cpu" else Values.KNOWN
        if values is Values.KNOWN:
            write(storage, file, is_real, has_count, itemsize)
            return
        file.write(_COUNT.pack(values << _MARK_SHIFT | storage.nbytes() // itemsize))
        if values is Values.STAND_IN:
            write(storage, file, False, False, itemsize)
        file.flush()  # The next storage may be written past Python's buffer.

    return write_mark


def _reading_mark(read: Function) -> Function:
    def read_mark(
        storage: UntypedStorage, file: BinaryIO, offset: int | None, _is_real: bool, itemsize: int
    ) -> UntypedStorage:
        start = file.tell() if offset is None else file.seek(offset)
        head = file.read(_COUNT.size)
        saved, count = divmod(int.from_bytes(head, "little"), 1 << _MARK_SHIFT)
        nbytes = storage.nbytes()
        is_sound = count * itemsize == nbytes and storage.device.type != "meta"
        if is_sound and saved == Values.ABSENT:
            mark(storage, Values.ABSENT)
        elif is_sound and saved == Values.STAND_IN:
            read(storage, io.BytesIO(_COUNT.pack(count) + file.read(nbytes)), None, False, itemsize)
            mark(storage, Values.STAND_IN)
        elif not (is_sound and values_of(storage) is Values.ABSENT and _skip(file, nbytes)):
            file.seek(start)
            read(storage, file, None, False, itemsize)
        return storage

    return read_mark


def _skip(file: BinaryIO, nbytes: int) -> bool:
    """Go past that many bytes, and return whether the file had them."""
    file.seek(nbytes - 1, os.SEEK_CUR)
    return bool(file.read(1))
