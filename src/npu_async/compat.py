"""Every difference between the supported versions of Python and torch. It imports no torch."""

import asyncio
import contextvars
import ctypes
import sys
from collections.abc import Callable, Coroutine
from typing import Any

from npu_async.errors import InputError

OLDEST_TORCH = "2.7.1"
NEWEST_TESTED_TORCH = "2.16"

if sys.version_info >= (3, 11):
    import builtins

    import tomllib as tomllib

    ExceptionGroup = builtins.ExceptionGroup
    TaskInContext = asyncio.Task
else:
    import tomli as tomllib  # noqa: F401
    from exceptiongroup import ExceptionGroup  # noqa: F401

    class TaskInContext(asyncio.tasks._PyTask):
        """Runs in the very context that it is given, where this Python's task takes a copy."""

        _context = property(lambda self: self._given, lambda self, _: None)

        def __init__(
            self, body: Coroutine[Any, Any, Any], *, context: contextvars.Context, **options: Any
        ) -> None:
            self._given = context
            super().__init__(body, **options)


def require_private(owner: Any, *names: str) -> None:
    """Raise unless a library still has the private parts that we override or replace.

    Reading a part that has gone raises by itself, but overriding one would silently do nothing.
    """
    for name in names:
        if not hasattr(owner, name):
            kind = getattr(owner, "__name__", type(owner).__name__)
            raise RuntimeError(
                f"npu_async relies on {kind}.{name}, which this version no longer has"
            )


def check_torch() -> None:
    """Raise if the installed torch is too old."""
    from torch.torch_version import __version__ as version

    if version < f"{OLDEST_TORCH}a0":  # as a build from source is numbered
        raise InputError(f"npu_async needs torch {OLDEST_TORCH} or newer, and this is {version}")


def pybind11_flags() -> list[str]:
    """Return the compiler flags that name torch's own pybind11 ABI.

    Up to 2.8, torch shares its bound classes only with a module that names the same ABI.
    """
    import torch

    names = ("PYBIND11_COMPILER_TYPE", "PYBIND11_STDLIB", "PYBIND11_BUILD_ABI")
    values = {name: getattr(torch._C, f"_{name}", "") for name in names}
    # pybind11 3 has values with no underscore, and finds them itself.
    flags = [f'-D{name}="{value}"' for name, value in values.items()]
    return flags if values[names[0]].startswith("_") else []


def split_off_bytes(storage: Any) -> Any:
    """Return another CPU storage over the same bytes, which does not keep `storage` alive."""
    if not hasattr(storage, "_swap_data_ptr_"):  # the bytes move, as in `share_memory_`
        return storage._new_shared_fd_cpu(*storage._share_fd_cpu_())
    memory = type(storage)(storage.nbytes())
    memory._swap_data_ptr_(storage)  # no byte moves, as NumPy arrays may point at them
    storage._swap_data_ptr_(memory[:])
    return memory


def storage_use_count(storage: Any) -> int:
    """Return torch's count of the references to a storage."""
    import torch

    if hasattr(torch._C, "_storage_Use_Count"):
        return int(torch._C._storage_Use_Count(storage._cdata))
    # torch 2.7 has that call only with CUDA. The count follows the C++ object's first pointer.
    return ctypes.c_uint32.from_address(storage._cdata + ctypes.sizeof(ctypes.c_void_p)).value


def lacks_the_dtype(error: RuntimeError) -> bool:
    """Return whether a CPU kernel has no form for a dtype. Older torch has no type for that."""
    return isinstance(error, NotImplementedError) or "not implemented for '" in str(error)


def libuv_takes_a_socket() -> bool:
    """Return whether c10d's default store can serve on a socket that it is given."""
    from torch.torch_version import __version__ as version

    return bool(version >= "2.10")


def open_fsdp2(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Give FSDP2 kernels for the NPU, and wrap its `_root_pre_forward` to move inputs there.

    Only torch 2.7 needs it, whose FSDP2 knows just the devices that it lists. There torch_npu adds
    its own too.
    """
    import torch
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives as copies
    from torch.distributed.utils import _to_kwargs

    if torch._C._dispatch_has_kernel_for_dispatch_key("fsdp::chunk_cat", "PrivateUse1"):
        return plain
    for kernel in ("all_gather_copy_in_cuda", "split_with_sizes_copy", "chunk_cat"):
        copies.lib.impl(kernel.removesuffix("_cuda"), getattr(copies, kernel), "PrivateUse1")

    def with_inputs_on_device(state: Any, module: Any, args: Any, kwargs: Any) -> Any:
        is_root = state._state_ctx.iter_forward_root is None
        args, kwargs = plain(state, module, args, kwargs)
        if is_root and state._device.type == "npu" and (args or kwargs):
            [args], [kwargs] = _to_kwargs(args, kwargs, state._device, False)
        return args, kwargs

    return with_inputs_on_device


def new_config_entry(name: str, kind: type, default: object) -> Any:
    """Return an option for one of torch's configuration modules. A newer torch has it named."""
    from torch.utils import _config_module

    module: Any = _config_module
    option = module.Config(default=default, value_type=kind)
    takes_a_name = "name" in module._ConfigEntry.__init__.__code__.co_varnames
    return module._ConfigEntry(option, name) if takes_a_name else module._ConfigEntry(option)
