"""Jobs in which a few processes stand for all ranks."""

import json

import pytest
from jobs import case, faults, replayed, run_forked
from support import ROOT

pytestmark = pytest.mark.slow
BY_SHAPES = ("run", "--shapes-only", "--json", "--timeout", 200)


def finished(path, *words, status=0):
    """Run a command, and return its JSON and its log, which has to replay."""
    code, out, err = run_forked((*words[:1], "--log", path, *words[1:]))
    assert code == status, f"{out}\n{err}"
    return json.loads(out.splitlines()[-1]), replayed(path)


def collectives_of(log, rank):
    calls = log.find("call.collective", rank=rank)
    return [
        (call.name, call.group, call.peers, [tensor.shape for tensor in call.inputs + call.outputs])
        for call in calls
    ]


def test_small_collectives_give_a_thousand_ranks_values(tmp_path):
    size = "--nproc", 8, "--nnodes", 128
    ran, log = finished(tmp_path / "log", *BY_SHAPES, *size, *case("layouts", "values"))
    assert ran["world_size"] == 1024
    assert ran["real_ranks"] == [0, 5, 1023], "rank 5 broadcasts an object"
    assert ran["verdict"] == "ok"
    assert {notice.text.partition(",")[0] for notice in log.find("notice")} == {
        "its messages go to too many ranks to run them all"
    }


@pytest.mark.parametrize("kind", ["slow", "slow-link"])
def test_a_slowed_job_replays_with_a_group_that_has_one_real_rank(tmp_path, kind):
    options = "--nproc", 8, "--nnodes", 2, *faults(f"{kind}:rank=3,factor=2")
    ran, _ = finished(tmp_path / "log", *BY_SHAPES, *options, *case("layouts", "pairs"))
    assert ran["verdict"] == "ok"


def test_a_mismatch_is_found_in_a_group_that_had_one_real_rank(tmp_path):
    size = "--nproc", 8, "--nnodes", 8
    ran, _ = finished(tmp_path / "log", *BY_SHAPES, *size, *case("layouts", "odd_ones"), status=1)
    assert ran["verdict"] == "mismatch"
    assert 63 in ran["culprits"]
    assert 20 in ran["real_ranks"], "it is in a group that the others are not in"


@pytest.mark.parametrize(
    ("layout", "real"),
    [
        ("data", [0, 15]),
        ("tensor", [0, 12, 15]),
        ("pipeline", [0, 1, 4, 8, 12, 15]),
        ("context", [0, 1, 2, 3, 4, 15]),
        ("expert", [0, 15]),
    ],
)
def test_a_folded_job_has_the_figures_of_one_with_every_rank_real(tmp_path, layout, real):
    plan = "plan", "--json", "--timeout", 200, "--nproc", 8, "--nnodes", 2
    folded, few = finished(tmp_path / "few", *plan, *case("layouts", layout))
    whole, every = finished(tmp_path / "all", *plan, "--real-ranks=all", *case("layouts", layout))
    assert folded["real_ranks"] == real
    assert len(whole["ranks"]) == 16
    assert folded["ranks"] == [whole["ranks"][rank] for rank in real]
    assert folded["needed"] == whole["needed"]
    for rank in real:
        assert collectives_of(few, rank) == collectives_of(every, rank)
    assert whole["step_seconds"] > 0
    assert folded["step_seconds"] == pytest.approx(whole["step_seconds"], rel=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("run --nproc 2 --nnodes 2", "need --shapes-only"),
        ("plan --nnodes 2", "--nnodes needs --nproc"),
        ("plan --nproc 8 --nnodes 4096", "limit of 16384 ranks"),
        ("plan --nproc 8 --nnodes 2 --real-ranks 16", "no rank 16 among ranks 0 to 15"),
        ("plan --nproc 8 --nnodes 2 --fault kill:rank=16,step=1", "no rank 16"),
        ("plan --nproc 8 --nnodes 128 --real-ranks all", "1024 ranks would have to run"),
    ],
)
def test_a_size_that_cannot_be_run_is_refused(options, cause):
    status, _, err = run_forked((*options.split(), *case("layouts", "data")))
    assert status == 2
    assert cause in err


def test_a_shell_script_in_place_of_a_python_one_is_refused():
    status, _, err = run_forked(("plan", ROOT / "docs/examples/launch_llama_7b.sh"))
    assert status == 2
    assert "run a shell's as -- bash " in err
