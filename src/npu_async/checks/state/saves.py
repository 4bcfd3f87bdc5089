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
from typing import Any

import torch
from torch import Tensor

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
_MAX_DEPTH = 12


@contextlib.contextmanager
def watching_saves(
    flow: DamageFlow, exits: Exits, on_host: OnHost, after_save: Callable[[str | None], None]
) -> Iterator[None]:
    """`after_save` gets the program's source line."""

    def note(how: str, value: object, file: object) -> None:
        source = calling_line()
        if flow.marks.by_storage:
            with flow.paused():
                tensors = [(name, on_host(tensor)) for name, tensor in _tensors_in(value)]
            if file is None or isinstance(file, io.BytesIO):
                exits.note_leaving((tensor for _, tensor in tensors), how, source or how)
            else:
                exits.note_saved(tensors, _name_of(file), source)
        after_save(source)

    def watched_saver(save: Callable[..., Any], what: str, where: str | None) -> Callable[..., Any]:
        signature = inspect.signature(save)

        @functools.wraps(save)
        def save_and_note(*args: Any, **options: Any) -> Any:
            result = save(*args, **options)
            given = signature.bind(*args, **options).arguments
            note(save.__name__, given[what], given[where] if where else None)
            return result

        return save_and_note

    def watched_method(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call_and_note(tensor: Tensor, **options: Any) -> Any:
            result = method(tensor, **options)
            if flow.marks.by_storage and not flow.is_paused and (source := calling_line()):
                exits.note_leaving([on_host(tensor)], method.__name__, source)
            return result

        return call_and_note

    with contextlib.ExitStack() as undo:
        for (module, name), parameters in _SAVERS.items():
            if importlib.util.find_spec(module.partition(".")[0]):
                save = getattr(importlib.import_module(module), name)
                watched = watched_saver(save, *parameters)
                _replace_everywhere(name, save, watched)
                undo.callback(_replace_everywhere, name, watched, save)
        undo.callback(setattr, Tensor, "numpy", Tensor.numpy)
        Tensor.numpy = watched_method(Tensor.numpy)  # type: ignore[method-assign]
        yield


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
