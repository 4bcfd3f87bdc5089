"""Redirects a CUDA program to the NPU, for the rest of the process."""

import functools
import importlib
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from npu_async.compat import require_private
from npu_async.dropin import environment
from torch_npu import _C, npu, profiler
from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from torch_npu.contrib._exempt_libraries import exempt_libraries

_NUMBERED = ("device", "device_type", "map_location", "device_id")  # an int there is a device
# By their owner: what takes a device, and where an int without a keyword is one too.
_TAKING_A_DEVICE = {
    "torch": """
        _empty_affine_quantized _empty_per_channel_affine_quantized _pin_memory arange as_tensor
        bartlett_window blackman_window empty empty_like empty_quantized empty_strided eye
        from_file frombuffer full full_like get_autocast_dtype get_device_module hamming_window
        hann_window kaiser_window linspace load logspace normal ones ones_like rand rand_like
        randint randint_like randn randn_like randperm range scalar_tensor set_autocast_dtype
        set_default_device sparse_compressed_tensor sparse_coo_tensor sparse_csr_tensor tensor
        tril_indices triu_indices zeros zeros_like
    """,
    "torch.Tensor": "new_empty new_empty_strided new_full new_ones new_tensor new_zeros pin_memory",
    "torch.UntypedStorage": "__new__",
    "torch.amp": "custom_bwd custom_fwd",
    "torch.amp.GradScaler": "__init__",
    "torch.autocast": "__init__",
    "torch.autograd.profiler_util.Kernel": "__new__",
    "torch.cuda": """
        can_device_access_peer current_stream default_stream get_device_capability get_device_name
        get_device_properties get_rng_state max_memory_allocated max_memory_reserved mem_get_info
        memory_allocated memory_reserved memory_stats memory_summary reset_max_memory_allocated
        reset_max_memory_cached reset_peak_memory_stats set_device set_per_process_memory_fraction
        set_rng_state synchronize utilization
    """,
    "torch.cuda.device": "__init__",
    "torch.distributed": "init_device_mesh",
    "torch.distributed.ProcessGroup": "_get_backend",
    "torch.distributed.device_mesh": "init_device_mesh",
    "torch.distributed.device_mesh.DeviceMesh": "__init__",
    "torch.distributed.fsdp.FullyShardedDataParallel": "__init__",
    "torch.distributed.pipelining.stage": "build_stage",
    "torch.distributed.pipelining.PipelineStage": "__init__",
    "torch.fft": "fftfreq rfftfreq",
    "torch.nn.parallel.DistributedDataParallel": "__init__",
    "torch.utils._device.DeviceContext": "__init__",
}
_TAKING_A_NUMBER = {"torch.Tensor": "to", "torch.nn.Module": "to to_empty"}


def _rewritten(value: Any, numbered: bool = False) -> Any:
    if isinstance(value, str):  # only a device's name, so that a file name is left alone
        return re.sub(r"^cuda(?=(:\d+)?$)", "npu", value)
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device(_rewritten(str(value)))
    if type(value) is dict:
        return {_rewritten(key): _rewritten(item) for key, item in value.items()}
    return torch.device("npu", value) if numbered and type(value) is int else value


def _redirected(function: Callable[..., Any], numbered: bool = False) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for key in kwargs.keys() & _NUMBERED:
            kwargs[key] = _rewritten(kwargs[key], numbered=True)
        if isinstance(ids := kwargs.get("device_ids"), list | tuple):
            kwargs["device_ids"] = type(ids)(map(_rewritten, ids))
        return function(*(_rewritten(arg, numbered) for arg in args), **kwargs)

    return call


def _with_hccl(function: Callable[..., Any]) -> Callable[..., Any]:
    def swapped(value: Any) -> Any:
        is_backend = isinstance(value, str) and "nccl" in re.split("[:,]", value.lower())
        return value.lower().replace("nccl", "hccl").replace("cuda", "npu") if is_backend else value

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(swapped, args), **{k: swapped(value) for k, value in kwargs.items()})

    return _redirected(call)


def _redirected_class(base: Any) -> type:
    """For torch's native classes, whose methods cannot be replaced."""

    class Redirecting(type(base)):  # type: ignore[misc]
        def __instancecheck__(cls, value: object) -> bool:
            return (
                isinstance(value, base) if cls is redirected else super().__instancecheck__(value)
            )

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        """torch's own calls refuse an instance of a subclass."""
        return _redirected(base.__new__)(base if cls is redirected else cls, *args, **kwargs)

    redirected: type = Redirecting(base.__name__, (base,), {"__module__": "torch", "__new__": new})
    return redirected


def _replace_cuda_module() -> None:
    for theirs, ours in (
        (torch.cuda, npu),
        (torch.cuda.amp, npu.amp),
        (torch.cuda.random, npu.random),
    ):
        vars(theirs).update({name: getattr(ours, name) for name in ours.__all__})
    vars(torch.cuda).update(CUDAGraph=npu.NPUGraph, DoubleTensor=npu.FloatTensor)
    vars(torch.cuda.amp).update(
        common=npu.amp.common, autocast_mode=npu.amp.autocast_mode, grad_scaler=npu.amp.grad_scaler
    )
    for name in ("_record_memory_history", "_snapshot", "_dump_snapshot"):
        setattr(torch.cuda.memory, name, getattr(npu.memory, name))
    npu._lazy_call(lambda: vars(torch.cuda).update(default_generators=npu.default_generators))
    for owner, name in (
        (torch.Tensor, "cuda"),
        (torch.Tensor, "is_cuda"),
        (torch.TypedStorage, "is_cuda"),
        (torch.nn.Module, "cuda"),
    ):
        counterpart = getattr(owner, name.replace("cuda", "npu"))
        setattr(owner, name, _redirected(counterpart) if callable(counterpart) else counterpart)


def _rewrite_arguments() -> None:
    for table in (_TAKING_A_DEVICE, _TAKING_A_NUMBER):
        for path, names in table.items():
            owner = pkgutil.resolve_name(path)
            for name in names.split():
                setattr(owner, name, _redirected(getattr(owner, name), table is _TAKING_A_NUMBER))
    extension = importlib.import_module("torch.utils.cpp_extension")
    vars(extension)["include_paths"] = _redirected(extension.include_paths)
    for name in ("Generator", "Event"):
        setattr(torch, name, _redirected_class(getattr(torch, name)))
    allowed: Any = vars(torch.nn.parameter)["UninitializedTensorMixin"]
    allowed._allowed_methods.append(torch.Tensor.to)  # it knows methods by identity


def _redirect_autocast() -> None:
    """Without a device, torch's calls mean CUDA."""
    is_enabled = _redirected(torch.is_autocast_enabled)
    set_enabled = _redirected(torch.set_autocast_enabled)

    def set_autocast_enabled(*args: Any, **kwargs: Any) -> None:
        has_device = len(args) + len(kwargs) > 1
        set_enabled(*(args if has_device else ("npu", *args)), **kwargs)

    vars(torch).update(
        is_autocast_enabled=lambda device_type=None: is_enabled(device_type or "npu"),
        set_autocast_enabled=set_autocast_enabled,
        get_autocast_gpu_dtype=npu.get_autocast_dtype,
        set_autocast_gpu_dtype=npu.set_autocast_dtype,
    )


def _redirect_distributed() -> None:
    c10d = dist.distributed_c10d
    for module, name in ((dist, "init_process_group"), (c10d, "_new_group_with_tag")):
        setattr(module, name, _with_hccl(getattr(module, name)))
    vars(dist).update(is_nccl_available=npu.is_available, ProcessGroupNCCL=ProcessGroupHCCL)
    vars(c10d)["ProcessGroupNCCL"] = ProcessGroupHCCL
    dist.Backend.default_device_backend_map.pop("cuda", None)


def _apply() -> None:
    # These must see torch's own functions, which they keep by identity.
    importlib.import_module("torch._dynamo")
    importlib.import_module("torch.utils._device")._device_constructors()
    importlib.import_module("torch.utils.cpp_extension")  # it looks for CUDA as it loads
    sys.modules.setdefault("triton", None)  # type: ignore[arg-type]  # it would start CUDA's driver
    exempt_libraries(torch.cuda.is_available)
    _replace_cuda_module()
    _rewrite_arguments()
    _redirect_autocast()
    _redirect_distributed()
    for name in ("profile", "schedule", "tensorboard_trace_handler"):
        setattr(torch.profiler, name, getattr(profiler, name))
    require_private(torch._utils, "_get_available_device_type")
    vars(torch._utils)["_get_available_device_type"] = lambda: "npu" if npu.is_available() else None
    vars(torch._C)["_host_emptyCache"] = _C._npu_hostEmptyCache
    vars(torch.jit).update(script=lambda obj, *_, **__: obj, script_method=lambda method: method)
    vars(importlib.import_module("torch.utils._triton"))["has_triton"] = lambda **_: False
    warnings.warn("transfer_to_npu turns torch.jit.script off", RuntimeWarning, stacklevel=2)
    if environment.warnings_are_shown():
        text = "torch.cuda, the cuda device and the nccl backend now stand for npu and hccl"
        warnings.warn(text, ImportWarning, stacklevel=2)


_apply()
