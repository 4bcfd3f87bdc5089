"""Parts of torch that know only CUDA and its kin, which torch_npu opens to the NPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from npu_async import patches
from npu_async.compat import open_fsdp2


def patch_torch() -> None:
    """Apply them, each as soon as its module is imported."""
    patches.wrap("torch.distributed:ProcessGroup._get_sequence_number_for_group", _asking_hccl)
    allow = "torch.nn.parameter:UninitializedTensorMixin._allowed_methods.append"
    patches.call(allow, vars(torch.Tensor)["npu"])
    for target, decorate in (
        ("torch.distributed.nn.functional:_AllGatherBase.backward", _scattering_by_hccl),
        ("torch.nn.attention.flex_attention:_validate_device", _accepting_npus),
        ("torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._root_pre_forward", open_fsdp2),
    ):
        patches.wrap(target, decorate, lazily=True)


def _is_hccl(group: dist.ProcessGroup | None) -> bool:
    return dist.get_backend_config(group) in ("hccl", "npu:hccl")


def _asking_hccl(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a group's method for its sequence number, which refuses backends that torch lacks."""

    def sequence_number(group: dist.ProcessGroup) -> Any:
        if not _is_hccl(group):
            return plain(group)
        backend: Any = group._get_backend(torch.device("npu"))
        return backend._get_sequence_number_for_group()

    return sequence_number


def _scattering_by_hccl(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the backward of an all-gather, which torch has only for NCCL."""

    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if not _is_hccl(ctx.group):
            return plain(ctx, gradient)
        rows = len(gradient) // dist.get_world_size(ctx.group)
        share = gradient.new_empty(rows, *gradient.shape[1:])
        dist._reduce_scatter_base(share, gradient.contiguous(), dist.ReduceOp.SUM, ctx.group)
        return None, share, None

    return staticmethod(backward)


def _accepting_npus(validate: Callable[..., None]) -> Callable[..., None]:
    """Wrap flex attention's check of its device, so that an NPU passes."""

    def validate_device(query: torch.Tensor, *others: torch.Tensor) -> None:
        if query.device.type != "npu":
            validate(query, *others)

    return validate_device
