"""Keeps `import torch` from loading a real torch_npu, which fails where there is no CANN."""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

JOB = "NPU_ASYNC_JOB"
_VARIABLE = "TORCH_DEVICE_BACKEND_AUTOLOAD"


class _WithoutAutoload:
    """An import hook that sets the variable only while torch loads, so no child inherits it."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "torch" else None
        if spec is None or spec.loader is None or _VARIABLE in os.environ or JOB in os.environ:
            return None
        execute = spec.loader.exec_module

        def execute_without_autoload(module: ModuleType) -> None:
            os.environ[_VARIABLE] = "0"
            try:
                execute(module)
            finally:
                del os.environ[_VARIABLE]

        vars(spec.loader)["exec_module"] = execute_without_autoload
        return spec


def hold_back() -> None:
    """Does nothing if it is too late or there is no real one. A job loads the emulated one."""
    if sys.modules.keys().isdisjoint(("torch", "torch_npu")) and importlib.util.find_spec(
        "torch_npu"
    ):
        sys.meta_path.insert(0, _WithoutAutoload())
