"""Looks for damage in what a program saves, or reads out of its tensors."""

import contextlib
import inspect
import io
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npu_async.checks.damage.exits import Exits
from npu_async.checks.damage.flow import DamageFlow
from npu_async.checks.state import hooks
from npu_async.checks.state.parts import OnHost, local
from npu_async.events.source import calling_line

_MAX_DEPTH = 12


@dataclass(eq=False)
class SaveWatch:
    """Tells `exits` which tensors have left torch, and for which file."""

    flow: DamageFlow
    exits: Exits
    on_host: OnHost
    after_save: Callable[[str | None], None]  # gets the program's source line

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which this hears from the hooks, if they are in place."""
        return hooks.after_saves(self)

    def note_save(self, how: str, value: object, file: object) -> None:
        """Note a finished save. One into memory counts as a read."""
        source = calling_line()
        if file is None or isinstance(file, io.BytesIO):
            self.note_read(how, value)
        elif self.flow.marks.by_storage:
            self.exits.note_saved(self._tensors_in(value), _name_of(file), source)
        self.after_save(source)

    def note_read(self, how: str, value: object) -> None:
        """Note a read, unless no line of the program is behind it: that is the emulator's own."""
        if self.flow.marks.by_storage and not self.flow.is_paused and (source := calling_line()):
            self.exits.note_leaving((tensor for _, tensor in self._tensors_in(value)), how, source)
        if how == "numpy" and self.flow.contents.is_by_shapes and not self.flow.is_paused:
            for _, tensor in self._tensors_in(value):
                self.exits.note_exposed(tensor)
        if how.startswith("_share") and self.flow.fresh.is_active:
            self.flow.fresh.note_exposed(tensor for _, tensor in self._tensors_in(value))

    def _tensors_in(self, value: object) -> list[tuple[str | None, Tensor]]:
        with self.flow.paused():
            return [(name, self.on_host(tensor)) for name, tensor in _tensors_in(value)]


def _name_of(file: object) -> str:
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return os.path.abspath(name) if isinstance(name, str | os.PathLike) else "a file"


def _tensors_in(value: object) -> Iterator[tuple[str | None, Tensor]]:
    """Yield the tensors in a nested value, each with the keys that lead to it."""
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
    """Return the keys and values within a container, or an object's attributes."""
    if isinstance(item, Mapping):
        return list(item.items())
    if isinstance(item, list | tuple):
        return list(enumerate(item))
    is_code = inspect.ismodule(item) or inspect.isclass(item) or inspect.isroutine(item)
    return [] if is_code else list(getattr(item, "__dict__", {}).items())
