import pytest
import scenarios
from support import SECOND, TESTS, names, python

import npu_async as npu


def golden(name):
    return npu.read_log(TESTS / "golden" / f"{name}.jsonl")


def repeatable(log):
    """Return a log's events without wall times, or source lines, which move with every edit."""
    return [event.to_dict(wall=False) | {"source": None} for event in log]


@pytest.mark.parametrize("name", scenarios.GOLDEN)
async def test_the_scenario_gives_its_golden_log_and_the_log_replays(name, tmp_path, request):
    path = TESTS / "golden" / f"{name}.jsonl"
    fresh = path if request.config.getoption("--update-golden") else tmp_path / "run.jsonl"
    before = path.read_bytes() if path.exists() else None
    expected = before and repeatable(golden(name))
    await scenarios.GOLDEN[name](fresh)
    if fresh is path and repeatable(golden(name)) == expected:
        path.write_bytes(before)  # an update rewrites only the logs that have changed
    assert repeatable(npu.read_log(fresh)) == repeatable(golden(name))
    result = npu.replay(path)
    assert result.difference is None
    assert result.events == len(golden(name)) > result.inputs > 0


@pytest.mark.slow
def test_the_same_seed_gives_the_same_log_in_any_process(tmp_path):
    runs = []
    for hash_seed, gc_threshold in [(1, 700), (2, 0), (3, 20)]:
        folder = tmp_path / str(hash_seed)
        folder.mkdir()
        done = python(TESTS / "scenarios.py", folder, gc_threshold, PYTHONHASHSEED=str(hash_seed))
        assert done.returncode == 0, done.stderr
        runs.append(
            {name: repeatable(npu.read_log(folder / f"{name}.jsonl")) for name in scenarios.ALL}
        )
    assert runs[0] == runs[1] == runs[2]
    assert all(runs[0][name] == repeatable(golden(name)) for name in scenarios.GOLDEN)


def test_clearing_the_work_list_drops_pending_works_in_mode_1():
    log = golden("uce_recovery")
    assert log[0].settings.env == {}
    for rank in range(3):
        [cleared] = log.find("workmeta.cleared", rank=rank)
        unfinished = [e.op for e in log.find("work.ended", rank=rank) if e.state != "completed"]
        assert list(cleared.pending) == unfinished
        assert len(unfinished) == 2
        [recovered] = log.find("rank.recovered", rank=rank)
        assert {"fault.injected", "device.stopped", "device.restarted"} <= set(
            names(log.chain(recovered))
        )
    assert not log.find("watchdog.timeout", "rank.died")


@pytest.mark.parametrize(
    ("name", "seen_by"),
    [
        ("mode_0", ["hccl", "host"]),
        ("mode_1", ["hccl", "watchdog"]),
        ("mode_2", ["hccl", "watchdog", "watchdog", "host"]),
        ("mode_3", ["hccl", "watchdog"]),
        ("blocking_wait", ["hccl", "wait", "wait", "host"]),
    ],
)
def test_who_sees_an_async_error_and_when(name, seen_by):
    log = golden(f"async_error_{name}")
    arose, first_poll, *_ = errors = log.find("comm.async_error")
    assert [(event.seen_by, event.rank, event.code) for event in errors] == [
        (by, 1, 21) for by in seen_by
    ]
    assert first_poll.cause == arose.seq
    if first_poll.seen_by == "watchdog":
        assert first_poll.latency_ns == SECOND - arose.t_ns
    elif first_poll.seen_by == "wait":
        assert first_poll.latency_ns <= SECOND // 1000
    if name in ("mode_1", "mode_3"):
        assert [(e.rank, e.cause) for e in log.find("rank.died")] == [(1, first_poll.seq)]
    else:
        [resumed] = log.find("comm.resumed", rank=1)
        assert resumed.async_error == 21
        assert errors[-1].seq > resumed.seq
