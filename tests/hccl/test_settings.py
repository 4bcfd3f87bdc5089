"""HCCL's op retry, its reports, and the silent-corruption check."""

import json

import pytest
from support import SECOND, error_of, launch_step, one_all_reduce, tracked_model, two_all_reduces

RETRY = {"HCCL_OP_RETRY_ENABLE": "L1:1, L2:1"}


@pytest.mark.parametrize(
    ("chip", "seconds", "error"),
    [("A3", 4, None), ("A3", 6, "HCCL OP RETRY FAILED"), ("A2", 4, "HCCS LINK ERROR")],
)
async def test_op_retry_outlasts_a_short_loss_of_a_link(run, chip, seconds, error):
    fault = f"link:rank=1,collective=2,seconds={seconds}"
    done = await run(two_all_reduces, may_fail=True, chip=chip, env=RETRY, faults=[fault])
    if error is None:
        assert done.results == [[2, 4]] * 2
        assert done.log.find("work.ended")[-1].t_ns > 5 * SECOND
    else:
        assert error in str(done.results[1])


async def test_a_timeout_reports_who_was_missing_and_saves_the_status(run, tmp_path):
    env = {
        "HCCL_DESYNC_DEBUG": 1,
        "HCCL_EXEC_TIMEOUT": 0,
        "TORCH_HCCL_STATUS_SAVE_ENABLE": 1,
        "TORCH_HCCL_STATUS_SAVE_PATH": tmp_path / "status",
    }
    faults = ["hang:rank=2,collective=2"]
    done = await run(two_all_reduces, 3, may_fail=True, env=env, timeout=60, faults=faults)
    notes = [notice.text for notice in done.log.find("notice", rank=0)]
    assert any("ALLREDUCE, #2" in text and "desync are: [2]" in text for text in notes)
    [path] = (tmp_path / "status").glob("torch_hccl_status-0_*")  # and the replay has added none
    status = json.loads(path.read_text())
    assert "Watchdog caught" in status["exception_message"]
    assert [(entry["seq"], entry["status"]) for entry in status["last_comm_op"]] == [(2, "start")]


async def test_an_algorithm_for_each_op_is_accepted(run):
    env = {"HCCL_ALGO": "allreduce=level0:NA;level1:ring/allgather=level0:NA;level1:H-D_R"}
    assert (await run(one_all_reduce, env=env)).results == [[2, 4]] * 2


@pytest.mark.parametrize("flips", [False, True])
async def test_the_silent_check_catches_a_large_flip_in_a_gradient(single, flips):
    faults = ["bitflip:rank=0,step=12,target=grad"] if flips else []
    options = {"env": {"NPU_ASD_ENABLE": 2}, "unchecked": ["damage"]}
    caught = []
    for seed in range(24 if flips else 1):
        async with single(*faults, seed=seed, **options) as (rank, _):
            model, optimizer = tracked_model(rank)
            model.bias.data += 100  # a flip can only shrink a gradient below 2
            errors = [await error_of(launch_step(rank, model, optimizer)) for _ in range(12)]
            is_large = max(parameter.grad.abs().max() for parameter in model.parameters()) > 3e5
            assert errors[:-1] == [None] * 11
            assert ("aclnnSilentCheck" in (errors[-1] or "")) == is_large
            caught.append(is_large)
    assert any(caught) == flips
