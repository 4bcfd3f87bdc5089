"""Redirects a CUDA program to the NPU, for the rest of the process."""

import functools
import importlib
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from npu_async.dropin import environment
from torch_npu import npu
from torch_npu._C._distributed_c10d import ProcessGroupHCCL

_NUMBERED = ("device", "device_type", "map_location", "device_id")  # an int there is a device
_FACTORIES = """
    arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_strided eye full
    full_like hamming_window hann_window kaiser_window linspace logspace normal ones ones_like rand
    rand_like randint randint_like randn randn_like randperm range scalar_tensor tensor
    tril_indices triu_indices zeros zeros_like load set_default_device get_device_module
"""
_METHODS = "new_empty new_empty_strided new_full new_ones new_tensor new_zeros pin_memory"
_CONSTRUCTORS = {
    "torch": "autocast UntypedStorage",
    "torch.amp": "GradScaler",
    "torch.nn.parallel": "DistributedDataParallel",
    "torch.distributed.device_mesh": "DeviceMesh",
    "torch.distributed.fsdp": "FullyShardedDataParallel",
    "torch.distributed.pipelining": "PipelineStage",
}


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
        if isinstance(kwargs.get("device_ids"), list):
            kwargs["device_ids"] = list(map(_rewritten, kwargs["device_ids"]))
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

    class Redirecting(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return _redirected(base)(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, base)

    return Redirecting(base.__name__, (), {"__module__": "torch"})


def _replace_cuda_module() -> None:
    for theirs, ours in (
        (torch.cuda, npu),
        (torch.cuda.amp, npu.amp),
        (torch.cuda.random, npu.random),
    ):
        vars(theirs).update({name: getattr(ours, name) for name in ours.__all__})
    vars(torch.cuda).update(CUDAGraph=npu.NPUGraph, DoubleTensor=npu.FloatTensor)
    for owner, name in (
        (torch.Tensor, "cuda"),
        (torch.Tensor, "is_cuda"),
        (torch.nn.Module, "cuda"),
    ):
        counterpart = getattr(owner, name.replace("cuda", "npu"))
        setattr(owner, name, _redirected(counterpart) if callable(counterpart) else counterpart)


def _rewrite_arguments() -> None:
    owner: object
    for owner, names in ((torch, _FACTORIES), (torch.Tensor, _METHODS)):
        for name in names.split():
            setattr(owner, name, _redirected(getattr(owner, name)))
    for owner, name in (
        (torch.Tensor, "to"),
        (torch.nn.Module, "to"),
        (torch.nn.Module, "to_empty"),
    ):
        setattr(owner, name, _redirected(getattr(owner, name), numbered=True))
    for module, names in _CONSTRUCTORS.items():
        for name in names.split():
            kind = getattr(importlib.import_module(module), name)
            method = "__new__" if kind is torch.UntypedStorage else "__init__"
            setattr(kind, method, _redirected(getattr(kind, method)))
    mesh = vars(dist.device_mesh)
    mesh["init_device_mesh"] = vars(dist)["init_device_mesh"] = _redirected(
        mesh["init_device_mesh"]
    )
    for name in ("Generator", "Event"):
        setattr(torch, name, _redirected_class(getattr(torch, name)))


def _apply() -> None:
    # These must see torch's own functions, which they keep by identity.
    importlib.import_module("torch._dynamo")
    importlib.import_module("torch.utils._device")._device_constructors()
    _rewrite_arguments()
    _replace_cuda_module()
    for name in ("init_process_group", "new_group"):
        setattr(dist, name, _with_hccl(getattr(dist, name)))
    vars(dist).update(is_nccl_available=npu.is_available, ProcessGroupNCCL=ProcessGroupHCCL)
    vars(torch.jit)["script"] = lambda obj, *_, **__: obj
    vars(importlib.import_module("torch.utils._triton"))["has_triton"] = lambda: False
    warnings.warn("transfer_to_npu turns torch.jit.script off", RuntimeWarning, stacklevel=2)
    if environment.warnings_are_shown():
        text = "torch.cuda, the cuda device and the nccl backend now stand for npu and hccl"
        warnings.warn(text, ImportWarning, stacklevel=2)


_apply()
