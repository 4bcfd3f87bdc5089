"""What torch_npu changes in `torch.distributed`, and the backends that it adds."""

import functools
import importlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from npu_async import patches
from npu_async.compat import open_fsdp2
from npu_async.errors import NotEmulatedError
from torch_npu._C._distributed_c10d import ProcessGroupHCCL, create_backend
from torch_npu._not_emulated import stand_in
from torch_npu.distributed import distributed_c10d
from torch_npu.npu.amp.sharded_grad_scaler import _ShardedGradScaler

_C10D = "torch.distributed.distributed_c10d"
_SHARDED_TENSOR = "torch.distributed._shard.sharded_tensor.api"


def patch_distributed() -> None:
    """Add the backends and torch_npu's own calls, and apply each patch once its module is there."""
    _register_backends()
    patches.assign("torch.distributed:gather", distributed_c10d._gather)
    patches.assign(f"{_C10D}:gather", distributed_c10d.gather_for_objects)
    for name in ("is_hccl_available", "reinit_process_group"):
        patches.assign(f"torch.distributed:{name}", getattr(distributed_c10d, name))
    for target, decorate in (
        (f"{_C10D}:_new_process_group_helper", _defaulting_to_hccl),
        (f"{_C10D}:_add_ephemeral_timeout_for_all_pgs", _extending_hccls_timeouts),
        ("torch.distributed:ProcessGroup._get_sequence_number_for_group", _asking_hccl),
        ("torch.distributed.nn.functional:_AllGatherBase.backward", _scattering_by_hccl),
        ("torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._root_pre_forward", open_fsdp2),
    ):
        patches.wrap(target, decorate, lazily=True)
    scaler = "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler"
    patches.wrap(scaler, lambda _plain: _ShardedGradScaler, lazily=True)
    patches.call("wrapt:register_post_import_hook", _refuse_sharded_tensors, _SHARDED_TENSOR)


def _register_backends() -> None:
    register = "torch.distributed:Backend.register_backend"
    patches.call(register, "hccl", create_backend, extended_api=True, devices=["npu"])
    patches.call(register, "lccl", _no_lccl, extended_api=True, devices=["npu"])
    # Up to torch 2.7, the backend that was registered last becomes the device's default.
    patches.call("torch.distributed:Backend.default_device_backend_map.update", npu="hccl")
    # torch_npu's store for large jobs behaves as torch's does, and takes the same address.
    over_tcp = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers["tcp"]
    patches.call("torch.distributed:register_rendezvous_handler", "parallel", over_tcp)


def _no_lccl(*_: object) -> NoReturn:
    raise NotEmulatedError("the lccl backend")


def _refuse_sharded_tensors(_module: object) -> None:
    """Stand in for torch_npu's move of the shards, in place of a plain tensor's method."""
    patches.assign(f"{_SHARDED_TENSOR}:ShardedTensor.npu", stand_in("ShardedTensor.npu"))


def _hccl_of(group: object) -> ProcessGroupHCCL | None:
    npu = torch.device("npu")
    if not isinstance(group, dist.ProcessGroup) or npu not in group._device_types:
        return None
    backend = group._get_backend(npu)
    return backend if isinstance(backend, ProcessGroupHCCL) else None


def _defaulting_to_hccl(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the making of a group, so that one with no named backend does not take gloo's type."""

    @functools.wraps(plain)
    def new_group(*args: Any, **kwargs: Any) -> Any:
        group, store = plain(*args, **kwargs)
        if _hccl_of(group) is not None and dist.get_backend(group) == dist.Backend.UNDEFINED:
            group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        return group, store

    return new_group


def _extending_hccls_timeouts(_plain: object) -> Callable[[timedelta], None]:
    """Return a function that extends the timeouts of HCCL's groups, where torch's knows NCCL's."""

    def extend(timeout: timedelta) -> None:
        for group in c10d._world.pg_map:
            if (backend := _hccl_of(group)) is not None:
                backend._add_ephemeral_timeout(timeout)

    return extend


def _asking_hccl(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a group's method for its sequence number, which refuses backends that torch lacks."""

    def sequence_number(group: dist.ProcessGroup) -> Any:
        if dist.get_backend_config(group) not in ("hccl", "npu:hccl"):
            return plain(group)
        backend: Any = group._get_backend(torch.device("npu"))
        return backend._get_sequence_number_for_group()

    return sequence_number


def _scattering_by_hccl(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the backward of an all-gather, which torch has only for NCCL."""

    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if dist.get_backend(ctx.group) != "hccl":
            return plain(ctx, gradient)
        rows = len(gradient) // dist.get_world_size(ctx.group)
        share = gradient.new_empty(rows, *gradient.shape[1:])
        dist._reduce_scatter_base(share, gradient, dist.ReduceOp.SUM, ctx.group)
        return None, share, None

    return staticmethod(backward)
