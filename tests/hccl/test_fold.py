"""Which ranks of a large job are real, and from which the others are played."""

import pytest
import torch

from npu_async import InputError
from npu_async.dropin.job.likeness import Difference, Likeness
from npu_async.events import inputs
from npu_async.events.base import TensorMeta
from npu_async.events.ranks import ranks_in
from npu_async.hccl.played import played_inputs
from npu_async.settings.fold import Fold, Messages

LARGE = Fold(128, 8)
WORLD = range(1024)


def after_a_send(fold, group, rank, target):
    return fold.with_messages(Messages(group, rank, [target], [], []))


def test_the_first_the_last_and_the_faulty_ranks_are_real():
    assert LARGE.real == (0, 1023)
    assert Fold(128, 8, faulty=(517,)).real == (0, 517, 1023)


def test_no_rank_is_played_from_a_faulty_one_while_a_healthy_one_is_there():
    fold = Fold(2, 4, faulty=(0,))
    assert fold.models_in(range(8)) == (0, 7, 7, 7, 7, 7, 7, 7)
    assert fold.models_in(range(4)) == (0, 0, 0, 0)


def test_a_pipelines_group_becomes_real_at_its_first_message():
    fold = after_a_send(LARGE, range(0, 1024, 256), 0, 256)
    assert fold.real == (0, 1, 256, 512, 768, 1023), "rank 1 shows what only rank 0 does"
    assert fold.played_from(512) == tuple(range(512, 768))
    assert after_a_send(fold, range(255, 1024, 256), 1023, 767) is fold


def test_a_faulty_rank_brings_its_pipeline():
    fold = after_a_send(Fold(128, 8, faulty=(300,)), range(0, 1024, 256), 0, 256)
    assert fold.real == (0, 44, 256, 300, 512, 556, 768, 812, 1023)


@pytest.mark.parametrize(("stride", "stages"), [(1, 3), (4, 6), (8, 12)])
def test_a_pipeline_in_the_worlds_group_grows_to_its_true_length(stride, stages):
    fold = Fold(12, 8)
    for stage in range(stages - 1):
        fold = after_a_send(fold, range(96), stage * stride, (stage + 1) * stride)
    chain = list(filter(fold.has_real_chain, range(96)))
    assert chain == list(range(0, stages * stride, stride))


def test_a_pipeline_of_pair_groups_grows_too():
    fold = Fold(2, 8)
    for stage in range(3):
        pair = (4 * stage, 4 * stage + 4)
        fold = after_a_send(fold, pair, *pair)
    assert fold.real == (0, 1, 4, 8, 12, 15)


def test_a_pipeline_is_run_in_place_of_a_ring_whichever_comes_first():
    ring = Messages(range(8), 0, [1], [7], [])
    stages = Messages(range(0, 1024, 64), 0, [64], [], [])
    ring_first = LARGE.with_messages(ring).with_messages(stages).with_messages(ring)
    assert ring_first.real == LARGE.with_messages(stages).with_messages(ring).real
    assert all(map(ring_first.is_real, stages.group))


def test_a_group_with_one_real_rank_gets_a_partner():
    fold = Fold(2, 8, faulty=(6,))
    assert fold.with_partners([range(16), (6,)]) is fold
    assert fold.with_partners([(2, 6, 10, 14)]).real == (0, 2, 6, 15)


def test_a_ring_within_each_stage_multiplies_the_chain():
    fold = LARGE.with_messages(Messages(range(0, 4, 2), 0, [2], [2], []))
    assert after_a_send(fold, (0, 512), 0, 512).real == (0, 1, 2, 512, 514, 1023)


def test_a_long_ring_stays_played():
    assert LARGE.with_messages(Messages(WORLD, 0, [1], [1023], [])) is LARGE
    assert after_a_send(LARGE, range(0, 1024, 2), 0, 2) is LARGE


def test_a_rank_that_receives_integers_gets_its_own_chain():
    fold = after_a_send(LARGE, (0, 512), 0, 512)
    assert fold.with_messages(Messages((511, 1023), 1023, [], [511], [511])).is_real(511)


def test_a_job_whose_every_rank_is_a_source_is_refused():
    fold = LARGE
    for rank in range(1, 17):
        fold = fold.with_source(rank)
    with pytest.raises(InputError, match="more than 16 ranks that differ"):
        fold.with_source(17)


def test_a_rank_in_groups_of_its_own_sizes_becomes_real():
    tensor_parallel = [range(first, first + 8) for first in range(0, 1024, 8)]
    assert LARGE.with_groups(tensor_parallel) is LARGE
    assert LARGE.with_groups([*tensor_parallel, range(512, 516)]).real == (0, 512, 1023)


def test_a_played_rank_gives_its_own_number_only_where_the_real_ones_do():
    real = {0: torch.tensor([0, 1, 9, 5]), 3: torch.tensor([3, 4, 9, 8])}
    given = [tensor.tolist() for tensor in played_inputs(Fold(1, 4), range(4), real)]
    assert given == [[0, 1, 9, 5], [1, 2, 9, 5], [2, 3, 9, 5], [3, 4, 9, 8]]


def test_a_flag_of_the_second_rank_is_not_taken_for_its_number():
    real = {0: torch.tensor(0), 1: torch.tensor(1)}
    assert sum(played_inputs(Fold(2, 4, faulty=(1,)), range(4), real)) == 1


def test_ranks_are_read_as_they_are_written():
    assert ranks_in(" 3, 8-10", 16) == (3, 8, 9, 10)
    assert ranks_in("all", 2) == (0, 1)


@pytest.mark.parametrize("text", ["", "3-1", "-1", "1,,2", "some", "16", "9" * 5000])
def test_bad_ranks_are_refused(text):
    with pytest.raises(InputError, match=r"ranks are written as|no rank 16"):
        ranks_in(text, 16)


def differences(last_ranks_shapes):
    """Return what is found when rank 0 reduces two tensors of 4 elements in a step."""
    likeness, found = Likeness(Fold(1, 4)), []
    for rank, group, shapes in ((0, (0, 1), [(4,), (4,)]), (3, (2, 3), last_ranks_shapes)):
        tensors = [(TensorMeta(1, "float32", shape),) for shape in shapes]
        for event in (
            inputs.NewGroup(group, 1, rank=rank, group="own"),
            *(inputs.Collective(1, "all_reduce", own, rank=rank, group="own") for own in tensors),
            inputs.LaunchCall(2, inputs.STEP, (), 0, rank=rank),
        ):
            found += likeness.see(event)
    return found


def test_ranks_that_share_no_group_are_compared_by_their_calls():
    assert differences([(4,), (4,)]) == []
    assert differences([(4,), (5,)]) == [Difference(0, 3, ((0, 1), (2, 3)))]
    assert differences([(4,)]) == [Difference(0, 3, ((0, 1), (2, 3)))]


def test_a_group_in_which_faults_leave_one_healthy_real_rank_gets_a_second():
    world = range(16)
    assert Fold(2, 8, faulty=(15,)).with_two_healthy(world).healthy_in(world) == (0, 1)
    fold = Fold(2, 8, faulty=(5,))
    assert fold.with_two_healthy(world) is fold
    assert fold.with_two_healthy(range(8, 16)) is fold, "no fault has left it with one"
