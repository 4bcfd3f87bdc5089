"""Parts of torch that know only CUDA and its kin, which torch_npu opens to the NPU."""

from typing import Any

import torch
import torch.distributed as dist
import wrapt

from npu_async.compat import open_fsdp2


def patch_torch() -> None:
    group: Any = dist.ProcessGroup
    wrapt.wrap_function_wrapper(group, "_get_sequence_number_for_group", _sequence_number)
    vars(torch.nn.parameter)["UninitializedTensorMixin"]._allowed_methods.append(
        vars(torch.Tensor)["npu"]
    )
    wrapt.register_post_import_hook(_open_all_gather_base, "torch.distributed.nn.functional")
    wrapt.register_post_import_hook(_open_flex_attention, "torch.nn.attention.flex_attention")
    wrapt.register_post_import_hook(open_fsdp2, "torch.distributed.fsdp._fully_shard._fsdp_state")


def _is_hccl(group: dist.ProcessGroup | None) -> bool:
    return dist.get_backend_config(group) in ("hccl", "npu:hccl")


def _sequence_number(plain: Any, group: dist.ProcessGroup, args: Any, kwargs: Any) -> Any:
    if not _is_hccl(group):
        return plain(*args, **kwargs)
    backend: Any = group._get_backend(torch.device("npu"))
    return backend._get_sequence_number_for_group()


def _open_all_gather_base(module: Any) -> None:
    plain = module._AllGatherBase.backward

    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if not _is_hccl(ctx.group):
            return plain(ctx, gradient)
        rows = len(gradient) // dist.get_world_size(ctx.group)
        share = gradient.new_empty(rows, *gradient.shape[1:])
        dist._reduce_scatter_base(share, gradient.contiguous(), dist.ReduceOp.SUM, ctx.group)
        return None, share, None

    module._AllGatherBase.backward = staticmethod(backward)


def _open_flex_attention(module: Any) -> None:
    validate = module._validate_device

    def validate_device(query: torch.Tensor, *others: torch.Tensor) -> None:
        if query.device.type != "npu":
            validate(query, *others)

    module._validate_device = validate_device
