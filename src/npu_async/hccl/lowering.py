"""Checks a call's arguments as ProcessGroupHCCL does, and lowers it to HCCL primitives."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from npu_async.errors import ErrCode, Failure, dist_failure
from npu_async.events.base import TensorMeta
from npu_async.events.inputs import Collective
from npu_async.hccl.dtypes import HCCL_TYPES

Kind = Literal[
    "allreduce",
    "reduce",
    "broadcast",
    "allgather",
    "reduce_scatter",
    "alltoall",
    "scatter",
    "gather",
    "send",
    "recv",
]
_GATHER_ALIGNMENT = 512


class Primitive(NamedTuple):
    """Holds what the ranks of one HCCL call must agree on."""

    kind: Kind
    dtype: str
    numel: int = 0  # of one rank's share
    reduce_op: str | None = None
    root: int | None = None  # for send and recv, the peer
    shares: tuple[int, ...] = ()  # the V forms: every rank's share
    format: str | None = None  # an internal one, whose bytes HCCL moves as they lie


@dataclass(frozen=True, slots=True)
class Plan:
    """Holds the HCCL calls that one rank's call comes to, and the names that torch_npu gives it."""

    op_type: str
    profiling_name: str
    primitives: tuple[Primitive, ...]
    # For all-to-all and gather, whose ranks differ: the elements sent to and taken from each.
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()
    reduces_as: str | None = None  # its name in the dtype check, unless it skips that


def numel(tensor: TensorMeta) -> int:
    return math.prod(tensor.shape)


def _require(holds: object, text: str, code: ErrCode = ErrCode.PARAM) -> None:
    """Raise torch_npu's error with this text unless the condition holds."""
    if not holds:
        raise dist_failure(text, code)


def _check_on_device(tensor: TensorMeta) -> None:
    if tensor.block is None or tensor.layout == "sparse":
        raise dist_failure("Tensors must be NPU and dense", ErrCode.TYPE)
    if tensor.offset:
        text = "For a tensor of internal format, it's storage_offset must be 0"
        raise dist_failure(text, ErrCode.NOT_SUPPORT)


def _check_buffers(*tensors: TensorMeta) -> None:
    """Check tensors whose memory HCCL uses as it is."""
    for tensor in tensors:
        _check_on_device(tensor)
        if tensor.layout not in ("contiguous", "channels_last"):
            raise dist_failure("Tensors must be contiguous", ErrCode.TYPE)


def _check_list(
    tensors: Sequence[TensorMeta], like: TensorMeta, may_have_gaps: bool = False
) -> None:
    """Check tensors that are copied to or from a flat buffer."""
    for tensor in tensors:
        _check_on_device(tensor)
        _require(tensor.dtype == like.dtype, "Tensors must have identical type", ErrCode.TYPE)
        is_dense = may_have_gaps or tensor.layout != "gapped"
        _require(is_dense, "Tensors must be non-overlapping and dense", ErrCode.TYPE)


def _check_one_per_rank(tensors: Sequence[TensorMeta], size: int) -> None:
    text = "Tensor list input to scatter/gather must match number of collective participants"
    _require(len(tensors) == size, text)


def _require_same_size(holds: bool) -> None:
    _require(holds, "All tensor operands to scatter/gather must have the same size")


def _checked_pairs(call: Collective) -> list[tuple[TensorMeta, TensorMeta]]:
    """Check a call that has an output for each input, and return them in pairs."""
    _require(call.inputs, "Tensor list must be nonempty")
    text = "the size of input_tensors and output_tensors must equal"
    _require(len(call.inputs) == len(call.outputs), text)
    _check_buffers(*call.inputs, *call.outputs)
    return list(zip(call.inputs, call.outputs, strict=True))


def _shares_from_splits(tensor: TensorMeta, splits: Sequence[int], size: int) -> tuple[int, ...]:
    """Return each rank's elements, from splits along dim 0. No splits means equal ones."""
    text = "Scalar tensors (0-dim tensors) are not supported in alltoall."
    _require(tensor.shape, text, ErrCode.NOT_SUPPORT)
    rows, row = tensor.shape[0], math.prod(tensor.shape[1:])
    if not splits:
        _require(rows % size == 0, "Tensor's dim 0 does not divide equally across group size")
        return (rows // size * row,) * size
    _require(len(splits) == size, "Number of tensor splits not equal to group size", ErrCode.TYPE)
    fits = sum(splits) == rows and min(splits) >= 0
    _require(fits, "Split sizes doesn't match total dim 0 size", ErrCode.TYPE)
    return tuple(split * row for split in splits)


def _reduction(call: Collective, kind: Kind, tensor: TensorMeta) -> Primitive:
    """Return the primitive that reduces a tensor. Bytes and booleans are reduced as int32."""
    dtype = "int32" if tensor.dtype in ("uint8", "bool") else tensor.dtype
    return Primitive(kind, dtype, numel(tensor), call.reduce_op, call.root, format=tensor.format)


# Each of the functions in `_LOWERINGS` checks the call that it is named for, and returns its plan.


def _all_reduce(call: Collective, size: int, group_rank: int) -> Plan:
    _check_buffers(call.inputs[0])
    return _all_reduce_plan(_reduction(call, "allreduce", call.inputs[0]))


@functools.lru_cache(1024)
def _all_reduce_plan(primitive: Primitive) -> Plan:
    """Return a cached plan, so that the ranks and rounds of the commonest call share one."""
    return Plan("ALLREDUCE", "all_reduce", (primitive,), reduces_as="allreduce")


def _all_reduce_coalesced(call: Collective, size: int, group_rank: int) -> Plan:
    _require(call.inputs, "Tensor list must be nonempty")
    _check_list(call.inputs, call.inputs[0])
    primitives = tuple(_reduction(call, "allreduce", tensor) for tensor in call.inputs)
    return Plan("ALLREDUCE", "allreduce_coalesced", primitives, reduces_as="allreduce_coalesced")


_BARRIER = Plan("ALLREDUCE", "all_reduce_barrier", (Primitive("allreduce", "float32", 1, "sum"),))


def _barrier(call: Collective, size: int, group_rank: int) -> Plan:
    return _BARRIER


def _reduce(call: Collective, size: int, group_rank: int) -> Plan:
    _check_buffers(call.inputs[0])
    primitive = _reduction(call, "reduce", call.inputs[0])
    return Plan("REDUCE", "reduce", (primitive,), reduces_as="reduce")


def _broadcast(call: Collective, size: int, group_rank: int) -> Plan:
    tensor = call.inputs[0]
    _check_buffers(tensor)
    primitive = Primitive(
        "broadcast", tensor.dtype, numel(tensor), root=call.root, format=tensor.format
    )
    return Plan("BROADCAST", "broadcast", (primitive,))


def _padded_numel(tensor: TensorMeta) -> int:
    """Return the elements of a tensor once an all-gather has padded it to its alignment."""
    known = HCCL_TYPES.get(tensor.dtype)
    step = _GATHER_ALIGNMENT // known.itemsize if known else 1
    return -(-numel(tensor) // step) * step


def _all_gather(call: Collective, size: int, group_rank: int) -> Plan:
    tensor, outputs = call.inputs[0], call.outputs
    _check_buffers(tensor)
    _check_one_per_rank(outputs, size)
    _check_list(outputs, tensor)
    if all(output.shape == outputs[0].shape for output in outputs):
        _require_same_size(_padded_numel(outputs[0]) == _padded_numel(tensor))
        primitive = Primitive("allgather", tensor.dtype, _padded_numel(tensor))
    else:
        _require_same_size(numel(outputs[group_rank]) == numel(tensor))
        primitive = Primitive("allgather", tensor.dtype, shares=tuple(map(numel, outputs)))
    return Plan("ALLGATHER", "all_gather", (primitive,))


def _check_output_type(tensor: TensorMeta, output: TensorMeta) -> None:
    _require(tensor.dtype == output.dtype, "output tensor must have the same type as input tensor")


def _all_gather_into_tensor(call: Collective, size: int, group_rank: int) -> Plan:
    primitives = []
    for tensor, output in _checked_pairs(call):
        _check_output_type(tensor, output)
        text = "output tensor size must be equal to world_size times input tensor size"
        _require(numel(output) == size * numel(tensor), text)
        primitives.append(Primitive("allgather", tensor.dtype, numel(tensor)))
    name = call.name if call.name.endswith("coalesced") else "_all_gather_base"
    return Plan("ALLGATHER", name, tuple(primitives))


def _all_gather_uneven(call: Collective, size: int, group_rank: int) -> Plan:
    [(tensor, output)] = _checked_pairs(call)
    _check_output_type(tensor, output)
    shares = _shares_from_splits(output, call.output_splits, size)
    _require_same_size(shares[group_rank] == numel(tensor))
    return Plan("ALLGATHER", "all_gather_v", (Primitive("allgather", tensor.dtype, shares=shares),))


def _reduce_scatter_v(call: Collective, shares: tuple[int, ...], group_rank: int) -> Plan:
    """Return the plan of a reduce-scatter whose ranks get unequal shares."""
    output = call.outputs[0]
    _require_same_size(shares[group_rank] == numel(output))
    primitive = Primitive("reduce_scatter", output.dtype, 0, call.reduce_op, shares=shares)
    return Plan("REDUCE_SCATTER", "reduce_scatter_v", (primitive,))


def _reduce_scatter(call: Collective, size: int, group_rank: int) -> Plan:
    inputs, output = call.inputs, call.outputs[0]
    _check_buffers(output)
    _require(bool(inputs), "Tensor list operands to reduce_scatter must be non-empty")
    _check_list(inputs, output)
    if any(tensor.shape != inputs[0].shape for tensor in inputs):
        _check_one_per_rank(inputs, size)
        return _reduce_scatter_v(call, tuple(map(numel, inputs)), group_rank)
    primitive = Primitive("reduce_scatter", output.dtype, numel(output), call.reduce_op)
    return Plan("REDUCE_SCATTER", "reduce_scatter", (primitive,), reduces_as="reduce_scatter")


def _reduce_scatter_tensor(call: Collective, size: int, group_rank: int) -> Plan:
    primitives = []
    for tensor, output in _checked_pairs(call):
        text = "input tensor must be the same type as the output tensor."
        _require(tensor.dtype == output.dtype, text, ErrCode.TYPE)
        text = "input tensor must be the same size as output size times world size"
        _require(numel(tensor) == size * numel(output), text)
        primitives.append(Primitive("reduce_scatter", output.dtype, numel(output), call.reduce_op))
    name = call.name if call.name.endswith("coalesced") else "_reduce_scatter_base"
    return Plan("REDUCE_SCATTER", name, tuple(primitives), reduces_as=name)


def _reduce_scatter_uneven(call: Collective, size: int, group_rank: int) -> Plan:
    [(tensor, output)] = _checked_pairs(call)
    _check_output_type(tensor, output)
    return _reduce_scatter_v(call, _shares_from_splits(tensor, call.input_splits, size), group_rank)


def _all_to_all_single(call: Collective, size: int, group_rank: int) -> Plan:
    [(tensor, output)] = _checked_pairs(call)
    even = not call.input_splits and not call.output_splits
    alike = tensor.dtype == output.dtype and (not even or numel(tensor) == numel(output))
    _require(alike, "Tensors are not equal in size or data type")
    sends = _shares_from_splits(tensor, call.input_splits, size)
    receives = _shares_from_splits(output, call.output_splits, size)
    primitives = (Primitive("alltoall", tensor.dtype),)
    return Plan("ALLTOALL_BASE" if even else "ALLTOALL", "all_to_all", primitives, sends, receives)


def _all_to_all(call: Collective, size: int, group_rank: int) -> Plan:
    _require(len(call.outputs) == size, "the size of output_tensors and worldsize must equal")
    _checked_pairs(call)
    _check_list((*call.inputs, *call.outputs), call.inputs[0])
    dtype = call.inputs[0].dtype
    primitive = Primitive("alltoall", "uint8" if dtype.startswith("float8") else dtype)
    sends, receives = tuple(map(numel, call.inputs)), tuple(map(numel, call.outputs))
    return Plan("ALLTOALL", "all_to_all", (primitive,), sends, receives)


def _check_list_on_root(
    call: Collective, tensors: Sequence[TensorMeta], size: int, group_rank: int
) -> None:
    """Check that the root has a tensor for each rank, and that any other rank has none."""
    expected = size if group_rank == call.root else 0
    if len(tensors) != expected:
        where = "the root" if expected else "a rank that is not the root"
        text = f"requires a list of {expected} tensors on {where}, not {len(tensors)}"
        raise Failure(f"ProcessGroupHCCL::{call.name}: {text}", kind=ValueError)


def _scatter(call: Collective, size: int, group_rank: int) -> Plan:
    output = call.outputs[0]
    _check_buffers(output)
    _check_list_on_root(call, call.inputs, size, group_rank)
    _check_list(call.inputs, output, may_have_gaps=True)
    _require_same_size(all(numel(tensor) == numel(output) for tensor in call.inputs))
    primitive = Primitive("scatter", output.dtype, numel(output), root=call.root)
    return Plan("SCATTER", "scatter", (primitive,))


def _gather(call: Collective, size: int, group_rank: int) -> Plan:
    tensor = call.inputs[0]
    _check_buffers(tensor)
    _check_list_on_root(call, call.outputs, size, group_rank)
    _check_list(call.outputs, tensor)
    primitives = (Primitive("gather", tensor.dtype, root=call.root),)
    receives = tuple(map(numel, call.outputs))
    return Plan("ALLGATHER", "gather", primitives, (numel(tensor),), receives)


def _point_to_point(call: Collective, size: int, group_rank: int) -> Plan:
    """Return the plan of a send, a receive or a batch, with a primitive for each tensor."""
    tensors = (*call.inputs, *call.outputs)
    _require(tensors, "Tensor list must be nonempty")
    _check_buffers(*tensors)
    is_batch = call.name == "batch_isend_irecv"
    primitives = tuple(
        Primitive(
            "send" if position < len(call.inputs) else "recv",
            tensor.dtype,
            numel(tensor),
            root=peer,
            format=tensor.format if is_batch else None,  # a single one is cast to its base format
        )
        for position, (tensor, peer) in enumerate(zip(tensors, call.peers, strict=True))
    )
    if is_batch:
        return Plan("COALESCED", "coalesced", primitives)
    arrow = "->" if call.name == "send" else "<-"
    return Plan(call.name.upper(), f"{call.name} {group_rank}{arrow}{call.peers[0]}", primitives)


_LOWERINGS: dict[str, Callable[[Collective, int, int], Plan]] = {
    "all_reduce": _all_reduce,
    "all_reduce_coalesced": _all_reduce_coalesced,
    "barrier": _barrier,
    "reduce": _reduce,
    "broadcast": _broadcast,
    "all_gather": _all_gather,
    "all_gather_into_tensor": _all_gather_into_tensor,
    "all_gather_into_tensor_coalesced": _all_gather_into_tensor,
    "all_gather_into_tensor_uneven": _all_gather_uneven,
    "reduce_scatter": _reduce_scatter,
    "reduce_scatter_tensor": _reduce_scatter_tensor,
    "reduce_scatter_tensor_coalesced": _reduce_scatter_tensor,
    "reduce_scatter_tensor_uneven": _reduce_scatter_uneven,
    "all_to_all_single": _all_to_all_single,
    "all_to_all": _all_to_all,
    "scatter": _scatter,
    "gather": _gather,
    "send": _point_to_point,
    "recv": _point_to_point,
    "batch_isend_irecv": _point_to_point,
}


def lower(call: Collective, size: int, group_rank: int) -> Plan:
    """Return the plan of one rank's call in a group of `size`, or raise as torch_npu does."""
    if call.name == "all_to_all":
        _require(not call.spans_devices, "tensors must be on the same device")
    if call.name == "reduce_scatter":
        text = "Corresponding input/output tensors to reduce_scatter must all reside on the same"
        _require(not call.spans_devices, f"{text} device")
    _require(not call.spans_devices, "Tensors must be on same NPU device", ErrCode.TYPE)
    return _LOWERINGS[call.name](call, size, group_rank)
