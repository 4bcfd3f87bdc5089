"""Keeps `import torch` from loading a real torch_npu, which fails where there is no CANN."""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType

from npu_async import patches

JOB = "NPU_ASYNC_JOB"
AUTOLOAD_VARIABLE = "TORCH_DEVICE_BACKEND_AUTOLOAD"


class _WithoutAutoload:
    """An import hook that sets the variable only while torch loads, so no child inherits it."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "torch" else None
        is_decided = AUTOLOAD_VARIABLE in os.environ or JOB in os.environ
        if spec is None or spec.loader is None or is_decided:
            return None
        target = "importlib.machinery:SourceFileLoader.exec_module"
        patches.wrap(target, _without_autoload, on=spec.loader)
        return spec


def _without_autoload(execute: Callable[[ModuleType], None]) -> Callable[[ModuleType], None]:
    def execute_without_autoload(module: ModuleType) -> None:
        os.environ[AUTOLOAD_VARIABLE] = "0"
        try:
            execute(module)
        finally:
            del os.environ[AUTOLOAD_VARIABLE]

    return execute_without_autoload


def hold_back() -> None:
    """Keep a later import of torch from loading the real torch_npu. A job loads the emulated one.

    This does nothing if torch is imported already, or if there is no real one.
    """
    if sys.modules.keys().isdisjoint(("torch", "torch_npu")) and importlib.util.find_spec(
        "torch_npu"
    ):
        patches.call("sys:meta_path.insert", 0, _WithoutAutoload())
