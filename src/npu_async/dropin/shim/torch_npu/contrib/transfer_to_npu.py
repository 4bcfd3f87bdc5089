"""Redirects a CUDA program to the NPU, for the rest of the process."""

import functools
import importlib
import warnings
from typing import Any

import torch

from npu_async import patches
from npu_async.dropin import environment
from npu_async.dropin.triton_kernels.start import has_triton_for_ascend
from npu_async.patches import transfer_rows
from torch_npu import _C, distributed, npu, profiler
from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from torch_npu._not_emulated import stand_ins
from torch_npu.contrib._exempt_libraries import exempt_libraries
from torch_npu.contrib._redirection import redirected, redirected_class, with_hccl

__getattr__ = stand_ins(__name__)
_wrapper_cuda, _wrapper_hccl = redirected, with_hccl  # by which a program redirects more calls


def _replace_cuda_module() -> None:
    """Put the NPU's counterparts in `torch.cuda`, and behind the `cuda` methods."""
    for theirs, ours in (("cuda", npu), ("cuda.amp", npu.amp), ("cuda.random", npu.random)):
        for name in ours.__all__:
            patches.assign(f"torch.{theirs}:{name}", getattr(ours, name))
    patches.assign("torch.cuda:CUDAGraph", npu.NPUGraph)
    patches.assign("torch.cuda:DoubleTensor", npu.FloatTensor)
    for name in npu.amp.autocast_mode.__all__:
        patches.assign(f"torch.cuda.amp.autocast_mode:{name}", getattr(npu.amp, name))
    for name in ("common", "autocast_mode", "grad_scaler"):
        patches.assign(f"torch.cuda.amp:{name}", getattr(npu.amp, name))
    for name in ("common", "grad_scaler"):  # or `from ... import` would find CUDA's
        patches.call("sys:modules.update", {f"torch.cuda.amp.{name}": getattr(npu.amp, name)})
    for name in ("_record_memory_history", "_snapshot"):
        setattr(npu.memory, name, redirected(getattr(npu.memory, name)))
    for name in ("_record_memory_history", "_snapshot", "_dump_snapshot"):
        patches.assign(f"torch.cuda.memory:{name}", getattr(npu.memory, name))
    npu._lazy_call(lambda: patches.assign("torch.cuda:default_generators", npu.default_generators))
    patches.assign("torch:Tensor.cuda", vars(torch.Tensor)["npu"])
    patches.assign("torch.nn:Module.cuda", vars(torch.nn.Module)["npu"])
    patches.assign("torch:Tensor.is_cuda", vars(torch.Tensor)["is_npu"])
    patches.assign("torch:TypedStorage.is_cuda", vars(torch.TypedStorage)["is_npu"])


def _rewrite_arguments() -> None:
    """Redirect each function and class that takes a device."""
    for target in transfer_rows.TAKING_A_DEVICE.targets.split():
        patches.wrap(target, redirected)
    if hasattr(torch.distributed, "pipelining"):
        for target in transfer_rows.PIPELINE_STAGES.targets.split():
            patches.wrap(target, redirected)
    for target in transfer_rows.TAKING_A_NUMBER.targets.split():
        patches.wrap(target, functools.partial(redirected, numbered=True))
    patches.wrap("torch:Generator", redirected_class)
    patches.wrap("torch:Event", redirected_class)
    # A lazy parameter knows the methods that it allows by their identity.
    allow = "torch.nn.parameter:UninitializedTensorMixin._allowed_methods.append"
    patches.call(allow, torch.Tensor.to)


def _redirect_autocast() -> None:
    """Make autocast's calls mean the NPU where, without a device, they would mean CUDA."""
    is_enabled = redirected(torch.is_autocast_enabled)
    set_enabled = redirected(torch.set_autocast_enabled)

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
    patches.wrap("torch.distributed:init_process_group", lambda plain: with_hccl(redirected(plain)))
    patches.wrap("torch.distributed.distributed_c10d:_new_group_with_tag", with_hccl)
    patches.assign("torch.distributed:is_nccl_available", distributed.is_hccl_available)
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
    in_checkpoints = "torch.distributed.checkpoint.filesystem:_get_available_device_type"
    patches.wrap(in_checkpoints, lambda _plain: _available_device_type, lazily=True)
    patches.assign("torch._C:_host_emptyCache", _C._npu_hostEmptyCache)
    patches.assign("torch.jit:script", lambda obj, *_, **__: obj)
    patches.assign("torch.jit:script_method", lambda method: method)
    patches.assign("torch.utils._triton:has_triton", lambda **_: False)
    patches.call("warnings:filterwarnings", "once")
    warnings.warn("transfer_to_npu turns torch.jit.script off", RuntimeWarning, stacklevel=2)
    if environment.warnings_are_shown():
        text = "torch.cuda, the cuda device and the nccl backend now stand for npu and hccl"
        warnings.warn(text, ImportWarning, stacklevel=2)


_apply()
