import json

import forked
import pytest
from support import ROOT, TESTS, command

import npu_async as npu
from npu_async.cli.demo import demo


async def matches_fault_free(specs, tmp_path, repair=True):
    """Run the demo. Return whether it ends with the fault-free weights, and its log."""
    result = await demo(4, 5, list(map(npu.Fault.parse, specs)), tmp_path / "run.jsonl", repair)
    assert npu.replay(tmp_path / "run.jsonl").matches
    assert result.problem is None or result.problem.startswith("Final weights differ")
    return result.problem is None, result.log


@pytest.mark.parametrize(
    "fault",
    [
        "uce:rank=0,step=1,target=param",
        "uce:rank=3,step=6,target=optimizer",
        "uce:rank=2,collective=4,target=grad",
        "ecc:rank=1,op=11,target=param",
        "link:rank=1,collective=3,seconds=0.25",
        "uce:rank=1,step=2,target=param ecc:rank=2,call=stop_device,target=param",
        "uce:rank=1,step=2,target=param kill:rank=0,call=restart_device",
    ],
)
async def test_recovery_ends_with_the_fault_free_weights(fault, tmp_path):
    same, log = await matches_fault_free(fault.split(), tmp_path)
    assert same
    assert {event.rank for event in log.find("rank.recovered")} == {0, 1, 2, 3}


async def test_leaving_out_the_repair_gives_other_weights(tmp_path):
    # In the forward pass, so that no rank is a step ahead: only the damage makes the difference.
    same, _ = await matches_fault_free(["uce:rank=1,op=10,target=param"], tmp_path, repair=False)
    assert not same
    same, _ = await matches_fault_free(["suspect-mem:rank=1,op=10"], tmp_path, repair=False)
    assert same


@pytest.mark.parametrize("victim", [0, 2])
async def test_a_killed_rank_is_respawned_and_rejoins(victim, tmp_path):
    same, log = await matches_fault_free([f"kill:rank={victim},step=4"], tmp_path)
    assert same
    reinits = log.find("call.reinit_process_group")
    assert len(reinits) == 3
    assert all(call.rebuild_link for call in reinits)
    assert [event.attempt for event in log.find("comm.created", rank=victim)] == [0, 1]


@pytest.mark.slow
class TestCommands:
    def test_the_demo_prints_its_story_and_its_log_replays(self, tmp_path):
        done = command("demo", "--log", tmp_path / "demo.jsonl")
        assert done.returncode == 0, done.stderr
        assert done.stderr == ""
        for text in ("on 8 ranks", "0-2,4-7   work.blocked", "work-meta cleared", "bit for bit"):
            assert text in done.stdout
        replayed = forked.command("replay", tmp_path / "demo.jsonl")
        assert replayed.returncode == 0
        assert "derived events match" in replayed.stdout

    def test_the_demo_exits_1_on_wrong_weights(self):
        done = forked.command("demo", "--ranks", 2, "--seed", 3, "--no-repair", "--json")
        result = json.loads(done.stdout)
        assert done.returncode == 1
        assert result["weights_equal"] is False
        stages = ["detection", "stop", "work-meta cleared", "restart", "first good collective"]
        assert [row["stage"] for row in result["latency"]] == stages
        assert [row["ranks"] for row in result["latency"]] == [1, 2, 2, 2, 2]

    def test_the_demo_takes_faults_and_says_when_it_cannot_recover(self, tmp_path):
        (tmp_path / "s.toml").write_text('[[fault]]\nkind = "link"\nrank = 1\ncollective = 2')
        done = forked.command("demo", "--ranks", 2, "--scenario", tmp_path / "s.toml")
        assert done.returncode == 1
        assert "The job failed: there is still a fault after 20 recoveries" in done.stdout

    def test_the_demo_exits_3_if_its_fault_never_fired(self):
        done = forked.command("demo", "--ranks", 2, "--fault", "uce:rank=1,step=999")
        assert done.returncode == 3
        assert "never fired" in done.stderr

    def test_replay_exits_1_and_names_the_event(self, tmp_path):
        lines = (TESTS / "golden" / "uce_recovery.jsonl").read_text().splitlines(keepends=True)
        lines.remove(next(line for line in lines if "workmeta.cleared" in line))
        (tmp_path / "log").write_text("".join(lines))
        done = forked.command("replay", tmp_path / "log", "--json")
        assert done.returncode == 1
        assert "the log lacks workmeta.cleared" in json.loads(done.stdout)["difference"]

    def test_a_cut_log_replays_with_a_warning(self, tmp_path):
        (tmp_path / "log").write_bytes((TESTS / "golden" / "stuck.jsonl").read_bytes()[:-9])
        done = forked.command("replay", tmp_path / "log")
        assert done.returncode == 0
        assert done.stderr.startswith("npu-async: warning: ")

    @pytest.mark.parametrize(
        ("args", "message"),
        [
            (["replay", __file__], "test_demo.py:1: not an npu_async log"),
            (["demo", "--log", "/nonexistent/log"], "cannot write the log /nonexistent/log"),
            (["demo", "--fault", "uce:rank=1"], "fault 'uce:rank=1': say when"),
            (["demo", "--scenario", __file__], "test_demo.py: not valid TOML"),
        ],
    )
    def test_bad_input_gets_one_line_and_exit_2(self, args, message):
        done = forked.command(*args)
        assert done.returncode == 2
        assert done.stdout == ""
        assert done.stderr.count("\n") == 1
        assert message in done.stderr

    def test_the_benchmarks_run(self, tmp_path):
        done = forked.python(ROOT / "benchmarks/run.py", "large", "--json", tmp_path / "rows")
        assert done.returncode == 0, done.stderr
        [row] = json.loads((tmp_path / "rows").read_text())
        assert row["work"] in done.stdout
        assert len(row["ratios"]) == 5
