"""Names that torch_npu has and the emulator lacks: they can be imported, but any use raises.

A name that torch_npu lacks does not exist here either, so that `hasattr` answers as on hardware.
"""

import functools
import importlib
import importlib.abc
import importlib.machinery
import os
import sys
from collections.abc import Callable, Container
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from npu_async import patches
from npu_async.compat import tomllib
from npu_async.dropin.environment import UPSTREAM
from npu_async.dropin.notes import note
from npu_async.errors import NotEmulatedError

_TEST_HELPERS = ("torch_npu.testing", "torch_npu.utils._path_manager")
_ATB = "torch_npu.op_plugin.atb._atb_ops"
# Packages that torch_npu holds, and makes importable under their last name too.
_VENDORED = ("torch_npu.dynamo.torchair", "torch_npu.dynamo.npugraph_ex")


@functools.cache
def _made_at_run_time() -> dict[str, str]:
    """Return the names that torch_npu's source does not show, by module, each list as one text."""
    return tomllib.loads(Path(__file__).with_name("upstream_names.toml").read_text())


@functools.cache
def _upstream() -> dict[str, str]:
    """Return all the names that torch_npu has, in the same form."""
    names = dict(_made_at_run_time())
    for line in Path(__file__).with_name("upstream_tree.txt").read_text().splitlines():
        module, _, in_source = line.partition(" ")
        names[module] = f"{names.get(module, '')} {in_source}"
    return {_known_as(module): own for module, own in names.items()}


def _known_as(module: str) -> str:
    return module.removeprefix("torch_npu.dynamo.") if module.startswith(_VENDORED) else module


def _refuse(name: str) -> NoReturn:
    error = NotEmulatedError(name)
    note(str(error))  # The program may catch it, or pass it to another process as text.
    raise error


# Dynamo then calls it while it traces. `assume_constant_result` does this, but imports Dynamo.
vars(_refuse)["_dynamo_marked_constant"] = True


class _StandIn(type):
    """Makes classes that can be imported, subclassed and looked into, but not called."""

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        _refuse(cls.__qualname__)

    def __getattr__(cls, name: str) -> Any:
        is_a_class = cls.__qualname__.rpartition(".")[2][0].isupper()
        if name.startswith("_") or not (is_a_class or name in ("default", "out")):
            raise AttributeError(name)
        return stand_in(f"{cls.__qualname__}.{name}")


def stand_in(full_name: str) -> Any:
    def construct(*_: object, **__: object) -> None:
        """Refuse a call that Dynamo traces, since that passes over the metaclass."""
        _refuse(full_name)

    return _StandIn(full_name, (), {"__init__": construct})


def stand_ins(module: str) -> Callable[[str], Any]:
    """Return a `__getattr__` for the module, which gives stand-ins for upstream's names."""

    def find(name: str) -> Any:
        full = f"{module}.{name}"
        if name.startswith("__"):  # Python's own probes, which need not read the lists.
            raise AttributeError(full)
        # A package that takes a function from a submodule of the same name hides that submodule.
        is_own = name in _names_in(module)
        if _known_as(full) in _upstream() and not (is_own and name in _names_in(full)):
            return importlib.import_module(full)
        if is_own:
            return _defined_above(module, name) or stand_in(full)
        raise NotEmulatedError(full, may_be_a_typo=True)

    return find


def add_missing_operators(emulated: Container[str]) -> None:
    """Give `torch.ops` a stand-in for each of upstream's operators that is not emulated."""
    names = _made_at_run_time()
    own = (name for name in names["torch_npu"].split() if name.startswith(("npu_", "_npu_")))
    library_of = dict.fromkeys(own, "npu") | dict.fromkeys(names[_ATB].split(), "atb")
    for name, library in library_of.items():
        if name not in emulated:
            path = f"ops.{library}.{name}"
            patches.assign(f"torch:{path}", stand_in(f"torch.{path}"))


def is_an_operator(name: str) -> bool:
    """Return whether torch_npu has an operator of this name in its own library."""
    names = _made_at_run_time()
    return name.startswith(("npu_", "_npu_")) and (
        name in names["torch_npu"].split() and name not in names[_ATB].split()
    )


def _names_in(module: str) -> list[str]:
    return _upstream().get(_known_as(module), "").split()


def _defined_above(module: str, name: str) -> Any:
    """Return the function of that name from an enclosing package, or else None.

    Upstream defines some names in a submodule, where the emulator has them in the package.
    """
    while "." in module:
        module = module.rpartition(".")[0]
        if callable(found := vars(sys.modules[module]).get(name)):
            return found
    return None


def _test_helper(name: str, checkout: Path) -> Any:
    """Return the spec of one of upstream's own test helpers, from a checkout of torch_npu."""
    path = checkout.joinpath(*name.split("."))
    if not path.is_dir():
        return importlib.machinery.PathFinder.find_spec(name, [str(path.parent)])
    # Its `__init__` is left out: that patches torch's test classes from a generated skip list.
    package = importlib.machinery.ModuleSpec(name, None, is_package=True)
    package.submodule_search_locations = [str(path)]
    return package


class MissingPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports each of upstream's modules that the emulator lacks as one of stand-ins."""

    def find_spec(self, name: str, *_: object, **__: object) -> Any:
        if not name.startswith(("torch_npu.", "torchair.", "npugraph_ex.")):
            return None
        if name in _TEST_HELPERS and (checkout := os.environ.get(UPSTREAM)):
            return _test_helper(name, Path(checkout))
        if _known_as(name) not in _upstream():
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name.startswith(_VENDORED):
            sys.modules[name] = importlib.import_module(_known_as(name))
        vars(module)["__getattr__"] = stand_ins(name)
