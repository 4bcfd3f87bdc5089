"""The one way to apply a patch. It refuses a target that the table lacks, or that is missing."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from npu_async.patches.row import How, Patch
from npu_async.patches.table import TABLE

_ROWS = {
    (target, row.how): row
    for rows in TABLE.values()
    for row in rows
    for target in row.targets.split()
}


def wrap(
    target: str,
    decorate: Callable[[Any], object],
    *,
    lazily: bool = False,
    everywhere: bool = False,
    on: object = None,
) -> contextlib.ExitStack:
    """Replace the target with `decorate(target)`. Closing the result undoes that.

    With `lazily` this waits until something else imports the target's module. With `everywhere` it
    also reaches the modules that have imported the target by name. With `on` it changes only that
    instance or subclass of the target's owner.
    """
    row = _row_of(target, How.REPLACE)
    undo, is_undone = contextlib.ExitStack(), False

    def cancel() -> None:
        nonlocal is_undone
        is_undone = True

    def replace(_module: object = None) -> None:
        if is_undone or (row.only_in and not exists(target)):
            return
        owner, name = _existing(target) if on is None else (on, _existing(target)[1])
        plain = getattr(owner, name)
        wrapped = decorate(plain)
        _set(owner, name, wrapped, undo)
        if everywhere:
            _replace_in_modules(name, plain, wrapped)
            undo.callback(_replace_in_modules, name, wrapped, plain)

    undo.callback(cancel)
    module = target.partition(":")[0]
    if lazily and module not in sys.modules:
        call("wrapt:register_post_import_hook", replace, module)
    else:
        replace()
    return undo


def assign(target: str, value: object) -> contextlib.ExitStack:
    """Give the target this value. Closing the result undoes that."""
    wildcard = target.removesuffix(_name_in(target)) + "*"
    if (target, How.ADD) not in _ROWS and (wildcard, How.ADD) not in _ROWS:
        return wrap(target, lambda _plain: value)
    undo = contextlib.ExitStack()
    _set(owner_of(target), _name_in(target), value, undo)
    return undo


def call(target: str, /, *args: object, **options: object) -> Any:
    """Call a target that registers a hook or changes a registry, and return its result."""
    _row_of(target, How.CALL)
    return getattr(*_existing(target))(*args, **options)


def owner_of(target: str) -> Any:
    """Import the target's module, and return the module, class or object that holds the target."""
    module, _, path = target.partition(":")
    try:
        return functools.reduce(getattr, path.split(".")[:-1], importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise _missing(target) from error


def exists(target: str) -> bool:
    """Return whether the installed versions have the target."""
    try:
        _existing(target)
    except RuntimeError:
        return False
    return True


def _row_of(target: str, how: How) -> Patch:
    if (target, how) not in _ROWS:
        raise LookupError(f"npu_async's table of patches does not list {target} as {how.value}")
    return _ROWS[target, how]


def _name_in(target: str) -> str:
    return target.partition(":")[2].rpartition(".")[2]


def _existing(target: str) -> tuple[Any, str]:
    """Return the target's owner and name. Replacing a name that has gone would do nothing."""
    owner, name = owner_of(target), _name_in(target)
    if not hasattr(owner, name):
        raise _missing(target)
    return owner, name


def _missing(target: str) -> RuntimeError:
    return RuntimeError(f"npu_async patches {target}, which the installed version does not have")


def _set(owner: object, name: str, value: object, undo: contextlib.ExitStack) -> None:
    """Set an attribute, and tell `undo` how to bring back the owner's own or the inherited one."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def _replace_in_modules(name: str, old: object, new: object) -> None:
    for module in tuple(sys.modules.values()):
        # A lazy module would load itself if it were asked for an attribute in the usual way.
        is_a_module = issubclass(type(module), ModuleType)
        if is_a_module and object.__getattribute__(module, "__dict__").get(name) is old:
            setattr(module, name, new)
