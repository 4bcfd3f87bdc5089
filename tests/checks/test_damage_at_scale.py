"""Arithmetic on ranges gives what masks would, also for tensors too large to have masks."""

import dataclasses
import random
import tracemalloc

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_async.checks.contents import Contents
from npu_async.checks.damage import layouts
from npu_async.checks.damage.collectives import spread
from npu_async.checks.damage.flow import DamageFlow, Site
from npu_async.checks.damage.layouts import Layout
from npu_async.checks.damage.messages import Carried
from npu_async.checks.damage.ranges import Ranges
from npu_async.events.base import TensorMeta
from npu_async.events.checks import Hop
from npu_async.events.inputs import Collective
from npu_async.hccl import transfer
from npu_async.hccl.buffers import Buffers
from npu_async.hccl.lowering import lower, numel

aten = torch.ops.aten
FAULT = Hop(0, "uce")
DIMENSIONS = st.lists(st.tuples(st.integers(1, 4), st.sampled_from([0, 1, 2, 3, 4, 8, 12, 16])))
SIDE = 1 << 16
HUGE = SIDE * SIDE


def numbers(ranges):
    return set(ranges.numbers().tolist())


def ranges_of(chosen):
    firsts = numpy.array(sorted(chosen), numpy.int64)
    return Ranges.covering(firsts, firsts + 1)


@pytest.mark.parametrize("limit", [layouts.MAX_RANGES, 2])
@settings(derandomize=True, max_examples=200, deadline=None)
@given(DIMENSIONS.map(lambda dimensions: dimensions[:3]), st.sets(st.integers(0, 63)))
def test_a_layout_is_exact_and_past_its_limit_never_loses_damage(limit, dimensions, chosen):
    sizes, strides = [size for size, _ in dimensions], [stride for _, stride in dimensions]
    places = torch.arange(200).as_strided(sizes, strides).reshape(-1).tolist()
    elements = {element for element in chosen if element < len(places)}
    layout = Layout.merging(sizes, strides)
    is_exact = limit == layouts.MAX_RANGES
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layouts, "MAX_RANGES", limit)
        read = numbers(layout.elements_at(ranges_of(chosen)))
        written = numbers(layout.places_of(ranges_of(elements)))
        cleared = numbers(layout.filled_among(ranges_of(chosen)))
    must_read = {element for element, place in enumerate(places) if place in chosen}
    must_write, may_clear = {places[element] for element in elements}, chosen & set(places)
    assert read >= must_read
    assert written >= must_write
    assert cleared <= may_clear
    if is_exact:
        assert (read, written, cleared) == (must_read, must_write, may_clear)


def call(name, inputs, outputs=(), **fields):
    def metas(lengths):
        return tuple(TensorMeta(block=1, shape=(length,), dtype="uint8") for length in lengths)

    return Collective(op=0, name=name, inputs=metas(inputs), outputs=metas(outputs), **fields)


# Each gives the call of one rank of three.
CALLS = {
    "all_reduce": lambda rank: call("all_reduce", [9]),
    "all_reduce_coalesced": lambda rank: call("all_reduce_coalesced", [4, 7]),
    "reduce": lambda rank: call("reduce", [9], root=1),
    "broadcast": lambda rank: call("broadcast", [9], root=2),
    "padded all_gather": lambda rank: call("all_gather", [5], [5] * 3),
    "uneven all_gather": lambda rank: call("all_gather", [2 + rank], [2, 3, 4]),
    "all_gather_into_tensor": lambda rank: call("all_gather_into_tensor", [4], [12]),
    "coalesced all_gather": lambda rank: call("all_gather_into_tensor_coalesced", [2, 3], [6, 9]),
    "all_gather_v": lambda rank: call(
        "all_gather_into_tensor_uneven", [2 + rank], [9], output_splits=(2, 3, 4)
    ),
    "reduce_scatter of a short list": lambda rank: call("reduce_scatter", [5, 5], [4]),
    "reduce_scatter of a long list": lambda rank: call("reduce_scatter", [5] * 3, [4]),
    "uneven reduce_scatter": lambda rank: call("reduce_scatter", [2, 3, 4], [2 + rank]),
    "reduce_scatter_tensor": lambda rank: call("reduce_scatter_tensor", [12], [4]),
    "scatter": lambda rank: call("scatter", [4] * 3 if rank == 1 else [], [4], root=1),
    "gather": lambda rank: call("gather", [4], [4] * 3 if rank == 1 else [], root=1),
    "all_to_all": lambda rank: call("all_to_all", [1, 2, 3], [1 + rank] * 3),
    "all_to_all_single": lambda rank: call(
        "all_to_all_single",
        [6],
        [3 + 3 * rank],
        input_splits=(1, 2, 3),
        output_splits=(1 + rank,) * 3,
    ),
}


def as_a_maximum(plan):
    primitives = (part._replace(dtype="uint8", reduce_op="max") for part in plan.primitives)
    return dataclasses.replace(plan, primitives=tuple(primitives))


@pytest.mark.parametrize("name", CALLS)
def test_marks_go_through_a_collective_as_its_bytes_do(name):
    calls, draw = [CALLS[name](rank) for rank in range(3)], random.Random(0)
    plans = [lower(own, 3, rank) for rank, own in enumerate(calls)]
    for _ in range(10):
        masks = [
            [
                torch.tensor([draw.random() < 0.2 for _ in range(numel(meta))]).byte()
                for meta in (*own.inputs, *own.outputs)
            ]
            for own in calls
        ]

        def edges(masks=masks):
            return [[Ranges.where(mask.numpy() != 0).edges.tolist() for mask in m] for m in masks]

        marks = [dict(enumerate(Carried(part, (FAULT,)) for part in own)) for own in edges()]
        found = spread(calls, plans, marks, None)
        buffers = [
            Buffers(own.name, mask[: len(own.inputs)], mask[len(own.inputs) :])
            for own, mask in zip(calls, masks, strict=True)
        ]
        transfer.move(list(map(as_a_maximum, plans)), buffers, None)
        assert [[carried.edges for carried in own.values()] for own in found] == edges()


def test_a_collective_of_billions_of_elements_moves_just_the_damaged_ones():
    calls = [call("all_gather_into_tensor", [HUGE], [3 * HUGE])] * 3
    plans = [lower(own, 3, rank) for rank, own in enumerate(calls)]
    stale = Carried([0, 3 * HUGE], (FAULT,))
    found = spread(calls, plans, [{1: stale}, {0: Carried([5, 9], (FAULT,))}, {}], None)
    assert [own[1].edges for own in found] == [[HUGE + 5, HUGE + 9]] * 3


class NoValues(Contents):
    is_by_shapes = True

    def is_known(self, tensor):
        return False

    def is_absent(self, tensor):
        return True


def follow(flow, op, result, *args, **options):
    """Tell the flow of an op that is not run, and return the edges of the result's marks."""
    formals = op._schema.arguments
    arguments = {formal.name: options.get(formal.name, formal.default_value) for formal in formals}
    arguments.update(zip(tuple(arguments), args, strict=False))
    if after := flow.before_op(op, arguments, Site(0, is_on_host=True)):
        after(result)
    return flow.marks.read(result[0] if isinstance(result, list) else result).edges.tolist()


def untouched(*shape):
    """Return a tensor of address space, whose pages cost nothing until they are used."""
    return torch.empty(shape, dtype=torch.uint8)


def test_damage_in_billions_of_elements_stays_exact_and_takes_little_memory():
    flow, flat, half = DamageFlow(NoValues()), untouched(HUGE), HUGE // 2
    first, end = half + 3 * SIDE + 10, half + 3 * SIDE + 12
    matrix, other = flat.view(SIDE, SIDE), untouched(HUGE)
    tracemalloc.start()
    flow.strike(flat[first:end], FAULT, is_shared=True)
    assert follow(flow, aten.add_.Tensor, other, other, flat) == [first, end]
    assert follow(flow, aten.copy_.default, other, other, untouched(HUGE)) == []

    row = SIDE // 2 + 3
    transposed = follow(flow, aten.copy_.default, other, other.view(SIDE, SIDE), matrix.t())
    assert transposed[::2] == [10 * SIDE + row, 11 * SIDE + row]

    halves = [matrix[:, 5:], matrix[:, :5]]
    joined = follow(flow, aten.cat.default, untouched(SIDE, SIDE), halves, 1)
    assert joined == [first - 5, end - 5]
    parts = [untouched(SIDE, 11), untouched(SIDE, SIDE - 11)]
    split = follow(flow, aten.split_with_sizes_copy.default, parts, matrix, [11, SIDE - 11], 1)
    assert split == [row * 11 + 10, row * 11 + 11]
    padded = follow(flow, aten.constant_pad_nd.default, untouched(HUGE + 7), flat, [3, 4])
    assert padded == [first + 3, end + 3]
    repeated = untouched(2, HUGE)
    sums = follow(flow, aten.add.Tensor, repeated, flat, untouched(2, 1))
    assert sums == [first, end, HUGE + first, HUGE + end]

    follow(flow, aten.copy_.default, flat[:half], flat[:half], untouched(half))
    assert flow.way_to(flat) is not None
    follow(flow, aten.zero_.default, matrix[:, 10], matrix[:, 10])
    assert flow.marks.read(flat).edges.tolist() == [first + 1, end]
    assert follow(flow, aten.mul_.Scalar, flat, flat, 0) == []
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16 << 20


def test_a_write_through_numpy_clears_the_damage_of_a_large_host_tensor():
    flow, flat = DamageFlow(), torch.zeros(1 << 21)
    flow.strike(flat[1000:2000], FAULT, is_shared=True)
    flow.strike(flat[-2000:], FAULT, is_shared=True)
    flat.numpy()[:3000] = 1.5
    assert flow.marks.read(flat).edges.tolist() == [len(flat) - 2000, len(flat)]
