"""Runs as each Python of a job starts, so that a process is watched before it imports torch."""

import importlib.machinery
import importlib.util
import os
import sys

_FOLDER = os.path.dirname(__file__)
_REAL_FOLDER = os.path.realpath(_FOLDER)


def _run(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


# It is loaded by its path, since importing the package would cost each process 0.2 s.
_WITNESS = "npu_async.dropin.witness"
_PATH = os.path.join(os.path.dirname(_FOLDER), "witness.py")
if sys.version_info >= (3, 10) and _WITNESS not in sys.modules:
    _run(importlib.util.spec_from_file_location(_WITNESS, _PATH))
    sys.modules[_WITNESS].witness.watch()

# This file hides the environment's own, if it has one.
_REST_OF_PATH = [folder for folder in sys.path if os.path.realpath(folder) != _REAL_FOLDER]
_run(importlib.machinery.PathFinder.find_spec(__name__, _REST_OF_PATH))
