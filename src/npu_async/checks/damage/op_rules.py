"""Which elements of an op's results depend on which elements of its arguments.

An op whose row says nothing of that spreads any damage that it reads over all its results.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_async.checks.damage.marks import everything_in
from npu_async.checks.damage.ranges import NOTHING, Ranges
from npu_async.ops.row import Row, Spreads
from npu_async.ops.table import row_of, touches_data

Arguments = Mapping[str, Any]
MarksOf = Callable[[Tensor], Ranges]

# The gradient scaler's arguments hold its decisions, which are not damage.
_OF_THE_SCALER = ("found_inf", "inv_scale", "grad_scale")
_STATISTICS = ("running_mean", "running_var")


class Rule(NamedTuple):
    """How one overload passes damage on, from its row and its schema."""

    row: Row  # a `_foreach_` op has that of the op which it repeats
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    is_elementwise: bool
    is_by_list: bool  # the n-th result comes from the n-th tensor of each list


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


def tensors_of(value: object) -> list[Tensor]:
    """Return the value if it is a tensor, or the tensors in it if it is a list."""
    items = value if isinstance(value, list | tuple) else (value,)
    return [item for item in items if isinstance(item, Tensor)]


def written_by(rule: Rule, arguments: Arguments) -> tuple[str, ...]:
    """Return the arguments that it changes, with the statistics that a batch norm omits."""
    if arguments.get("training") or rule.row.updates_statistics:
        statistics = (name for name in _STATISTICS if name in arguments)
        return tuple(dict.fromkeys((*rule.writes, *statistics)))
    return rule.writes


def effects_of(
    op: OpOverload, rule: Rule, arguments: Arguments, results: object, marks_of: MarksOf
) -> Iterator[Effect]:
    """Yield the damage in each tensor that an op wrote. `marks_of` gives the marks before it."""
    targets = {name: tensors_of(arguments[name]) for name in written_by(rule, arguments)}
    given = {_storage_of(tensor) for tensor in tensors_of(tree_leaves(list(arguments.values())))}
    new = [item for item in tensors_of(tree_leaves(results)) if _storage_of(item) not in given]
    targets[""] = new
    moved = _moved(op, rule, arguments, marks_of) if rule.row.moves else None
    for target, tensors in targets.items():
        for position, result in enumerate(tensors):
            sources = _sources(rule, arguments, target, position)
            damaged = [source for source in sources if marks_of(source)]
            is_a_decision = result.dtype is torch.bool and result.numel() == 1
            if not damaged or is_a_decision or _is_zeroed(rule, arguments, result, marks_of):
                elements = NOTHING
            elif moved is not None:
                elements = Ranges.where(moved[position].ne(0).reshape(-1).numpy())
            elif rule.is_elementwise and not rule.row.moves:
                spread = (_broadcast(marks_of(source), source, result) for source in damaged)
                elements = functools.reduce(Ranges.__or__, spread)
            else:
                elements = everything_in(result)
            yield Effect(result, elements, damaged)


def _storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def _sources(rule: Rule, arguments: Arguments, target: str, position: int) -> list[Tensor]:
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
        tensors = tensors_of(arguments[name])
        is_a_list = rule.is_by_list and isinstance(arguments[name], list | tuple)
        sources += tensors[position : position + 1] if is_a_list else tensors
    return sources


def _broadcast(elements: Ranges, source: Tensor, result: Tensor) -> Ranges:
    """Return the elements of the result to which these of the source are broadcast."""
    if source.numel() == result.numel():
        return elements
    if elements.is_all_of(source.numel()) or source.numel() > result.numel():
        return everything_in(result)
    mask = elements.mask(source.numel()).reshape(tuple(source.shape))
    return Ranges.where(numpy.broadcast_to(mask, tuple(result.shape)).ravel())


def _is_zeroed(rule: Rule, arguments: Arguments, result: Tensor, marks_of: MarksOf) -> bool:
    """Return whether a sound zero has multiplied the damage away, which it cannot do to a NaN."""
    if not rule.row.is_cleared_by_zero or result.any():
        return False
    factors = (arguments.get(name) for name in ("self", "other", "scalar"))
    return any(
        not marks_of(factor) and not factor.any() if isinstance(factor, Tensor) else factor == 0
        for factor in factors
    )


def _moved(
    op: OpOverload, rule: Rule, arguments: Arguments, marks_of: MarksOf
) -> list[Tensor] | None:
    """Run the op on masks in the place of its data. Return None if an index is damaged."""
    data = (*rule.row.moves, *rule.writes, "value")  # what it fills in may be a tensor too
    indices = (arguments[name] for name in rule.reads if name not in data)
    if "reduce" in arguments or any(map(marks_of, tensors_of(tree_leaves(list(indices))))):
        return None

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
