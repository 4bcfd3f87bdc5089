"""Patches of torch's own functions that know only CUDA and its kin, or must heed an NPU."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from npu_async import patches
from npu_async.compat import open_fsdp2
from npu_async.device.formats import Format
from npu_async.dropin.native.load import native
from npu_async.dropin.process.state import state
from npu_async.dropin.process.storages import storages
from npu_async.errors import NotEmulatedError
from torch_npu import npu
from torch_npu.dynamo import run_op_by_op
from torch_npu.npu.amp.sharded_grad_scaler import _ShardedGradScaler


def patch_torch() -> None:
    """Apply them, each as soon as its module is imported."""
    for name in ("_scatter", "_gather", "_broadcast_coalesced"):
        if not hasattr(torch._C, name):  # CUDA builds have them
            patches.assign(f"torch._C:{name}", _no_data_parallel)
    allow = "torch.nn.parameter:UninitializedTensorMixin._allowed_methods.append"
    patches.call(allow, vars(torch.Tensor)["npu"])
    for target, decorate in (
        ("torch:Tensor.__repr__", _printing_from_the_host),
        ("torch._tensor_str:_Formatter.__init__", _formatting_on_the_host),
        ("torch:_TorchCompileInductorWrapper.__call__", _generating_no_code),
        ("torch.utils.data.dataloader:_MultiProcessingDataLoaderIter.__init__", _synchronizing),
        ("torch.distributed:ProcessGroup._get_sequence_number_for_group", _asking_hccl),
        ("torch.distributed.nn.functional:_AllGatherBase.backward", _scattering_by_hccl),
        ("torch.nn.attention.flex_attention:_validate_device", _accepting_npus),
        ("torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._root_pre_forward", open_fsdp2),
    ):
        patches.wrap(target, decorate, lazily=True)
    scaler = "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler"
    patches.wrap(scaler, lambda _plain: _ShardedGradScaler, lazily=True)


def _no_data_parallel(*_: object) -> NoReturn:
    raise NotEmulatedError("nn.DataParallel")


def _printing_from_the_host(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a tensor's `repr`, so that one of another format than ND shows a copy on the host."""

    def show(self: torch.Tensor, **options: Any) -> Any:
        is_on_npu = type(self) is torch.Tensor and native.block_of(self)
        copies = is_on_npu and storages.held(self).descriptor.format is not Format.ND
        return plain(self.cpu() if copies else self, **options)

    return show


def _formatting_on_the_host(choose_format: Callable[..., None]) -> Callable[..., None]:
    """Wrap torch's formatter, whose cast to float64 would warn on an NPU."""

    def on_the_host(self: object, tensor: torch.Tensor) -> None:
        is_plain = type(tensor) is torch.Tensor and tensor.device.type == "npu"
        choose_format(self, tensor.cpu() if is_plain else tensor)

    return on_the_host


def _generating_no_code(generate_code: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap torch's default compiler, so that a graph of NPU tensors runs op by op."""

    def compile_graph(self: object, graph: Any, examples: list[Any], **options: Any) -> Any:
        if not any(getattr(example, "is_npu", False) for example in examples):
            return generate_code(self, graph, examples, **options)
        return run_op_by_op(graph, examples)

    return compile_graph


def _synchronizing(start: Callable[..., None]) -> Callable[..., None]:
    """Wrap the start of a loader's workers, so that it first waits for the device."""

    @functools.wraps(start)
    def synchronize_and_start(*args: Any) -> None:
        if state.started is not None:
            with contextlib.suppress(RuntimeError):
                npu.synchronize()
        start(*args)

    return synchronize_and_start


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
