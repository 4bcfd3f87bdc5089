"""c10d's ops on host tensors, for the gloo groups of a folded job.

They replace torch's kernels, so they also serve the calls that DDP and DTensor make natively.
Each takes the op's arguments by the names in its schema.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npu_async.dropin.peers.gloo_group import Exchange, Piece, PlayedGroup, PlayedWork, overwrite
from npu_async.dropin.peers.reduce_ops import OPS, unboxed
from npu_async.dropin.shapes.storages import computing
from npu_async.events.ranks import rank_spans

Tensors = list[Tensor]
KERNELS: dict[str, Callable[..., Any]] = {}
# How two inputs combine, and what so many equal inputs combine to.
_REDUCTIONS: dict[Any, tuple[Callable[..., Tensor], Callable[[Tensor, int], Tensor]]] = {
    OPS.SUM: (torch.add, torch.mul),
    OPS.AVG: (torch.add, torch.mul),
    OPS.PRODUCT: (torch.mul, torch.pow),
    OPS.MIN: (torch.minimum, lambda tensor, _: tensor),
    OPS.MAX: (torch.maximum, lambda tensor, _: tensor),
    OPS.BAND: (torch.bitwise_and, lambda tensor, _: tensor),
    OPS.BOR: (torch.bitwise_or, lambda tensor, _: tensor),
    OPS.BXOR: (torch.bitwise_xor, lambda tensor, count: tensor * (count % 2)),
}


def _kernel(name: str) -> Callable[[Callable[..., Any]], None]:
    return functools.partial(KERNELS.__setitem__, name)


@_kernel("allreduce_")
def _all_reduce(group: PlayedGroup, tensors: Tensors, reduce_op: Any, timeout: int) -> Any:
    return tensors, KERNELS["allreduce_coalesced_"](group, tensors, reduce_op, timeout)


@_kernel("allreduce_coalesced_")
def _all_reduce_each(group: PlayedGroup, tensors: Tensors, reduce_op: Any, timeout: int) -> Any:
    exchanges = [_reducing(group, group.to_all(tensor), tensor, reduce_op) for tensor in tensors]
    return group.exchange("all_reduce", exchanges, timeout, tensors)


@_kernel("reduce_")
def _reduce(
    group: PlayedGroup, tensors: Tensors, reduce_op: Any, root_rank: int, timeout: int
) -> Any:
    exchange = _reducing(group, {root_rank: tensors[0]}, tensors[0], reduce_op)
    if group.place != root_rank:
        exchange = _copying(exchange.sent, {})
    return group.exchange(f"reduce with root {root_rank}", [exchange], timeout, tensors)


@_kernel("reduce_scatter_")
def _reduce_scatter(
    group: PlayedGroup,
    output_tensors: Tensors,
    input_tensors: list[Tensors],
    reduce_op: Any,
    timeout: int,
) -> Any:
    _try_alone("reduce_scatter")
    [output] = output_tensors
    exchange = _reducing(group, _by_place(group, input_tensors[0]), output, reduce_op)
    return output_tensors, group.exchange("reduce_scatter", [exchange], timeout, output_tensors)


@_kernel("_reduce_scatter_base_")
def _reduce_scatter_tensor(
    group: PlayedGroup, output_tensor: Tensor, input_tensor: Tensor, reduce_op: Any, timeout: int
) -> Any:
    each = KERNELS["reduce_scatter_tensor_coalesced_"]
    return output_tensor, each(group, [output_tensor], [input_tensor], reduce_op, timeout)


@_kernel("reduce_scatter_tensor_coalesced_")
def _reduce_scatter_each(
    group: PlayedGroup, outputs: Tensors, inputs: Tensors, reduce_op: Any, timeout: int
) -> Any:
    exchanges = [
        _reducing(group, _by_place(group, _shares(group, given), output), output, reduce_op)
        for output, given in zip(outputs, inputs, strict=True)
    ]
    return group.exchange("reduce_scatter", exchanges, timeout, outputs)


@_kernel("broadcast_")
def _broadcast(group: PlayedGroup, tensors: Tensors, root_rank: int, timeout: int) -> Any:
    [tensor] = tensors
    group.need_root(root_rank, tensor)
    call = f"broadcast with root {root_rank}"
    if group.place == root_rank:
        others = group.to_all(tensor)
        del others[root_rank]
        return tensors, group.exchange(call, [_copying(others, {})], timeout, tensors)
    return tensors, group.exchange(call, [_copying({}, {root_rank: tensor})], timeout, tensors)


@_kernel("scatter_")
def _scatter(
    group: PlayedGroup,
    output_tensors: Tensors,
    input_tensors: list[Tensors],
    root_rank: int,
    timeout: int,
) -> Any:
    [output] = output_tensors
    group.need_root(root_rank, output)
    sent = _by_place(group, input_tensors[0], output) if group.place == root_rank else {}
    exchange = _copying(sent, {root_rank: output})
    return output_tensors, group.exchange(
        f"scatter with root {root_rank}", [exchange], timeout, output_tensors
    )


@_kernel("gather_")
def _gather(
    group: PlayedGroup,
    output_tensors: list[Tensors],
    input_tensors: Tensors,
    root_rank: int,
    timeout: int,
) -> Any:
    [given] = input_tensors
    outputs = _by_place(group, output_tensors[0], given) if group.place == root_rank else {}
    return group.exchange(
        f"gather with root {root_rank}",
        [_copying({root_rank: given}, outputs)],
        timeout,
        [*outputs.values()],
    )


@_kernel("allgather_")
def _all_gather(
    group: PlayedGroup, output_tensors: list[Tensors], input_tensors: Tensors, timeout: int
) -> Any:
    [given], [outputs] = input_tensors, output_tensors
    exchange = _copying(group.to_all(given), _by_place(group, outputs, given))
    return output_tensors, group.exchange("all_gather", [exchange], timeout, outputs)


@_kernel("allgather_coalesced_")
def _all_gather_lists(group: PlayedGroup, output_lists: list[Tensors], input_list: Tensors) -> Any:
    exchanges = [
        _copying(group.to_all(given), _by_place(group, outputs, given))
        for given, *outputs in zip(input_list, *output_lists, strict=True)
    ]
    return group.exchange("all_gather", exchanges, -1, [])


@_kernel("_allgather_base_")
def _all_gather_tensor(
    group: PlayedGroup, output_tensor: Tensor, input_tensor: Tensor, timeout: int
) -> Any:
    each = KERNELS["allgather_into_tensor_coalesced_"]
    return output_tensor, each(group, [output_tensor], [input_tensor], timeout)


@_kernel("allgather_into_tensor_coalesced_")
def _all_gather_each(
    group: PlayedGroup, outputs: Tensors, inputs: Tensors, timeout: int = -1
) -> Any:
    exchanges = [
        Exchange(
            group.to_all(given),
            _by_place(group, _shares(group, output), given),
            functools.partial(overwrite, output),
        )
        for output, given in zip(outputs, inputs, strict=True)
    ]
    return group.exchange("all_gather", exchanges, timeout, outputs)


@_kernel("alltoall_")
def _all_to_all(
    group: PlayedGroup, output_tensors: Tensors, input_tensors: Tensors, timeout: int
) -> Any:
    _try_alone("alltoall")
    exchange = _copying(_by_place(group, input_tensors), _by_place(group, output_tensors))
    return output_tensors, group.exchange("all_to_all", [exchange], timeout, output_tensors)


@_kernel("alltoall_base_")
def _all_to_all_single(
    group: PlayedGroup,
    output: Tensor,
    input: Tensor,
    output_split_sizes: list[int],
    input_split_sizes: list[int],
    timeout: int,
) -> Any:
    sent = _by_place(group, _shares(group, input, input_split_sizes))
    expected = _by_place(group, _shares(group, output, output_split_sizes))
    exchange = Exchange(sent, expected, functools.partial(overwrite, output))
    return group.exchange("all_to_all", [exchange], timeout, [output])


@_kernel("send")
def _send(group: PlayedGroup, tensors: Tensors, dst: int, tag: int) -> PlayedWork:
    return group.send(_contiguous(tensors), dst, tag)


@_kernel("recv_")
def _receive(group: PlayedGroup, tensors: Tensors, src: int, tag: int) -> PlayedWork:
    return group.receive(_contiguous(tensors), src, tag)


@_kernel("recv_any_source_")
def _receive_from_any(group: PlayedGroup, tensors: Tensors, tag: int) -> PlayedWork:
    return group.receive(_contiguous(tensors), None, tag)


@_kernel("barrier")
def _barrier(group: PlayedGroup, timeout: int) -> Any:
    options: Any = dist.BarrierOptions()
    options.timeout = timedelta(milliseconds=timeout)
    return group.gloo.barrier(options)


@_kernel("monitored_barrier_")
def _monitored_barrier(group: PlayedGroup, timeout: int, wait_all_ranks: bool) -> None:
    try:
        group.gloo.monitored_barrier(timedelta(milliseconds=timeout), wait_all_ranks)
    except RuntimeError as error:
        counted = f"npu-async: this numbers only the real ranks, which are {rank_spans(group.real)}"
        raise type(error)(f"{error}\n{counted}") from None


def _copying(sent: Mapping[int, Tensor], outputs: Mapping[int, Tensor]) -> Exchange:
    """Return the exchange that writes each rank's piece to an output of its own."""

    def write(pieces: list[Piece]) -> None:
        for output, piece in zip(outputs.values(), pieces, strict=True):
            overwrite(output, [piece])

    return Exchange(sent, outputs, write)


def _reducing(
    group: PlayedGroup, sent: Mapping[int, Tensor], output: Tensor, reduce_op: Any
) -> Exchange:
    """Return the exchange that reduces all ranks' pieces into the output."""
    op = unboxed(reduce_op)
    _try_alone("allreduce", op, output.dtype)
    combine, repeat = _REDUCTIONS[op]

    def reduce(inputs: Tensors) -> Tensor:
        counts, distinct = Counter(map(id, inputs)), {id(tensor): tensor for tensor in inputs}
        parts = (repeat(tensor, counts[key]) for key, tensor in distinct.items())
        total = functools.reduce(combine, parts)
        return total / len(inputs) if op == OPS.AVG else total

    return Exchange(sent, group.to_all(output), lambda pieces: overwrite(output, pieces, reduce))


def _by_place(
    group: PlayedGroup, tensors: Sequence[Tensor], like: Tensor | None = None
) -> dict[int, Tensor]:
    """Return a list by place. As gloo does, refuse one with no fitting tensor for some rank."""
    if len(tensors) != len(group.ranks):
        raise RuntimeError(
            f"ProcessGroupGloo: invalid tensor list (expected length {len(group.ranks)}, "
            f"got {len(tensors)})"
        )
    for index, tensor in enumerate(tensors):
        if like is not None and (tensor.dtype, tensor.numel()) != (like.dtype, like.numel()):
            raise RuntimeError(
                f"ProcessGroupGloo: invalid tensor size or type at index {index} (expected "
                f"{like.dtype} {tuple(like.shape)}, got {tensor.dtype} {tuple(tensor.shape)})"
            )
    return dict(enumerate(tensors))


def _shares(group: PlayedGroup, whole: Tensor, rows: Sequence[int] = ()) -> Sequence[Tensor]:
    """Return each rank's rows of a tensor. They are equally many unless `rows` counts them."""
    if not rows and len(whole) % len(group.ranks):
        raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
    return whole.detach().split_with_sizes(
        rows or [len(whole) // len(group.ranks)] * len(group.ranks)
    )


def _contiguous(tensors: Tensors) -> Tensor:
    [tensor] = tensors
    if not tensor.is_contiguous():
        raise RuntimeError("ProcessGroupGloo::send takes a contiguous tensor")
    return tensor


@functools.cache
def _try_alone(name: str, op: Any = OPS.SUM, dtype: torch.dtype = torch.float32) -> None:
    """Make a call in a gloo group of one, so that it raises if this torch's gloo lacks it."""
    gloo: Any = dist.ProcessGroupGloo
    alone = gloo(dist.HashStore(), 0, 1)
    with computing():
        tensors = [torch.ones(1, dtype=dtype)]
        if name == "allreduce":
            alone.allreduce(tensors, op).wait()
        elif name == "alltoall":
            alone.alltoall(tensors, [torch.ones(1)]).wait()
        else:
            alone.reduce_scatter(tensors, [[torch.ones(1)]]).wait()
