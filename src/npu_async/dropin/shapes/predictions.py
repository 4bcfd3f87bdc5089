"""Says what a call gives by shapes. The native side remembers each answer by the call's shapes."""

import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_map_only

from npu_async.dropin import environment
from npu_async.dropin.native.load import native
from npu_async.dropin.native.values import OpFacts, PredictedTensor, Prediction
from npu_async.dropin.shapes import stand_ins
from npu_async.dropin.shapes.stand_ins import is_absent
from npu_async.dropin.shapes.storages import is_large
from npu_async.ops import kernel
from npu_async.ops.calls import OpCall, op_named
from npu_async.ops.kernel import listed
from npu_async.ops.row import Spreads
from npu_async.ops.rulings import is_a_mask
from npu_async.ops.table import row_of

aten = torch.ops.aten
_MUST_RUN = Prediction(must_run=True)
# An argmax is left out, since by itself it is far more often a metric's than a router's.
_ROUTING_OPS = (aten.topk, aten.sort)
_made_up_choices: set[OpOverload] = set()


class _PerThread(threading.local):
    """Keeps a mode for each thread, since making one reads the source of the whole stack."""

    @functools.cached_property
    def fake_mode(self) -> FakeTensorMode:
        mode = FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True)
        mode.cache_enabled = False
        return mode


_of_this_thread = _PerThread()


def has_made_up_routing() -> bool:
    """Return whether this process has been given stand-ins for the indices of a top-k or a sort."""
    return any(op.overloadpacket in _ROUTING_OPS for op in tuple(_made_up_choices))


def facts_of(op: str, overload: str) -> OpFacts:
    """Return what the native side needs of an op's row."""
    found = op_named(f"{op}.{overload}")
    row = row_of(found.name())
    has_indices = row.indices is not None
    takes_lists = row.spreads in (Spreads.BY_LIST, Spreads.AS_AN_OPTIMIZER)
    return OpFacts(
        overwrites=row.overwrites,
        needs_true_values=_chooses(found) or "info" in _names_of_outputs(found),
        checks_indices=has_indices,
        gathers=has_indices and not found._schema.is_mutable,
        runs_its_steps=found.namespace != "aten" and not _is_opaque(found),
        works_by_list=takes_lists and not found._schema.returns,
        is_worth_repeating=_is_worth_repeating(found),
    )


def _is_worth_repeating(op: OpOverload) -> bool:
    is_known = op.namespace in ("aten", kernel.NAMESPACE)  # Another library's may keep a state.
    is_one_pass = row_of(op.name()).overwrites or torch.Tag.pointwise in op.tags
    return is_known and not is_one_pass and torch.Tag.nondeterministic_seeded not in op.tags


def _is_opaque(op: OpOverload) -> bool:
    return op.namespace == kernel.NAMESPACE and kernel.named(op.name()).is_opaque


def predict(op: str, overload: str, arguments: list[Any]) -> Prediction:
    """Return the shapes and stand-ins of what a call on host tensors writes and returns."""
    call = _call_of(op_named(f"{op}.{overload}"), arguments)
    if call.op is aten._local_scalar_dense.default:
        return Prediction(number=float(not native.stands_for_zero(call.args[0])))
    if call.op is aten.equal.default:
        return Prediction(number=float(call.args[0].shape == call.args[1].shape))
    if _places_known_indices(call):
        return _MUST_RUN
    unmasked = _without_masks(call)
    try:
        written, results = _outputs_of(unmasked)
    except Exception:
        # Either the shapes depend on values, or there is no meta kernel, or the call is wrong. In
        # that case the CPU's kernel raises the error that a job with values would get.
        return _MUST_RUN
    predicted = _with_stand_ins(call, [*written, *results])
    return Prediction(
        written=tuple(predicted[: len(written)]),
        results=tuple(predicted[len(written) :]),
        is_lasting=unmasked is call,
    )


def _call_of(op: OpOverload, arguments: list[Any]) -> OpCall:
    given = list(zip(op._schema.arguments, arguments, strict=True))
    args = tuple(value for formal, value in given if not formal.kwarg_only)
    call = OpCall(op, args, {formal.name: value for formal, value in given if formal.kwarg_only})
    call.restore_scalars()
    return call


def _chooses(op: OpOverload) -> bool:
    """Return whether it says which values are the largest or smallest, as `max(x)` does not."""
    has_a_dimension = any(formal.name == "dim" for formal in op._schema.arguments)
    return row_of(op.name()).chooses and has_a_dimension


def _names_of_outputs(op: OpOverload) -> list[str]:
    """Return the names of its results. Linear algebra reports a bad matrix in one called `info`."""
    return [formal.name for formal in op._schema.returns]


def _places_known_indices(call: OpCall) -> bool:
    """Return whether it puts real integers into integers that have lost their values.

    A router makes its map of tokens so, from zeros that have the shape of unknown scores.
    """
    tensors = [tensor for _, tensor in call.tensors()]
    if row_of(call.op.name()).indices is None or any(t.is_floating_point() for t in tensors):
        return False
    too_large = (is_large(tensor.untyped_storage().nbytes(), tensor.dtype) for tensor in tensors)
    return not any(too_large) and not all(map(is_absent, tensors))


def _without_masks(call: OpCall) -> OpCall:
    """Return a call whose results have the same shapes, but in which no mask's count matters."""
    if call.op is aten.masked_select.default:
        source, mask = call.args
        repeats = torch.broadcast_shapes(source.shape, mask.shape).numel() // max(mask.numel(), 1)
        if mask.dtype is torch.bool:
            return OpCall(aten.new_empty.default, (source, [_count(mask) * repeats]), {})
    if call.op is aten.nonzero.default and is_large(call.args[0].nbytes, torch.float32):
        rows, columns = _count(call.args[0]), call.args[0].dim()
        shape = call.args[0], [rows, columns], [1, max(rows, 1)]
        return OpCall(aten.new_empty_strided.default, shape, {"dtype": torch.long})
    if call.op is aten.index.Tensor and _has_fitting_masks(*call.args):
        source, indices = call.args
        return OpCall(call.op, (source, list(_as_positions(indices))), {})
    return call


def _has_fitting_masks(source: Tensor, indices: list[Tensor | None]) -> bool:
    """Return whether there are masks among the indices, and each has its dimensions' shape."""
    dimension, has_a_mask = 0, False
    for index in indices:
        if index is None or not is_a_mask(index.dtype):
            dimension += 1
            continue
        if index.shape != source.shape[dimension : dimension + index.dim()]:
            return False
        dimension, has_a_mask = dimension + index.dim(), True
    return has_a_mask


def _as_positions(indices: list[Tensor | None]) -> Iterator[Tensor | None]:
    """Yield the indices, with tensors of the shape of its `nonzero` in the place of each mask."""
    for index in indices:
        if index is not None and is_a_mask(index.dtype):
            yield from [torch.empty(_count(index), dtype=torch.long, device="meta")] * index.dim()
        else:
            yield index


def _count(mask: Tensor) -> int:
    if is_absent(mask):
        return 0 if native.stands_for_zero(mask) else mask.numel()
    return int(mask.count_nonzero())


Outputs = list[tuple[int, Tensor | None]]  # each with its position in the schema


def _outputs_of(call: OpCall) -> tuple[Outputs, Outputs]:
    """Run the call on fake tensors, and return those that it has written and those that are new.

    Meta tensors would not do: their kernels describe some results as CUDA has them.
    """
    mode = _of_this_thread.fake_mode
    args, kwargs = tree_map_only(Tensor, functools.partial(_fake, mode), (call.args, call.kwargs))
    if "generator" in kwargs:
        kwargs["generator"] = None
    with mode:
        returned = call.op(*args, **kwargs)
    schema, faked = call.op._schema, OpCall(call.op, tuple(args), kwargs)
    faked_outs = [pair for pair in faked.tensors() if schema.arguments[pair[0]].is_write]
    written: Outputs = list(faked_outs)
    given = [tensor for position, tensor in call.tensors() if schema.arguments[position].is_write]
    if (functional := _functional_form(call.op)) and not any(tensor.numel() for tensor in given):
        # An empty `out=` gets the strides of a new result, which a meta kernel does not give it.
        options = {name: value for name, value in kwargs.items() if name not in _outs_of(call.op)}
        with mode:
            made = listed(functional(*args, **options))
        written = [
            (position, new if (new.shape, new.dtype) == (out.shape, out.dtype) else out)
            for (position, out), new in zip(faked_outs, made, strict=True)
        ]
    results: Outputs = []
    for position, formal in enumerate(schema.returns):
        value = returned if len(schema.returns) == 1 else returned[position]
        if formal.alias_info is None:
            results += [(position, item) for item in listed(value)]
    if not all(item is None or isinstance(item, Tensor) for _, item in results):
        raise NotImplementedError(f"{call.op} returns a number")
    return written, results


def _outs_of(op: OpOverload) -> list[str]:
    return [formal.name for formal in op._schema.arguments if formal.is_out]


@functools.cache
def _functional_form(op: OpOverload) -> OpOverload | None:
    """Return the overload that makes the results whose strides this one gives `out=`, if any."""
    if not _outs_of(op) or row_of(op.name()).copies_to_out:
        return None
    forms = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    alike = (form for form in forms if not _outs_of(form) and _inputs_of(form) == _inputs_of(op))
    return next(alike, None)


def _inputs_of(op: OpOverload) -> list[tuple[str, str]]:
    return [(formal.name, str(formal.type)) for formal in op._schema.arguments if not formal.is_out]


def _fake(mode: FakeTensorMode, tensor: Tensor) -> Tensor:
    meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return FakeTensor(mode, meta, torch.device("cpu"))


def _with_stand_ins(call: OpCall, outputs: Outputs) -> list[PredictedTensor]:
    dtypes = [torch.float32 if tensor is None else tensor.dtype for _, tensor in outputs]
    are_zero = stand_ins.stand_for_zero(call, dtypes)
    predicted = []
    for (position, tensor), is_zero in zip(outputs, are_zero, strict=True):
        if tensor is None:
            predicted.append(PredictedTensor(position))
            continue
        is_the_choice = _chooses(call.op) and position == outputs[-1][0]
        chosen = _choices_for(call, tensor) if is_the_choice else _counts_for(call, tensor)
        shape, strides = tuple(tensor.shape), tensor.stride()
        predicted.append(PredictedTensor(position, tensor.dtype, shape, strides, is_zero, chosen))
    return predicted


def _counts_for(call: OpCall, counts: Tensor) -> Tensor | None:
    """Return the result of counting an absent mask, which agrees with what that mask selects."""
    if call.op.overloadpacket not in (aten.sum, aten.count_nonzero):
        return None
    is_a_count = stand_ins.is_integer(counts.dtype) and is_absent(call.args[0])
    if not is_a_count or not counts.numel() or is_large(counts.nbytes, counts.dtype):
        return None
    return torch.tensor(_count(call.args[0]) // counts.numel())


def _choices_for(call: OpCall, indices: Tensor) -> Tensor | None:
    """Return the indices that an op which chooses is to give, or None if they may all be zero."""
    scores, dim = call.args[0], call.by_name()["dim"]
    if dim is None or not scores.dim() or not indices.numel():
        return None
    _made_up_choices.add(call.op)
    if is_large(indices.nbytes, indices.dtype):
        return None
    shape = list(scores.shape)
    shape[dim] = indices.shape[dim] if indices.dim() == scores.dim() else 1
    chosen = stand_ins.choices(shape, dim, scores.shape[dim], environment.expert_skew())
    return chosen.reshape(indices.shape)
