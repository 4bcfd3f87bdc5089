"""What torch_npu adds to torch.distributed, or replaces in it."""

import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from npu_async.dropin.native.load import native
from npu_async.dropin.process.state import state
from npu_async.events.inputs import ReinitGroup
from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from torch_npu._not_emulated import stand_ins

__getattr__ = stand_ins(__name__)
_torch_gather = dist.gather


def _backend(group: dist.ProcessGroup | None) -> Any:
    """Return the group's backend for the NPU, by default the world's."""
    return (group or c10d._get_default_group())._get_backend(torch.device("npu"))


def _uses_hccl(group: dist.ProcessGroup | None) -> bool:
    group = group or c10d._get_default_group()
    has_npu = torch.device("npu") in group._device_types
    return has_npu and isinstance(_backend(group), ProcessGroupHCCL)


def _finish(work: dist.Work, async_op: bool) -> dist.Work | None:
    """Return the work of an asynchronous call, or else wait for it."""
    if async_op:
        return work
    work.wait()
    return None


def _are_on_npus(*tensors: torch.Tensor) -> bool:
    """Warn if they are not, since torch_npu's own collectives then do nothing."""
    are_on_npus = all(tensor.device.type == "npu" for tensor in tensors)
    if not are_on_npus:
        warnings.warn("Support for Tensors is limited to those of type npu", stacklevel=3)
    return are_on_npus


def is_hccl_available() -> bool:
    return "hccl" in dist.Backend.backend_list


def reinit_process_group(
    group: dist.ProcessGroup | None = None, rebuild_link: bool = True
) -> dist.ProcessGroup | None:
    """Resume all communicators after a stop, or with `rebuild_link` abort this group's."""
    if not rebuild_link:
        state.session().call(ReinitGroup(False, device=native.current_device()))
        return None
    group = group or c10d._get_default_group()
    if _uses_hccl(group):
        _backend(group)._call(ReinitGroup(True))
    return group


def reduce_scatter_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    input_split_sizes: Sequence[int] | None = None,
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Reduce over the ranks, and give each as many rows as its split size says."""
    if c10d._rank_not_in_group(group):
        c10d._warn_not_in_group("reduce_scatter_tensor_uneven")
        return None
    if not _are_on_npus(output, input):
        return None
    options = dist.ReduceScatterOptions()
    options.reduceOp = op
    splits = input_split_sizes or ()
    work = _backend(group).reduce_scatter_tensor_uneven(output, input, splits, options)
    return _finish(work, async_op)


def all_gather_into_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    output_split_sizes: Sequence[int] | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Gather from each rank as many rows as its split size says."""
    if c10d._rank_not_in_group(group):
        c10d._warn_not_in_group("all_gather_into_tensor_uneven")
        return None
    if not _are_on_npus(output, input):
        return None
    work = _backend(group).all_gather_into_tensor_uneven(output, input, output_split_sizes or ())
    return _finish(work, async_op)


def _gather(
    tensor: torch.Tensor,
    gather_list: list[torch.Tensor] | None = None,
    dst: int = 0,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    """Gather to a rank of the world. Unlike torch's, it has no `group_dst`, on any backend."""
    return gather_for_objects(tensor, gather_list, operator.index(dst), group, async_op)


def gather_for_objects(
    tensor: torch.Tensor,
    gather_list: list[torch.Tensor] | None = None,
    dst: int | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Any:
    """Gather by an all-gather on HCCL, which has no gather, and leave other calls to torch.

    torch's `gather_object` calls it, and names the root by `group_dst`.
    """
    on_npu = isinstance(tensor, torch.Tensor) and tensor.device.type == "npu"
    if not on_npu or c10d._rank_not_in_group(group) or not _uses_hccl(group):
        return _torch_gather(tensor, gather_list, dst, group, async_op, group_dst)
    group = group or c10d._get_default_group()
    dst = 0 if dst is None and group_dst is None else dst
    root = c10d._canonicalize_group_rank(group, dst, group_dst, return_global=False)
    c10d._validate_output_list_for_rank(group.rank(), root, gather_list)
    if group.rank() == root:
        warnings.warn("HCCL has no gather, so it is done by an all-gather.", stacklevel=2)
    return _finish(_backend(group)._issue("gather", tensor, gather_list or [], rank=root), async_op)
