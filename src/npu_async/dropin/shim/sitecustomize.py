"""Runs as each Python of a job starts, so that a process is watched before it imports torch."""

import importlib.machinery
import importlib.util
import os
import sys

_FOLDER = os.path.dirname(__file__)
_REAL_FOLDER = os.path.realpath(_FOLDER)


def _run(spec: "importlib.machinery.ModuleSpec | None") -> None:
    """Import the module that the spec describes, if there is one."""
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _import_alone(name: str, path: str) -> None:
    """Import a part of npu_async by its path. The whole package would cost each process 0.2 s."""
    if name not in sys.modules:
        package = os.path.dirname(os.path.dirname(_FOLDER))
        _run(importlib.util.spec_from_file_location(name, os.path.join(package, path)))


_WITNESS = "npu_async.dropin.witness"
_OTHER_NODES = "npu_async.dropin.other_nodes"
if sys.version_info >= (3, 10) and _WITNESS not in sys.modules:
    _import_alone("npu_async.patches", "patches/__init__.py")
    _import_alone(_WITNESS, "dropin/witness.py")
    sys.modules[_WITNESS].witness.watch()
    if os.environ.get("NPU_ASYNC_MAY_FOLD") == "1":
        _import_alone(_OTHER_NODES, "dropin/other_nodes.py")
        sys.modules[_OTHER_NODES].fold_torchrun()

# This file hides the environment's own, if it has one.
_REST_OF_PATH = [folder for folder in sys.path if os.path.realpath(folder) != _REAL_FOLDER]
_run(importlib.machinery.PathFinder.find_spec(__name__, _REST_OF_PATH))
