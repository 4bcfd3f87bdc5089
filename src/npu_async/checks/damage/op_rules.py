"""Which elements of an op's results depend on which elements of its arguments.

An op whose row says nothing of that spreads any damage that it reads over all its results.
"""

import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from npu_async.checks.contents import Contents
from npu_async.checks.damage import moves
from npu_async.checks.damage.layouts import Layout
from npu_async.checks.damage.marks import everything_in
from npu_async.checks.damage.moves import Arguments, MarksOf
from npu_async.checks.damage.ranges import NOTHING, Ranges
from npu_async.ops.calls import tensors_of
from npu_async.ops.row import Row, Spreads
from npu_async.ops.table import row_of, touches_data

# The gradient scaler's arguments hold its decisions, which are not damage.
_OF_THE_SCALER = ("found_inf", "inv_scale", "grad_scale")
_STATISTICS = ("running_mean", "running_var")
_LARGEST_MASK = 1 << 22  # elements


class Rule(NamedTuple):
    """How one overload passes damage on, from its row and its schema."""

    row: Row  # a `_foreach_` op has that of the op which it repeats
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    is_elementwise: bool
    is_by_list: bool  # the n-th result comes from the n-th tensor of each list


class OpCall(NamedTuple):
    """One call of an op, with the marks that its arguments had before it."""

    op: OpOverload
    rule: Rule
    arguments: Arguments
    marks_of: MarksOf
    contents: Contents


class Effect(NamedTuple):
    """What an op has made of the marks, for one tensor that it wrote."""

    result: Tensor
    elements: Ranges
    sources: list[Tensor]


@functools.cache
def rule_for(op: OpOverload) -> Rule | None:
    """Return None for an op that touches no elements."""
    full_name = op.overloadpacket.__name__
    if op.is_view or torch.Tag.inplace_view in op.tags or not touches_data(full_name):
        return None
    row = row_of(full_name.removeprefix("_foreach_"))
    reads, writes = [], []
    for formal in op._schema.arguments:
        is_written = bool(formal.alias_info and formal.alias_info.is_write)
        if is_written and formal.name not in _OF_THE_SCALER:
            writes.append(formal.name)
        is_overwritten = is_written and (formal.is_out or row.overwrites)
        is_passed_on = formal.name not in _OF_THE_SCALER and row.spreads is not Spreads.NOWHERE
        if is_passed_on and not is_overwritten:
            reads.append(formal.name)
    takes_lists = row.spreads in (Spreads.BY_LIST, Spreads.AS_AN_OPTIMIZER)
    is_by_list = takes_lists or full_name.startswith("_foreach_")
    is_elementwise = takes_lists or row.spreads is Spreads.ELEMENTWISE or _is_pointwise(row.op_name)
    return Rule(row, tuple(reads), tuple(writes), is_elementwise, is_by_list)


def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    forms = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in form.tags for form in forms)


def tensors_within(value: object) -> list[Tensor]:
    """Return the tensors in a value, however deep in lists they are."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_within(item)]
    return [value] if isinstance(value, Tensor) else []


def written_by(rule: Rule, arguments: Arguments) -> tuple[str, ...]:
    """Return the arguments that it changes, with the statistics that a batch norm omits."""
    if arguments.get("training") or rule.row.updates_statistics:
        statistics = (name for name in _STATISTICS if name in arguments)
        return tuple(dict.fromkeys((*rule.writes, *statistics)))
    return rule.writes


def effects_of(call: OpCall, results: object) -> Iterator[Effect]:
    """Yield the damage in each tensor that an op wrote."""
    rule, arguments, marks_of = call.rule, call.arguments, call.marks_of
    if _is_skipped(call):
        return
    targets = {name: tensors_of(arguments[name]) for name in written_by(rule, arguments)}
    given = {_storage_of(tensor) for tensor in tensors_within(list(arguments.values()))}
    new = [item for item in tensors_within(results) if _storage_of(item) not in given]
    targets[""] = new
    moved = (
        _moved(call, targets[rule.writes[0]] if rule.writes else new) if rule.row.moves else None
    )
    for target, tensors in targets.items():
        for position, result in enumerate(tensors):
            sources = sources_of(rule, arguments, target, position)
            damaged = [source for source in sources if marks_of(source)]
            is_a_decision = result.dtype is torch.bool and result.numel() == 1
            if not damaged or is_a_decision or _is_zeroed(call, result):
                elements = NOTHING
            elif moved is not None:
                elements = moved[position]
            elif rule.is_elementwise or (rule.row.moves and _is_only_itself(damaged, result)):
                spread = (_broadcast(marks_of(source), source, result) for source in damaged)
                elements = functools.reduce(operator.or_, spread)
            else:
                elements = everything_in(result)
            yield Effect(result, elements, damaged)


def _is_skipped(call: OpCall) -> bool:
    """Return whether it is a fused optimizer's step that the scaler has told to do nothing."""
    if call.rule.row.spreads is not Spreads.AS_AN_OPTIMIZER:
        return False
    found = call.arguments.get("found_inf")
    return found is not None and not call.contents.is_absent(found) and float(found) == 1


def _is_only_itself(damaged: list[Tensor], result: Tensor) -> bool:
    """Return whether an op in place has brought no damage into its tensor from another."""
    return len(damaged) == 1 and damaged[0] is result


def _storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def sources_of(rule: Rule, arguments: Arguments, target: str, position: int) -> list[Tensor]:
    """Return the tensors from which the one at this position of `target` is computed."""
    names = list(rule.reads)
    if target in _STATISTICS:
        names = ["input", target]
    elif arguments.get("training") or arguments.get("train"):
        names = [name for name in names if name not in _STATISTICS]
    elif rule.row.spreads is Spreads.AS_AN_OPTIMIZER and target != "self":
        decays = arguments["weight_decay"] and not rule.row.decouples_decay and target != "grads"
        names = ["grads", target, "self"] if decays else ["grads", target]
    sources = []
    for name in names:
        value = arguments[name]
        is_a_list = rule.is_by_list and isinstance(value, list | tuple)
        sources += tensors_of(value[position : position + 1] if is_a_list else value)
    return sources


def _broadcast(elements: Ranges, source: Tensor, result: Tensor) -> Ranges:
    """Return the elements of the result to which these of the source are broadcast."""
    if source.numel() == result.numel():
        return elements
    if elements.is_all_of(source.numel()) or source.numel() > result.numel():
        return everything_in(result)
    repeated = torch.empty(source.shape, device="meta").expand(result.shape)
    return Layout.of(repeated).elements_at(elements)


def _is_zeroed(call: OpCall, result: Tensor) -> bool:
    """Return whether a sound zero has multiplied the damage away, which it cannot do to a NaN."""
    if not call.rule.row.is_cleared_by_zero:
        return False

    def is_zero(factor: object) -> bool:
        if not isinstance(factor, Tensor):
            return factor == 0
        return not call.marks_of(factor) and call.contents.is_known(factor) and not factor.any()

    factors = (call.arguments.get(name) for name in ("self", "other", "scalar"))
    return any(map(is_zero, factors)) and not (call.contents.is_known(result) and result.any())


def _moved(call: OpCall, results: list[Tensor]) -> list[Ranges] | None:
    """Return where an op that only moves elements has put the damage, if that can be told."""
    rule, arguments = call.rule, call.arguments
    if (placed := moves.placed(rule.row.op_name, arguments, results, call.marks_of)) is not None:
        return placed
    data = (*rule.row.moves, *rule.writes, "value")  # what it fills in may be a tensor too
    indices = tensors_within([arguments[name] for name in rule.reads if name not in data])
    if "reduce" in arguments or any(map(call.marks_of, indices)):
        return None
    tensors = [*tensors_within(list(arguments.values())), *results]
    if max(map(Tensor.numel, tensors)) > _LARGEST_MASK or any(
        map(call.contents.is_absent, tensors)
    ):
        return None
    if not all(map(call.contents.is_known, indices)):
        return None
    return [Ranges.where(mask.ne(0).reshape(-1).numpy()) for mask in _on_masks(call, data)]


def _on_masks(call: OpCall, data: tuple[str, ...]) -> list[Tensor]:
    """Run the op with masks of the damage in place of the arguments named in `data`."""
    op, rule, arguments, marks_of, _ = call

    def mask_of(tensor: Tensor) -> Tensor:
        mask = marks_of(tensor).mask(tensor.numel())
        return torch.from_numpy(mask).view(tensor.shape).float()

    changed: dict[str, Any] = {"alpha": 1}
    for name in data:
        if name in arguments:
            value = arguments[name]
            is_a_number = isinstance(value, int | float | complex)
            changed[name] = 0 if is_a_number else tree_map_only(Tensor, mask_of, value)
    given = {name: changed.get(name, value) for name, value in arguments.items()}
    keywords = [formal.name for formal in op._schema.arguments if formal.kwarg_only]
    positional = [value for name, value in given.items() if name not in keywords]
    results = op(*positional, **{name: given[name] for name in keywords})
    return tensors_of(changed[rule.writes[0]] if rule.writes else results)
