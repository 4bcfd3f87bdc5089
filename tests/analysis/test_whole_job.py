"""What a plan counts as a step's batch and as the checkpoint, without starting a process."""

import pytest
import torch
from msgspec.structs import replace
from torch import nn

from npu_async.analysis.plan.whole_job import (
    GlobalBatch,
    Member,
    checkpoint_size,
    global_batch,
    members_of,
)
from npu_async.events.base import TensorMeta
from npu_async.events.inputs import Collective
from npu_async.events.training import Batch, GradientSum, SavedState, Training
from npu_async.runtime.stepping.batches import BatchWatch, Entry
from npu_async.runtime.stepping.saved import saved_state
from npu_async.runtime.stepping.traffic import TrafficWatch
from npu_async.settings.fold import Fold

EIGHT = tuple(range(8))
BATCH = Batch(tokens=100, samples=2)


def rank(*sums, trained=8000, updated=8000, batch=BATCH, **fields):
    """Return the report of a rank with bfloat16 weights, and AdamW on master weights."""
    state = SavedState(trained, 2 * trained, 0, 0, updated, 12 * updated)
    return Training(batch, state, sums, **fields)


@pytest.mark.parametrize(
    ("training", "parameters", "has_replica"),
    [
        pytest.param(rank(GradientSum(EIGHT, 8000)), 8000, True, id="replicas"),
        pytest.param(rank(GradientSum(EIGHT, 64_000, True)), 64_000, False, id="all sharded"),
        pytest.param(
            rank(GradientSum(EIGHT, 8000, True), updated=1000), 8000, False, id="scattered state"
        ),
        pytest.param(
            rank(GradientSum(EIGHT, 8000), updated=1000, gathered_elements=8000, gathered_among=8),
            8000,
            False,
            id="sharded state of all-reduced gradients",
        ),
        pytest.param(
            rank(GradientSum(EIGHT, 8000), updated=2000, gathered_elements=8000, gathered_among=4),
            8000,
            True,
            id="two copies of sharded state",
        ),
        pytest.param(
            rank(GradientSum(EIGHT, 2000), GradientSum((0, 4), 6000), exchanges_activations=True),
            2000 + 4 * 6000,
            True,
            id="experts with a replica",
        ),
        pytest.param(
            rank(GradientSum(EIGHT, 2000), exchanges_activations=True),
            2000 + 8 * 6000,
            False,
            id="experts with none",
        ),
    ],
)
def test_each_byte_of_eight_ranks_counts_once(training, parameters, has_replica):
    size = checkpoint_size([Member(training, 8)])
    assert (size.weights, size.optimizer) == (2 * parameters, 12 * parameters)
    assert size.least == size.total
    assert size.has_replica is has_replica
    assert global_batch([Member(training, 8)]) == GlobalBatch(800, 16)


def test_ranks_that_sum_no_gradients_give_no_batch_and_a_range_of_sizes():
    members = [Member(rank(), 8)]
    assert global_batch(members) == GlobalBatch()
    size = checkpoint_size(members)
    assert (size.least, size.total) == (14 * 8000, 8 * 14 * 8000)


def test_weights_that_nothing_marks_as_split_give_a_range():
    training = rank(batch=replace(BATCH, shared_by=EIGHT))
    state = replace(training.state, split_among=8, maybe_unsplit_share=0.5)
    members = [Member(replace(training, state=state), 8)]
    assert global_batch(members) == GlobalBatch(100, 2)
    size = checkpoint_size(members)
    assert (size.least, size.total) == (14 * (4000 + 8 * 4000), 14 * 8 * 8000)


def test_a_ring_has_distinct_tokens_and_no_count_of_samples():
    ring = rank(GradientSum(EIGHT, 8000), stage_peers=(1, 7))
    assert global_batch([Member(ring, 8)]) == GlobalBatch(800, None)


def test_a_stage_cannot_stand_for_other_stages():
    assert members_of({0: rank(stage_peers=(1,)), 127: rank()}, Fold(16, 8)) == []


def counted(model, *calls):
    """Return the second step's tally, if each step runs the model and then these modules."""
    watch = BatchWatch()
    for _ in range(2):
        watch.begin_pass(nn.Module(), model, was_received=False)
        for module, given in calls:
            watch.note_module(module, (given,))
        watch.end_step(optimizer=1)
    return watch.second_step()


def indices(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def test_an_images_positions_and_classes_are_no_tokens():
    given = {"pixels": torch.zeros(4, 3, 8, 8), "labels": indices(4)}
    tally = counted(given, (nn.Embedding(9, 2), indices(1, 9)), (nn.Embedding(9, 2), indices(4)))
    assert (tally.tokens(), tally.samples()) == (0, 4)


def test_a_lookup_after_a_layer_is_not_the_models_input():
    layer = nn.Linear(2, 2), torch.zeros(4, 9, 2)
    assert counted(indices(4, 9), layer, (nn.Embedding(9, 2), indices(4, 9))).tokens() == 0


@pytest.mark.parametrize(("kind", "tokens"), [(torch.clone, 0), (nn.Parameter, 36)])
def test_a_stage_that_has_activations_before_its_lookup_is_not_the_first(kind, tokens):
    watch = BatchWatch()
    watch.begin_pass(nn.Module(), indices(4, 9), was_received=False)
    watch.note_arguments_of_a_stage((kind(torch.zeros(4, 9, 2, requires_grad=True)),))
    watch.note_module(nn.Embedding(9, 2), (indices(4, 9),))
    assert watch.tally.tokens() == tokens


def test_a_model_that_halves_its_tokens_or_has_the_sequence_first_shows_that():
    lookup = nn.Embedding(9, 2), indices(8, 4)
    tally = counted(indices(8, 4), lookup, (nn.Linear(2, 2), torch.zeros(4, 4, 2)))
    assert (tally.tokens(), tally.usual_divisor()) == (32, 2)
    tally = counted(indices(8, 4), lookup, (nn.LSTM(2, 2), torch.zeros(8, 4, 2)))
    assert (tally.tokens(), tally.samples()) == (32, None)


@pytest.mark.parametrize(("takes_turns", "samples"), [(False, 8), (True, None)])
def test_the_batch_is_that_of_the_slowest_optimizers_step(takes_turns, samples):
    watch, model = BatchWatch(), nn.Module()
    for step in range(4):
        watch.begin_pass(model, torch.zeros(4, 2), was_received=False)
        if step % 2 == 0 or not takes_turns:
            watch.end_step(optimizer=1)
        if step % 2:
            watch.end_step(optimizer=2)
    tally = watch.second_step()
    assert (tally and tally.samples()) == samples


@pytest.mark.parametrize(("rows", "shared_by"), [(64, EIGHT), (8 * 64, ())])
def test_only_a_sum_over_the_ranks_own_tokens_shows_a_shared_batch(rows, shared_by):
    traffic = TrafficWatch()
    call = Collective(1, "reduce_scatter_tensor", inputs=(TensorMeta(1, "bfloat16", (rows, 16)),))
    traffic.note_in_forward(call, EIGHT, Entry(0, (2, 32), width=16), has_activations=True)
    traffic.note_in_backward(call, EIGHT, None)
    assert traffic.shared_by == shared_by
    assert traffic.exchanges_activations is not bool(shared_by)
    assert traffic.gradient_sums() == ()


def test_the_state_has_master_weights_and_tied_ones_once_but_no_teacher():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8)).bfloat16()
    model[1].weight = model[0].weight
    model[1].bias.requires_grad = False
    model.register_buffer("kept", torch.zeros(3))
    model.register_buffer("derived", torch.zeros(100), persistent=False)
    master = model[0].weight.detach().float().requires_grad_()
    optimizer = torch.optim.SGD([master], momentum=0.9)
    master.sum().backward()
    optimizer.step()
    state = saved_state([model], [*model.modules(), nn.Linear(99, 99)], [optimizer], ())
    assert state == SavedState(64, 2 * 64, 2 * 8, 4 * 3, 64, 8 * 64)
