"""Imports the native backend, building it first if need be."""

import importlib.util
from typing import Any

from npu_async.dropin.native.build import MODULE, build


def _load() -> Any:
    spec = importlib.util.spec_from_file_location(MODULE, build())
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


native = _load()
