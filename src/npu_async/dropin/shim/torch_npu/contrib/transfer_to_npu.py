"""Redirects a CUDA program to the NPU, for the rest of the process."""

import functools
import importlib
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch

from npu_async import patches
from npu_async.dropin import environment
from npu_async.dropin.triton_kernels.start import has_triton_for_ascend
from npu_async.patches import transfer_rows
from torch_npu import _C, npu, profiler
from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from torch_npu.contrib._exempt_libraries import exempt_libraries

_NUMBERED = ("device", "device_type", "map_location", "device_id")  # an int there is a device


def _rewritten(value: Any, numbered: bool = False) -> Any:
    """Return the value with NPUs for its CUDA devices. If `numbered`, an int is a device too."""
    if isinstance(value, str):  # only a device's name, so that a file name is left alone
        return re.sub(r"^cuda(?=(:\d+)?$)", "npu", value)
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device(_rewritten(str(value)))
    if type(value) is dict:
        return {_rewritten(key): _rewritten(item) for key, item in value.items()}
    return torch.device("npu", value) if numbered and type(value) is int else value


def _redirected(function: Callable[..., Any], numbered: bool = False) -> Callable[..., Any]:
    """Wrap a function so that it gets NPUs for the CUDA devices among its arguments."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for key in kwargs.keys() & _NUMBERED:
            kwargs[key] = _rewritten(kwargs[key], numbered=True)
        if isinstance(ids := kwargs.get("device_ids"), list | tuple):
            kwargs["device_ids"] = type(ids)(map(_rewritten, ids))
        return function(*(_rewritten(arg, numbered) for arg in args), **kwargs)

    return call


def _with_hccl(function: Callable[..., Any]) -> Callable[..., Any]:
    """Redirect a function that also takes a backend's name, so that it gets hccl for nccl."""

    def swapped(value: Any) -> Any:
        is_backend = isinstance(value, str) and "nccl" in re.split("[:,]", value.lower())
        return value.lower().replace("nccl", "hccl").replace("cuda", "npu") if is_backend else value

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(swapped, args), **{k: swapped(value) for k, value in kwargs.items()})

    return _redirected(call)


def _redirected_class(base: Any) -> type:
    """Return a redirecting subclass of a native class, whose methods cannot be replaced."""

    class Redirecting(type(base)):  # type: ignore[misc]
        def __instancecheck__(cls, value: object) -> bool:
            return (
                isinstance(value, base) if cls is redirected else super().__instancecheck__(value)
            )

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        """Make an instance of the base itself, since torch's calls refuse one of a subclass."""
        return _redirected(base.__new__)(base if cls is redirected else cls, *args, **kwargs)

    redirected: type = Redirecting(base.__name__, (base,), {"__module__": "torch", "__new__": new})
    return redirected


def _replace_cuda_module() -> None:
    """Put the NPU's counterparts in `torch.cuda`, and behind the `cuda` methods."""
    for theirs, ours in (("cuda", npu), ("cuda.amp", npu.amp), ("cuda.random", npu.random)):
        for name in ours.__all__:
            patches.assign(f"torch.{theirs}:{name}", getattr(ours, name))
    patches.assign("torch.cuda:CUDAGraph", npu.NPUGraph)
    patches.assign("torch.cuda:DoubleTensor", npu.FloatTensor)
    for name in ("common", "autocast_mode", "grad_scaler"):
        patches.assign(f"torch.cuda.amp:{name}", getattr(npu.amp, name))
    for name in ("_record_memory_history", "_snapshot", "_dump_snapshot"):
        patches.assign(f"torch.cuda.memory:{name}", getattr(npu.memory, name))
    npu._lazy_call(lambda: patches.assign("torch.cuda:default_generators", npu.default_generators))
    patches.assign("torch:Tensor.cuda", _redirected(vars(torch.Tensor)["npu"]))
    patches.assign("torch.nn:Module.cuda", _redirected(vars(torch.nn.Module)["npu"]))
    patches.assign("torch:Tensor.is_cuda", vars(torch.Tensor)["is_npu"])
    patches.assign("torch:TypedStorage.is_cuda", vars(torch.TypedStorage)["is_npu"])


def _rewrite_arguments() -> None:
    """Redirect each function and class that takes a device."""
    for row in (transfer_rows.TAKING_A_DEVICE, transfer_rows.ALSO_TAKING_A_DEVICE):
        for target in row.targets.split():
            patches.wrap(target, _redirected)
    for target in transfer_rows.TAKING_A_NUMBER.targets.split():
        patches.wrap(target, functools.partial(_redirected, numbered=True))
    patches.wrap("torch:Generator", _redirected_class)
    patches.wrap("torch:Event", _redirected_class)
    # A lazy parameter knows the methods that it allows by their identity.
    allow = "torch.nn.parameter:UninitializedTensorMixin._allowed_methods.append"
    patches.call(allow, torch.Tensor.to)


def _redirect_autocast() -> None:
    """Make autocast's calls mean the NPU where, without a device, they would mean CUDA."""
    is_enabled = _redirected(torch.is_autocast_enabled)
    set_enabled = _redirected(torch.set_autocast_enabled)

    def is_autocast_enabled(device_type: str | None = None) -> Any:
        return is_enabled(device_type or "npu")

    def set_autocast_enabled(*args: Any, **kwargs: Any) -> None:
        has_device = len(args) + len(kwargs) > 1
        set_enabled(*(args if has_device else ("npu", *args)), **kwargs)

    patches.assign("torch:is_autocast_enabled", is_autocast_enabled)
    patches.assign("torch:set_autocast_enabled", set_autocast_enabled)
    patches.assign("torch:get_autocast_gpu_dtype", npu.get_autocast_dtype)
    patches.assign("torch:set_autocast_gpu_dtype", npu.set_autocast_dtype)


def _redirect_distributed() -> None:
    patches.wrap("torch.distributed:init_process_group", _with_hccl)
    patches.wrap("torch.distributed.distributed_c10d:_new_group_with_tag", _with_hccl)
    patches.assign("torch.distributed:is_nccl_available", npu.is_available)
    patches.assign("torch.distributed:ProcessGroupNCCL", ProcessGroupHCCL)
    patches.assign("torch.distributed.distributed_c10d:ProcessGroupNCCL", ProcessGroupHCCL)
    patches.call("torch.distributed:Backend.default_device_backend_map.pop", "cuda", None)


def _available_device_type() -> str | None:
    return "npu" if npu.is_available() else None


def _apply() -> None:
    """Make every change, and warn as torch_npu does."""
    # These must see torch's own functions, which they keep by identity.
    importlib.import_module("torch._dynamo")
    importlib.import_module("torch.utils._device")._device_constructors()
    importlib.import_module("torch.utils.cpp_extension")  # it looks for CUDA as it loads
    if not has_triton_for_ascend():
        patches.call("sys:modules.setdefault", "triton", None)
    exempt_libraries(torch.cuda.is_available)
    _replace_cuda_module()
    _rewrite_arguments()
    _redirect_autocast()
    _redirect_distributed()
    for name in ("profile", "schedule", "tensorboard_trace_handler"):
        patches.assign(f"torch.profiler:{name}", getattr(profiler, name))
    patches.assign("torch._utils:_get_available_device_type", _available_device_type)
    patches.assign("torch._C:_host_emptyCache", _C._npu_hostEmptyCache)
    patches.assign("torch.jit:script", lambda obj, *_, **__: obj)
    patches.assign("torch.jit:script_method", lambda method: method)
    patches.assign("torch.utils._triton:has_triton", lambda **_: False)
    warnings.warn("transfer_to_npu turns torch.jit.script off", RuntimeWarning, stacklevel=2)
    if environment.warnings_are_shown():
        text = "torch.cuda, the cuda device and the nccl backend now stand for npu and hccl"
        warnings.warn(text, ImportWarning, stacklevel=2)


_apply()
