"""Compares the attributes of torch and the standard library before a job and within its rank."""

import functools
import importlib
import operator
import sys
import types
import warnings
from typing import NamedTuple

import torch

from npu_async.patches.applying import owner_of
from npu_async.patches.row import How
from npu_async.patches.table import TABLE

WATCHED = {"torch", *sys.stdlib_module_names}
OURS = ("npu_async", "torch_npu", "wrapt")
# The emulator's first import of these would make them change other modules of their own accord.
IMPORTED_FIRST = """
    torch._dynamo torch.distributed.fsdp torch.distributed.pipelining torch.distributed.run
    torch.distributed.nn torch.nn.attention.flex_attention torch.utils.cpp_extension
    npu_async.cli.main npu_async.dropin.launcher.elastic
""".split()

before = {}  # `run_command` fills it, and the forked rank inherits it


class Attribute(NamedTuple):
    label: str
    owner: object  # held, so that its id is not reused
    value: object
    items: list  # a copy of what a container holds


def package_of(value):
    return str(getattr(value, "__module__", "")).partition(".")[0]


def items_of(value):
    if type(value).__module__ not in ("builtins", "collections"):
        return []
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | set | tuple) else []


def snapshot():
    """Return each attribute of the watched modules and their classes, by owner's id and name."""
    modules = [
        (f"{name}:", module)
        for name, module in sorted(sys.modules.items())
        if issubclass(type(module), types.ModuleType)
        and vars(module).get("__name__", "").partition(".")[0] in WATCHED
    ]
    classes = {
        id(value): (f"{value.__module__}:{value.__qualname__}.", value)
        for _, module in modules
        for value in tuple(vars(module).values())
        if issubclass(type(value), type) and package_of(value) in WATCHED
    }
    return {
        (id(owner), name): Attribute(prefix + name, owner, value, items_of(value))
        for prefix, owner in (*modules, *classes.values())
        for name, value in tuple(vars(owner).items())
    }


def is_ours(value):
    """Return whether the value is, or directly holds, code of the emulator."""
    kind = type(value)
    if issubclass(kind, types.FunctionType):
        return value.__globals__.get("__name__", "").partition(".")[0] in OURS
    if issubclass(kind, types.MethodType | staticmethod | classmethod):
        return is_ours(value.__func__)
    if issubclass(kind, functools.partial):
        return is_ours(value.func)
    if issubclass(kind, tuple):
        return any(map(is_ours, value))
    return package_of(value if issubclass(kind, type) else kind) in OURS


def is_bookkeeping(attribute):
    """Return whether it is a counter, or the private data in which a library keeps its state."""
    name, value = attribute.label.replace(":", ".").rpartition(".")[2], attribute.value
    is_code = callable(value) or hasattr(type(value), "__get__") or is_ours(value)
    return name == "next_id" or (name.startswith("_") and not is_code)


def is_untouched(old, new):
    has_as_many = len(old.items) == len(new.items)
    return old.value is new.value and has_as_many and all(map(operator.is_, old.items, new.items))


def has_changed(old, new, known_owners):
    if old is not None and is_untouched(old, new):
        return False
    if any(is_ours(item) and not (old and id(item) in map(id, old.items)) for item in new.items):
        return True
    if is_bookkeeping(new):
        return False
    if old is not None:
        return old.value is not new.value
    is_a_submodule = issubclass(type(new.value), types.ModuleType) and (
        new.value.__name__ == new.label.replace(":", ".")
    )
    # A module that was imported meanwhile has no earlier state, so only our own code shows.
    return is_ours(new.value) or (id(new.owner) in known_owners and not is_a_submodule)


def changes():
    """Return the attributes that were changed, added or deleted since the job began."""
    after, known_owners = snapshot(), {owner for owner, _ in before}
    changed = {
        key: new for key, new in after.items() if has_changed(before.get(key), new, known_owners)
    }
    return changed | {key: old for key, old in before.items() if key[1] not in vars(old.owner)}


def key_of(target):
    """Return the key that a target has in a snapshot, or None if its module is not loaded."""
    module, _, path = target.partition(":")
    return (id(owner_of(target)), path.rpartition(".")[2]) if module in sys.modules else None


def listed(when):
    """Return the keys of all that the table lists for these times."""
    keys = set()
    for row in (row for time in when for row in TABLE[time]):
        for target in (*row.targets.split(), *row.also_changes.split()):
            keys.add(key_of(target))
            if "." in target.partition(":")[2] and row.how is How.CALL:
                keys.add(key_of(target.rpartition(".")[0]))  # the registry whose method it is
    return keys


def is_an_import(attribute, name):
    """Return whether a module has the value under its own name, as `from ... import` gives it."""
    is_in_a_module = issubclass(type(attribute.owner), types.ModuleType)
    return is_in_a_module and getattr(attribute.value, "__name__", None) == name


def unlisted(changed, when):
    """Return the labels of the changes that the table does not list for these times."""
    keys = listed(when)
    patched = {id(changed[key].value) for key in changed.keys() & keys}
    return [
        attribute.label
        for (owner, name), attribute in changed.items()
        if (owner, name) not in keys and (owner, "*") not in keys
        if not (id(attribute.value) in patched and is_an_import(attribute, name))
    ]


def run_command():
    """Take the first snapshot, and then be `npu-async`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in IMPORTED_FIRST:
            importlib.import_module(module)
    torch.optim.SGD([torch.empty(1)])  # torch hooks the `step` of a class at its first instance
    before.update(snapshot())
    sys.modules["npu_async.cli.main"].main()
