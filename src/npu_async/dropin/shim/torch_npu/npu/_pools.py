"""`MemPool`, and the pluggable allocator that a pool may take its segments from."""

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from npu_async.dropin.native.load import native
from npu_async.dropin.process.pools import SegmentSource
from npu_async.dropin.process.state import state
from npu_async.errors import NotEmulatedError
from npu_async.events.graphs import PoolId
from torch_npu.npu.utils import Device, _checked_index

# The C functions of the extensions that are served by name, and so are in no library.
SERVED_FUNCTIONS: dict[str, Callable[..., Any]] = {}
_MALLOC = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
_FREE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
_CANN_LIBRARIES = ("libascendcl", "libtorch_npu", "libruntime")


class NPUPluggableAllocator:
    """Names a library's two functions that allocate and free segments."""

    def __init__(self, path_to_so_file: str | None, alloc_fn_name: str, free_fn_name: str) -> None:
        names = alloc_fn_name, free_fn_name
        if path_to_so_file is None and all(name in SERVED_FUNCTIONS for name in names):
            self._allocator = SegmentSource(*(SERVED_FUNCTIONS[name] for name in names))
            return
        try:
            library = ctypes.CDLL(path_to_so_file)
        except OSError as error:
            if str(error).startswith(_CANN_LIBRARIES):
                raise NotEmulatedError(f"the CANN library {path_to_so_file!r}") from error
            raise
        malloc, free = _MALLOC((alloc_fn_name, library)), _FREE((free_fn_name, library))
        self._allocator = SegmentSource(malloc, free)

    def allocator(self) -> SegmentSource:
        return self._allocator


def _release(pool: PoolId, device: int) -> None:
    with contextlib.suppress(RuntimeError):  # as when the process has died, or is a forked child
        state.session().memory.pools.release(pool, device)


class MemPool:
    """A pool of the current device, whose segments stay reserved for as long as it lives."""

    def __init__(
        self,
        allocator: SegmentSource | None = None,
        use_on_oom: bool = False,
        no_split: bool = False,
    ) -> None:
        if not (allocator is None or isinstance(allocator, SegmentSource)):
            raise TypeError(f"MemPool takes a pluggable allocator's allocator(), not {allocator!r}")
        if use_on_oom or no_split:
            raise NotEmulatedError("a MemPool with use_on_oom or no_split")
        self.id: PoolId = 0, native.new_handle()
        self.allocator = allocator
        self._device = _checked_index(None)
        state.session().memory.pools.acquire(self.id, self._device, allocator)
        weakref.finalize(self, _release, self.id, self._device).atexit = False

    def use_count(self) -> int:
        return state.session().memory.pools.users_of(self.id, self._device)

    def snapshot(self) -> list[dict[str, Any]]:
        return state.session().holders.segments(self.id)


@contextlib.contextmanager
def use_mem_pool(pool: MemPool, device: Device = None) -> Iterator[None]:
    """Send this thread's allocations on a device to the pool."""
    with state.session().memory.pools.using(pool.id, _checked_index(device)):
        yield
