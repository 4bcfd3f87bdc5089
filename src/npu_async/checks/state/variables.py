"""Finds the tensors that a script's own variables lead to, by the names that it has for them."""

import inspect
import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module

from npu_async.events.source import is_the_users

Variable = tuple[str, object]

# These bound the cost of a search, since a variable may lead to a whole data set.
_MAX_OBJECTS = 20_000
_MAX_ITEMS = 4096  # of one container
_PLAIN = (int, float, str, bytes, type(None))


def variables_of_callers() -> list[Variable]:
    """Return the variables of the program's functions that this thread is in, outermost first."""
    found: list[Variable] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_the_users(frame.f_code.co_filename):
            found[:0] = [*tuple(frame.f_globals.items()), *_locals_of(frame)]
        frame = frame.f_back
    return found


def variables_of_script() -> list[Variable]:
    """Return the main module's variables, which are all that is left once a program has ended."""
    return list(vars(sys.modules["__main__"]).items())


def tensors_in(variables: Iterable[Variable]) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor with the shortest name of it, or of the list or dict that it is in."""
    pending, seen = deque(variables), set()
    for _ in range(_MAX_OBJECTS):
        if not pending:
            return
        name, value = pending.popleft()
        # `isinstance` would ask a lazy proxy for its class, and so run its code.
        if issubclass(type(value), Tensor):
            assert isinstance(value, Tensor)
            yield name, value
        elif id(value) not in seen and not name.startswith("__"):
            seen.add(id(value))
            pending += (member for member in _members(name, value) if type(member[1]) not in _PLAIN)


def _locals_of(frame: FrameType) -> list[Variable]:
    """Return a function's variables, and leave nothing behind that keeps their values alive."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return []
    snapshot = frame.f_locals
    found = list(snapshot.items())
    # Before Python 3.13 the frame keeps this dict, and a call of `locals()` gives the same one.
    if type(snapshot) is dict and {"locals", "vars", "exec"}.isdisjoint(frame.f_code.co_names):
        snapshot.clear()
    return found


def _members(name: str, value: Any) -> list[Variable]:
    """Return what a container or an object holds. A library's working memory is left out."""
    kind = type(value)
    # The methods of the built-in types are called, so that no subclass runs the program's code.
    for sequence in (list, tuple, deque):
        if issubclass(kind, sequence):
            items = list(itertools.islice(sequence.__iter__(value), _MAX_ITEMS))
            return [(name, item) for item in items]
    if issubclass(kind, dict):
        entries = list(itertools.islice(dict.items(value), _MAX_ITEMS))
        return [(_name_of_entry(name, key, item), item) for key, item in entries]
    if issubclass(kind, type) or not kind.__dictoffset__:
        return []
    if issubclass(kind, Module):
        fields = vars(value)
        own = _own_attributes(fields) if _is_the_users(kind) else []
        members = [*own, *tuple(fields.get("_modules", {}).items())]
    elif kind is SimpleNamespace or _is_the_users(kind) or _has_a_state(kind):
        members = list(vars(value).items())
    else:
        return []
    return [(f"{name}.{field}", member) for field, member in members]


def _name_of_entry(name: str, key: object, item: object) -> str:
    """Name a dict's tensors after the dict, as those of a state dict belong together."""
    has_own_name = type(key) is str and not issubclass(type(item), Tensor)
    return f"{name}[{key!r}]" if has_own_name else name


def _own_attributes(fields: dict[str, object]) -> list[Variable]:
    """Return a module's attributes, without those that torch gives every module."""
    return [field for field in tuple(fields.items()) if field[0] not in Module.__annotations__]


def _is_the_users(kind: type) -> bool:
    path = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or (path is not None and is_the_users(path))


def _has_a_state(kind: type) -> bool:
    """Return whether a library's class is one that is saved, such as an average of weights.

    An optimizer or a scaler is not meant, since what it holds beside its state is working memory.
    """
    if issubclass(kind, GradScaler):
        return False
    return hasattr(kind, "state_dict") and not hasattr(kind, "zero_grad")
