"""Imports modules once for many forks, and spares each fork their teardown."""

import contextlib
import ctypes
import functools
import gc
import importlib
import io
import os
import stat
import sys
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch.library import Library

from _npu_async_command import kept_for_good
from npu_async import patches
from npu_async.dropin import environment

# Each would cost every rank seconds. No op is run before the fork.
_FOR_RANKS = ("torch_npu", "torch._dynamo", "npu_async.dropin.process.session")
_DYNAMO_CACHE = "torchinductor_*"
_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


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


def preload_for_ranks() -> None:
    """Import torch and torch_npu once, in such a way that the ranks go on sharing their pages."""
    # Older torch makes a folder as this loads, and removes it only on a clean exit.
    patches.assign("tempfile:tempdir", os.environ[environment.TEMPORARY])
    importlib.import_module("torch.distributed.nn.jit.instantiator")
    patches.assign("tempfile:tempdir", None)
    preload(_FOR_RANKS)
    finalizers: Any = weakref.finalize
    for finalizer in tuple(finalizers._registry):  # or each rank would unregister every kernel
        if (call := finalizer.peek()) and isinstance(call[0], Library):
            finalizer.atexit = False
    gc.freeze()  # so that the ranks' collections touch none of the shared pages


def cut_off_exit_handlers(libc: ctypes.CDLL) -> bool:
    """Have the process exit before the C handlers that it has now, and return whether it will.

    Only `on_exit` passes the status on. musl lacks it, so there the exit merely takes longer.
    """
    if not hasattr(libc, "on_exit"):
        return False
    libc.on_exit(libc._exit, None)  # Handlers run from the last to the first.
    libc.__cxa_atexit(libc.fflush, None, None)
    return True


@functools.cache  # A second call would drop the first one's `Removal`, and with it the modules.
def skip_teardown_of_preloaded() -> None:
    """Keep this process from tearing down the libraries that it has loaded so far.

    Freeing torch is slow, and in a fork it copies about 180 MiB of shared pages. What a program
    loads and makes after this call is still torn down.
    """
    cut_off_exit_handlers(ctypes.CDLL(None))
    gc.freeze()  # or a fork would flush its parent's files too
    patches.call("atexit:register", _flush_open_files)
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


def _flush_open_files() -> None:
    """Write what open files still hold, since one that a library refers to will not be closed."""
    for file in gc.get_objects():
        if type(file) in _BUFFERED:
            with contextlib.suppress(OSError, ValueError):  # It is closed, or has no descriptor.
                if stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # A pipe could block for good.
                    file.flush()
