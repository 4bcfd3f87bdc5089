import json
import pickle

import forked
import pytest
import torch
from support import SECOND, error_of, mode, one_all_reduce
from torch.distributed import DistBackendError

import npu_async as npu

RECORDING = {"TORCH_HCCL_TRACE_BUFFER_SIZE": 100}


def dumping(folder):
    """Return the variables that make each rank dump its recorder into the folder at a timeout."""
    return {
        **RECORDING,
        "TORCH_HCCL_ENABLE_MONITORING": 1,
        "TORCH_HCCL_DUMP_ON_TIMEOUT": 1,
        "TORCH_HCCL_DEBUG_INFO_TEMP_FILE": folder / "trace_",
    }


async def rank_1_skips_one(rank):
    await one_all_reduce(rank)
    if rank.index != 1:
        await one_all_reduce(rank)


async def test_entries_have_upstreams_layout(cluster):
    async def my_program(rank):
        await rank.world.barrier()
        await rank.world.all_gather([rank.device.zeros(3) for _ in range(2)], rank.device.zeros(3))
        await rank.world.all_reduce_coalesced([rank.device.zeros(1)])
        if rank.index == 0:
            rank.world.broadcast(rank.device.zeros(2, dtype=torch.bfloat16), 0)
        options = ({}, {"as_json": True}, {"only_active": True}, {"include_collectives": False})
        return [rank.dump_trace(**option) for option in options]

    async with cluster(2, env={"TORCH_HCCL_TRACE_BUFFER_SIZE": 2}) as job:
        with pytest.warns(UserWarning, match="missed a device error:\n  rank 0: .*507048"):
            whole, as_json, active, bare = (await job.run(my_program))[0]
    trace = pickle.loads(whole)
    assert trace["version"] == "2.4"
    assert trace["pg_config"] == {
        "group_name_0": {"name": "group_name_0", "desc": "", "ranks": "[0, 1]"}
    }
    assert trace["pg_status"]["0"]["last_enqueued_collective"] == 4
    gathered, pending = trace["entries"]
    assert gathered["input_sizes"] == [[128]]
    assert gathered["output_sizes"] == [[2, 128]]
    assert gathered["state"] == "completed"
    assert gathered["retired"] is False
    assert gathered["timeout_ms"] == 3_636_000
    assert pending["record_id"] == 2
    assert pending["collective_seq_id"] == 4
    assert pending["state"] == "scheduled"
    assert pending["profiling_name"] == "hccl:broadcast"
    assert pending["input_dtypes"] == ["BFloat16"]
    assert pending["frames"][0]["name"] == "my_program"
    assert pickle.loads(active)["entries"] == [pending]
    assert "entries" not in pickle.loads(bare)
    flat = json.loads(as_json)
    assert flat["pg_status"]["0"]["last_completed_collective"] == "-1"
    assert flat["entries"][1]["time_discovered_completed_ns"] == 0
    assert "frames" not in flat["entries"][1]


async def test_every_rank_dumps_a_minute_before_the_device_times_out(run, tmp_path):
    done = await run(rank_1_skips_one, 3, env=dumping(tmp_path), may_fail=True)
    assert sorted(path.name for path in tmp_path.glob("trace_*")) == [
        "trace_0",
        "trace_1",
        "trace_2",
    ]
    assert [round(event.t_ns / SECOND) for event in done.log.find("dump.written")] == [1778] * 3
    assert pickle.loads((tmp_path / "trace_1").read_bytes())["entries"][0]["retired"]


async def test_after_a_timeout_the_watchdog_waits_for_the_dump_before_it_kills(run, tmp_path):
    done = await run(rank_1_skips_one, env=dumping(tmp_path), timeout=10, may_fail=True)
    stages = done.log.find("watchdog.timeout", "dump.written", "rank.died", rank=0)
    assert [round(event.t_ns / SECOND) for event in stages] == [11, 12, 611]


@pytest.mark.parametrize("missing", ["TRACE_BUFFER_SIZE", "ENABLE_MONITORING", "DUMP_ON_TIMEOUT"])
async def test_a_dump_needs_all_three_variables(run, tmp_path, missing):
    await run(
        rank_1_skips_one, env={**dumping(tmp_path), f"TORCH_HCCL_{missing}": 0}, may_fail=True
    )
    assert not list(tmp_path.glob("trace_*"))


async def test_a_writer_can_be_registered_once_and_a_failing_one_only_logs(cluster, tmp_path):
    class Keep(npu.DebugInfoWriter):
        def write(self, trace):
            kept.append(pickle.loads(trace))

    kept = []
    async with cluster(2, env={**dumping(tmp_path / "absent"), **mode(2)}) as job:
        job.ranks[0].register_debug_writer(Keep())
        await job.run(lambda rank: error_of(rank_1_skips_one(rank)))
        for rank in job.ranks:  # rank 1's default writer has registered itself by now
            with pytest.raises(DistBackendError, match="debugInfoWriter already registered"):
                rank.register_debug_writer(Keep())
    assert [len(trace["entries"]) for trace in kept] == [2]
    assert "FileNotFoundError" in job.log.find("dump.written", rank=1)[0].wall_error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "finding"), [("skips", "missing ranks: {1}"), ("size", "SIZE_OR_SYNTAX_MISMATCH")]
)
@pytest.mark.skipif(torch.__version__ < "2.13", reason="older fr_trace has no hccl backend")
async def test_pytorchs_analyser_reads_the_dumps_and_finds_the_bug(run, tmp_path, bug, finding):
    async def program(rank):
        world, zeros = rank.world, rank.device.zeros
        await world.barrier()
        await world.broadcast(zeros(2), 0)
        await world.all_gather([zeros(2) for _ in range(3)], zeros(2))
        await world.all_gather_into_tensor(zeros(6), zeros(2))
        await world.reduce_scatter_tensor(zeros(2), zeros(6))
        await world.reduce_scatter(zeros(2), [zeros(2) for _ in range(3)])
        await world.all_to_all_single(zeros(3), zeros(3))
        await world.gather(zeros(2), None if rank.index else [zeros(2) for _ in range(3)])
        await world.scatter(zeros(2), None if rank.index else [zeros(2) for _ in range(3)])
        if rank.index != 1 or bug == "size":
            await world.all_reduce(zeros(5 if rank.index == 1 else 4))

    (tmp_path / "dumps").mkdir()
    await run(program, 3, env=dumping(tmp_path / "dumps"), may_fail=True)
    analysed = forked.python("-m", "torch.distributed.flight_recorder.fr_trace", tmp_path / "dumps")
    report = analysed.stdout + analysed.stderr
    assert analysed.returncode == 0, report
    assert finding in report
    assert report.count("sequence number: ") == 1
    assert "sequence number: 10" in report
