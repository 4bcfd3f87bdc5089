"""Imports modules once for many forks, and spares each fork their teardown."""

import contextlib
import ctypes
import importlib
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from _npu_async_command import kept_for_good
from npu_async import patches

_DYNAMO_CACHE = "torchinductor_*"


def preload(modules: Iterable[str]) -> None:
    """Import the modules, and remove the folder that importing torch's compiler makes."""
    temporary = Path(tempfile.gettempdir())
    before = set(temporary.glob(_DYNAMO_CACHE))
    with kept_for_good():
        for module in modules:
            importlib.import_module(module)
    for folder in set(temporary.glob(_DYNAMO_CACHE)) - before:
        with contextlib.suppress(OSError):  # only if empty; torch makes it again when needed
            folder.rmdir()


def cut_off_exit_handlers(libc: ctypes.CDLL) -> bool:
    """Have the process exit before the C handlers that it has now, and return whether it will.

    Only `on_exit` passes the status on. musl lacks it, so there the exit merely takes longer.
    """
    if not hasattr(libc, "on_exit"):
        return False
    libc.on_exit(libc._exit, None)  # Handlers run from the last to the first.
    libc.__cxa_atexit(libc.fflush, None, None)
    return True


def skip_teardown_of_preloaded() -> None:
    """Keep a fork from tearing down what it has inherited. Call it before its program starts.

    Freeing torch would write to its pages, and so copy about 180 MiB in each fork. What the program
    loads and makes is still torn down.
    """
    cut_off_exit_handlers(ctypes.CDLL(None))
    own = {"__main__", *sys.stdlib_module_names}
    modules = {
        name: module for name, module in sys.modules.items() if name.split(".")[0] not in own
    }
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(modules))

    class Removal:
        """Takes the inherited modules out of `sys.modules` when it is freed."""

        def __del__(self) -> None:
            for name in modules:
                sys.modules.pop(name, None)

    # Python drops this name when imports stop working, just before it tears its modules down.
    patches.assign("sys:__interactivehook__", Removal())
