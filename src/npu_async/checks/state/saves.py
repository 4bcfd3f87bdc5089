"""Watches the calls by which a program's tensors leave torch, most of them for a file."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import io
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from npu_async.checks.damage.exits import Exits
from npu_async.checks.damage.flow import DamageFlow
from npu_async.checks.state.parts import OnHost, local
from npu_async.events.source import calling_line

# By module and function: the parameters for what is saved and for where, if that is a file.
_SAVERS = {
    ("torch.serialization", "save"): ("obj", "f"),
    ("safetensors.torch", "save_file"): ("tensors", "filename"),
    ("safetensors.torch", "save"): ("tensors", None),
}
# These give the program, or another process, the elements of the object that they are called on.
_READERS = (
    (Tensor, "numpy"),
    (Tensor, "tolist"),
    (UntypedStorage, "_share_fd_cpu_"),
    (UntypedStorage, "_share_filename_cpu_"),
)
_MAX_DEPTH = 12


@dataclass(eq=False)
class SaveWatch:
    flow: DamageFlow
    exits: Exits
    on_host: OnHost
    after_save: Callable[[str | None], None]  # gets the program's source line

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Several can watch at once, and end in any order."""
        if not _watches:
            _patch()
        _watches.append(self)
        try:
            yield
        finally:
            _watches.remove(self)
            if not _watches:
                _patches.close()

    def note_save(self, how: str, value: object, file: object) -> None:
        source = calling_line()
        if file is None or isinstance(file, io.BytesIO):
            self.note_read(how, value)
        elif self.flow.marks.by_storage:
            self.exits.note_saved(self._tensors_in(value), _name_of(file), source)
        self.after_save(source)

    def note_read(self, how: str, value: object) -> None:
        """A read with no line of the program behind it is the emulator's own."""
        if self.flow.marks.by_storage and not self.flow.is_paused and (source := calling_line()):
            self.exits.note_leaving((tensor for _, tensor in self._tensors_in(value)), how, source)

    def _tensors_in(self, value: object) -> list[tuple[str | None, Tensor]]:
        with self.flow.paused():
            return [(name, self.on_host(tensor)) for name, tensor in _tensors_in(value)]


# The patches are the whole process's, and so these two are.
_watches: list[SaveWatch] = []
_patches = contextlib.ExitStack()


def _patch() -> None:
    for (module, name), parameters in _SAVERS.items():
        if importlib.util.find_spec(module.partition(".")[0]):
            save = getattr(importlib.import_module(module), name)
            watched = _watched_saver(save, *parameters)
            _replace_everywhere(name, save, watched)
            _patches.callback(_replace_everywhere, name, watched, save)
    for kind, name in _READERS:
        _patches.callback(setattr, kind, name, getattr(kind, name))
        setattr(kind, name, _watched_reader(getattr(kind, name)))


def _watched_saver(save: Callable[..., Any], what: str, where: str | None) -> Callable[..., Any]:
    signature = inspect.signature(save)

    @functools.wraps(save)
    def save_and_note(*args: Any, **options: Any) -> Any:
        result = save(*args, **options)
        given = signature.bind(*args, **options).arguments
        for watch in tuple(_watches):
            watch.note_save(save.__name__, given[what], given[where] if where else None)
        return result

    return save_and_note


def _watched_reader(read: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(read)
    def read_and_note(value: object, *args: Any, **options: Any) -> Any:
        result = read(value, *args, **options)
        for watch in () if torch.compiler.is_compiling() else tuple(_watches):
            watch.note_read(read.__name__, value)
        return result

    return read_and_note


def _replace_everywhere(name: str, old: object, new: object) -> None:
    """Also in the modules that have imported it by name."""
    for module in tuple(sys.modules.values()):
        if (
            inspect.ismodule(module)
            and object.__getattribute__(module, "__dict__").get(name) is old
        ):
            setattr(module, name, new)


def _name_of(file: object) -> str:
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return os.path.abspath(name) if isinstance(name, str | os.PathLike) else "a file"


def _tensors_in(value: object) -> Iterator[tuple[str | None, Tensor]]:
    """Each with the keys that lead to it."""
    pending: list[tuple[tuple[object, ...], Any]] = [((), value)]
    seen = set()
    while pending:
        path, item = pending.pop()
        if id(item) in seen or len(path) > _MAX_DEPTH:
            continue
        seen.add(id(item))
        if isinstance(item, torch.TypedStorage | torch.UntypedStorage):
            storage = item._untyped_storage if isinstance(item, torch.TypedStorage) else item
            item = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        if not isinstance(item, Tensor):
            pending += [((*path, key), child) for key, child in _children(item)][::-1]
        elif (shard := local(item)) is not None:
            keys = [str(key) for key in path if key not in ("_modules", "_parameters", "_buffers")]
            yield ".".join(keys) or None, shard


def _children(item: object) -> list[tuple[object, object]]:
    if isinstance(item, Mapping):
        return list(item.items())
    if isinstance(item, list | tuple):
        return list(enumerate(item))
    is_code = inspect.ismodule(item) or inspect.isclass(item) or inspect.isroutine(item)
    return [] if is_code else list(getattr(item, "__dict__", {}).items())
