"""HCCL's timers and reports, and the silent-corruption check."""

import asyncio
import json

import pytest
from support import SECOND, error_of, launch_step, one_all_reduce, tracked_model, two_all_reduces

import npu_async as npu

AIV = {"HCCL_OP_EXPANSION_MODE": "AIV"}


async def one_message(rank):
    tensor = rank.device.tensor([1.0])
    await (rank.world.send(tensor, 1) if rank.index == 0 else rank.world.recv(tensor, 0))


@pytest.mark.parametrize(
    ("program", "chip", "env", "seconds"),
    [
        (one_all_reduce, "A2", {}, 1836),
        (one_all_reduce, "A2", AIV, 1091),
        (one_all_reduce, "A3", AIV | {"HCCL_EXEC_TIMEOUT": 0}, 1091),
        (one_all_reduce, "A2", AIV | {"HCCL_EXEC_TIMEOUT": 1500}, 1091),
        (one_all_reduce, "A2", AIV | {"HCCL_EXEC_TIMEOUT": "2.5"}, 2.5),
        (one_all_reduce, "A2", {"HCCL_EXEC_TIMEOUT": "2.5"}, 2),
        (one_message, "A2", AIV, 1836),
        (one_all_reduce, "310P", {"HCCL_EXEC_TIMEOUT": 600}, 544),
    ],
)
async def test_how_long_a_device_waits_for_a_peer(run, program, chip, env, seconds):
    async def again_on_rank_0_alone(rank):
        await program(rank)
        await (program(rank) if rank.index == 0 else asyncio.sleep(2000))

    done = await run(again_on_rank_0_alone, may_fail=True, chip=chip, env=env)
    _, started = done.log.find("work.started", rank=0)
    [failed] = done.log.find("device.error", rank=0)
    assert failed.t_ns - started.t_ns == seconds * SECOND


async def test_explain_names_the_limit_of_the_vector_cores(run):
    done = await run(one_all_reduce, may_fail=True, env=AIV, faults=["hang:rank=1,collective=1"])
    timer = npu.explain(done.log).findings[0].timer
    assert timer.seconds == 1091
    assert "AIV" in timer.name


async def test_the_status_file_is_written_at_its_interval(single, tmp_path):
    env = {
        "TORCH_HCCL_STATUS_SAVE_ENABLE": 1,
        "TORCH_HCCL_STATUS_SAVE_PATH": tmp_path / "status",
        "TORCH_HCCL_STATUS_SAVE_INTERVAL": 30,
    }
    async with single(env=env) as (rank, _):
        await one_all_reduce(rank)
        await asyncio.sleep(29)
        assert not (tmp_path / "status").exists()
        await asyncio.sleep(3)
        [path] = (tmp_path / "status").iterdir()
        assert json.loads(path.read_text())["last_comm_op"][0]["status"] == "end"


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
