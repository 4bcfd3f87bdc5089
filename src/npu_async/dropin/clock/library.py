"""Builds and calls `shift.c`, which puts a process on the job's clock."""

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from npu_async.dropin.compiler import compiled

CLOCK = "NPU_ASYNC_CLOCK"  # the node's shared file; `shift.c` reads it too
_LIBRARY = "NPU_ASYNC_CLOCK_LIBRARY"
_SOURCE = Path(__file__).with_name("shift.c")
# It is plain C, since a preloaded libstdc++ would take the place of the program's own.
_FLAGS = "-x c -std=gnu11 -O2 -shared -fPIC -fvisibility=hidden -Wl,--as-needed".split()


def build_clock(cache: Path) -> Path:
    """Return the library, after building it if the folder has no sound one."""
    return compiled(_SOURCE, _FLAGS, cache / "clock.so", "the job's clock")


def offer_clock(library: Path, shared_file: Path) -> None:
    """Put the programs that this process starts on the clock of that file."""
    os.environ.update({CLOCK: str(shared_file), _LIBRARY: str(library)})
    preloaded = os.environ.get("LD_PRELOAD", "")
    if str(library) not in preloaded and not re.search(r"[ :]", str(library)):  # they separate
        os.environ["LD_PRELOAD"] = f"{preloaded} {library}".strip()


def attach(shared_file: str) -> None:
    """Put this process on the clock of that file, also if it was not started with the library."""
    if os.path.exists(shared_file) and not _loaded().npu_async_attach(os.fsencode(shared_file)):
        raise RuntimeError("npu_async cannot put this build of Python on the job's clock")


def keep_real_time(is_real: bool = True) -> bool:
    """Take the calling thread off the job's clock, or put it back. Return whether it was off."""
    has_library = os.path.exists(os.environ.get(_LIBRARY, ""))
    return has_library and bool(_loaded().npu_async_keep_real_time(is_real))


@contextlib.contextmanager
def real_time() -> Iterator[None]:
    """Keep the calling thread off the job's clock meanwhile."""
    was_real = keep_real_time()
    try:
        yield
    finally:
        keep_real_time(was_real)


def nudge(process: int, thread: int) -> None:
    """Interrupt a thread's timed wait, so that it looks at the job's clock."""
    _loaded().npu_async_nudge(process, thread)


@functools.cache
def _loaded() -> ctypes.PyDLL:
    """Load the library that this process was offered, once."""
    library = ctypes.PyDLL(os.environ[_LIBRARY])
    library.npu_async_attach.restype = library.npu_async_keep_real_time.restype = ctypes.c_bool
    return library
