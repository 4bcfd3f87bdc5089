import asyncio
import json

import culprits
import pytest
from culprits import explained, pipeline
from support import TESTS, command, error_of, mode, one_all_reduce, tracked_model

import npu_async as npu

GOLDEN = {
    "async_error_blocking_wait": ("link-fault", (1,), False),
    "connect_timeout": ("late", (1,), False),
    "hang_then_watchdog": ("device-fault", (1,), False),
    "kill_and_respawn": ("dead", (2,), True),
    "link_then_device_timeout": ("link-fault", (0, 1), False),
    "uce_recovery": ("device-fault", (1,), True),
}


@pytest.mark.parametrize("name", GOLDEN)
def test_stored_logs(name, tmp_path):
    (path := tmp_path / "log").write_bytes((TESTS / f"golden/{name}.jsonl").read_bytes())
    found = explained(path)
    assert (found.verdict, found.culprits, found.recovered) == GOLDEN[name]


def test_it_names_the_rank_of_a_random_fault(tmp_path):
    missed = culprits.misses(range(5 * len(culprits.KINDS)), tmp_path)
    assert [line for lines in missed.values() for line in lines] == []


async def test_a_hung_stream_is_not_taken_for_a_pair_that_is_connecting(run):
    done = await run(pipeline, 6, may_fail=True, faults=["hang:rank=2,collective=3"])
    found = npu.explain(done.log)
    assert found.verdict == "device-fault"
    assert found.culprits == (2,)


async def test_a_cycle_through_two_groups_is_a_deadlock(run):
    async def program(rank):
        tensor, other = rank.device.zeros(2), rank.new_group([0, 1])
        for group in (rank.world, other):
            await group.all_reduce(tensor)
        await (rank.world, other)[rank.index].all_reduce(tensor)

    found = npu.explain((await run(program, may_fail=True)).log)
    assert found.verdict == "deadlock"
    assert found.culprits == (0, 1)
    assert found.findings[0].timer.setting == "HCCL_EXEC_TIMEOUT"


async def test_a_ring_that_has_yet_to_connect_is_a_deadlock_too(run):
    async def program(rank):
        await rank.world.recv(rank.device.zeros(2), (rank.index - 1) % 3)

    found = npu.explain((await run(program, 3, may_fail=True)).log)
    assert found.verdict == "deadlock"
    assert found.culprits == (0, 1, 2)


async def test_the_odd_one_out_is_the_culprit_of_a_mismatch(run):
    async def program(rank):
        await rank.world.all_reduce(rank.device.zeros(*[(2,), (1, 2), (3,), (2, 1)][rank.index]))

    [finding] = npu.explain((await run(program, 4, may_fail=True)).log).findings
    assert finding.verdict == "mismatch"
    assert finding.culprits == [2]
    assert finding.group == "0"
    assert finding.sequence_number == 1
    assert "rank 2: all_reduce(float32[3], op=sum)" in str(finding.details)


async def test_an_exception_is_the_cause_and_not_its_peers_timeouts(run):
    async def program(rank):
        await one_all_reduce(rank)
        if rank.index == 1:
            raise KeyError("label")
        await one_all_reduce(rank)

    [finding] = npu.explain((await run(program, 3, may_fail=True)).log).findings
    assert finding.verdict == "error"
    assert finding.culprits == [1]
    assert "KeyError" in finding.summary
    assert "test_explain.py:" in finding.sources[0]


async def test_neither_a_handled_error_nor_a_busy_group_hides_the_late_rank(run):
    async def program(rank):
        pair = rank.new_group([rank.index & 2, rank.index | 1], name=f"pair {rank.index // 2}")
        await pair.barrier()
        if rank.index == 1:
            with pytest.raises(RuntimeError, match="out of memory"):
                rank.device.empty(1 << 40)
        for seconds in ([2000], [0], [100] * 50, [100] * 50)[rank.index]:
            await asyncio.sleep(seconds)
            await pair.barrier()

    found = npu.explain((await run(program, 4, may_fail=True)).log)
    assert found.verdict == "late"
    assert found.culprits == (0,)
    assert "rank 1: ran out of device memory" in found.notes


def test_a_hang_shows_before_any_timer_has_fired():
    log = npu.read_log(TESTS / "golden/hang_then_watchdog.jsonl")
    found = npu.explain(log[: log.find("watchdog.timeout")[0].seq])
    assert found.culprits == (1,)
    assert found.recovered is False
    assert "the log has no end" in found.notes[-1]


STEPS = {
    "stop": lambda rank: rank.stop_device(),
    "check": lambda rank: rank.check_uce_in_memory(),
    "reinit": lambda rank: rank.reinit_process_group(rebuild_link=False),
    "restart": lambda rank: rank.restart_device(),
}


@pytest.mark.parametrize(
    ("steps", "advice"),
    [
        ("stop check reinit restart", None),
        ("", "stop_device was never called"),
        ("restart", "restart_device came without stop_device"),
        ("stop check reinit", "was not followed by restart_device"),
        ("stop check restart", "with no reinit_process_group"),
        ("check stop reinit restart", "came before stop_device"),
        ("stop reinit restart check", "came after restart_device"),
        ("stop reinit restart", "came without check_uce_in_memory"),
    ],
)
async def test_recovery_steps_that_are_left_out_or_misordered(cluster, steps, advice):
    faults = ["uce:rank=1,collective=2,target=param"]
    async with cluster(2, faults=faults, env=mode(0), unchecked=["damage"]) as opened:
        kept = list(map(tracked_model, opened.ranks))
        await opened.run(one_all_reduce)
        assert "UCE ERROR" in await error_of(one_all_reduce(opened.ranks[1]))
        for step in steps.split():
            await asyncio.gather(*(error_of(STEPS[step](rank)) for rank in opened.ranks))
        await opened.run(one_all_reduce, return_exceptions=True)
        del kept
    found = npu.explain(opened.log)
    assert found.culprits == (1,)
    if advice is None:
        assert found.advice == ()
        assert found.recovered is True
    else:
        assert any(advice in line for line in found.advice), found.advice


@pytest.mark.slow
def test_the_command(tmp_path):
    log = TESTS / "golden/uce_recovery.jsonl"
    fields = json.loads(command("explain", "--json", log).stdout)
    assert fields["verdict"] == "device-fault"
    assert fields["culprits"] == [1]
    assert fields["recovered"] is True
    assert command("explain", log).stdout == f"{npu.explain(log)}\n"
    (tmp_path / "notes").write_text("no log\n")
    done = command("explain", tmp_path / "notes")
    assert done.returncode == 2
    assert done.stdout == ""
    assert done.stderr.count("\n") == 1


async def test_every_late_rank_is_named_although_the_error_has_room_for_eight(run):
    async def program(rank):
        if rank.index >= 4:
            await asyncio.sleep(1000)
        else:
            await rank.world.barrier()

    log = (await run(program, ranks=16, may_fail=True)).log
    first = log.find("host.raised")[0]
    assert first.reason == "connect-timeout"
    assert first.absent == tuple(range(4, 16))
    assert "and more did not arrive" in first.error
    explanation = npu.explain(log)
    assert explanation.culprits == tuple(range(4, 16))
    assert "ranks 4-15" in explanation.findings[0].summary


def test_a_log_without_those_fields_is_explained_as_one_with_them():
    old, new = (TESTS / folder / "connect_timeout.jsonl" for folder in ("released", "golden"))
    assert '"reason":"connect-timeout"' not in old.read_text()
    assert npu.read_log(old).find("host.raised")[0].reason == "connect-timeout"
    found, expected = (npu.explain(npu.read_log(path)).findings[0] for path in (old, new))
    assert found.culprits == [1]
    assert found.timer == expected.timer
    assert expected.summary.startswith(found.summary)  # the newer log also has source lines


def test_the_steps_after_a_hang_are_timed_from_its_detection():
    explanation = npu.explain(TESTS / "golden/hang_then_watchdog.jsonl")
    [finding] = explanation.findings
    lines = [line.strip() for line in finding.lines(short=False)]
    steps = lines[lines.index("it showed after 31.0 s, and from then on:") + 1 :]
    assert steps[0].startswith("+    0.000 ms")
    assert len(steps) == len(finding.chain)
    assert min(finding.chain[0].latency_ns.values()) > 30e9
