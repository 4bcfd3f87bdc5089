"""Names that torch_npu has and the emulator lacks: they can be imported, but any use raises."""

import fnmatch
import importlib
import importlib.abc
import importlib.machinery
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from npu_async.errors import NotEmulatedError

_PACKAGES = """
    profiler optim dynamo onnx asd jit testing op_plugin _inductor
    contrib.function contrib.module npu.graphs npu.mstx npu.deterministic
    distributed.fsdp distributed.nn distributed.tensor distributed.run
    utils.collect_env utils.flops_count
""".split()


class _StandIn(type):
    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise NotEmulatedError(cls.__qualname__)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _StandIn(f"{cls.__qualname__}.{name}", (), {})


def stand_ins(module: str, known: str = "") -> Callable[[str], Any]:
    """A module's `__getattr__`. `known` lists upstream's other names, with wildcards."""

    def find(name: str) -> Any:
        full = f"{module}.{name}"
        if full.removeprefix("torch_npu.") in _PACKAGES and name not in known.split():
            return importlib.import_module(full)
        is_known = any(fnmatch.fnmatchcase(name, pattern) for pattern in known.split())
        if name.startswith("__") or not is_known:
            raise NotEmulatedError(full)
        return _StandIn(full, (), {})

    return find


class MissingPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> Any:
        if not any(f"{name}.".startswith(f"torch_npu.{package}.") for package in _PACKAGES):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = stand_ins(module.__name__, "*")
