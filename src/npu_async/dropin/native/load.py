"""Imports the native backend, building it first if need be."""

import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING

from npu_async.dropin.native.build import MODULE, build

__all__ = ["native"]


def _load() -> ModuleType:
    spec = importlib.util.spec_from_file_location(MODULE, build())
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:  # The library is in the user's cache, so mypy is shown its stub.
    from npu_async.dropin.native import module as native
else:
    native = _load()
