"""The torch_npu scripts of docs/examples, and what happens with a step of theirs left out."""

import forked
import pytest
from example_edits import edited
from jobs import faults, finished_job
from support import ROOT

import npu_async as npu

pytestmark = pytest.mark.slow
TRAIN = ROOT / "docs/examples/train.py"
CHECKPOINT = ROOT / "docs/examples/checkpoint.py"
FOUR = ("--nproc", 4)
UCE = "uce:rank=1,step=3,target=param"
ECC = "ecc:rank=0,collective=5,target=param"
LINK = "link:rank=2,collective=6,seconds=0.2"


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    """Give a run of the example with no fault, whose ranks all end with the same weights."""
    done = finished_job(tmp_path_factory.mktemp("healthy") / "log", (*FOUR, TRAIN), 0, {})
    fingerprints = done.out.partition("weights by rank:")[2].split()
    assert len(fingerprints) == 4
    assert len(set(fingerprints)) == 1
    return done


@pytest.mark.faults_between_processes
@pytest.mark.parametrize(
    "specs",
    [
        [UCE],
        [ECC],
        [LINK, "uce:rank=1,call=restart_device,target=param"],
        ["uce:rank=3,op=150", "ecc:rank=2,step=6,target=optimizer"],
    ],
    ids=" ".join,
)
def test_training_ends_with_the_fault_free_weights(job, healthy, specs):
    done = job(*FOUR, *faults(*specs), TRAIN)
    assert done.out == healthy.out
    assert "ranks 0-3 back in service" in done.err


@pytest.mark.parametrize(
    ("spec", "line"),
    [
        (UCE, "trainer.repair(source)"),
        ("ecc:rank=0,step=2,target=optimizer", "trainer.repair(source)"),
        (LINK, "trainer.rewind()"),  # a link damages no memory, so this is all its repair
    ],
)
def test_with_a_step_left_out_it_does_not(job, healthy, tmp_path, spec, line):
    instead = "pass"
    if "repair" in line:  # so that the ranks go on in step, and on the damaged data
        go_on = "trainer.step = max(monitor.exchange(trainer.step))"
        unchecked = "torch_npu.npu._recovery.set_npu_tensor_unsafe_check_flag(False)"
        instead = f"{go_on}; {unchecked}"
    script = edited(TRAIN, tmp_path / "train.py", {line: instead})
    done = job(*FOUR, *faults(spec), script, status=5 if "repair" in line else 0)
    assert done.out.startswith("weights by rank")
    assert done.out != healthy.out


@pytest.mark.faults_between_processes
def test_a_killed_job_restarts_from_its_checkpoint(job, tmp_path):
    unbroken = job("--nproc", 2, CHECKPOINT, tmp_path / "unbroken").out
    words = ("--nproc", 2, "--max-restarts", 1, *faults("kill:rank=1,step=4"))
    done = job(*words, CHECKPOINT, tmp_path / "killed")
    assert done.out.splitlines()[-1] == unbroken.splitlines()[-1]
    assert "sum of weights" in unbroken
    assert len(done.log.find("process.start", attempt=1)) == 2
    assert len(done.log.find("fault.injected")) == 1


def test_the_merged_log_is_in_order_and_links_ranks(job):
    log = job(*FOUR, *faults(UCE), TRAIN).log
    assert [event.seq for event in log] == list(range(len(log)))
    assert all(event.cause < event.seq and event.latency_ns >= 0 for event in log if event.cause)
    assert log[0].event == "run.start"
    assert log[-1].event == "run.end"
    [fault] = log.find("fault.injected")
    assert all(fault in log.chain(event) for event in log.find("rank.recovered"))


@pytest.mark.parametrize(
    ("name", "old", "new", "differs"),
    [
        ("work.ended", '"completed"', '"aborted"', "work.ended differs for work"),
        ("call.collective", '"barrier"', '"barrier","reduce_op":"band"', "differs"),
    ],
)
def test_replay_derives_the_outcomes(healthy, tmp_path, name, old, new, differs):
    lines = healthy.path.read_text().splitlines(keepends=True)
    at = next(n for n, line in enumerate(lines) if f'"event":"{name}"' in line)
    assert old in lines[at]
    lines[at] = lines[at].replace(old, new)
    (changed := tmp_path / "changed.jsonl").write_text("".join(lines))
    assert differs in npu.replay(changed).difference


def test_replay_takes_the_log_of_a_killed_run(healthy, tmp_path):
    lines = healthy.path.read_text().splitlines(keepends=True)
    for end in range(1, len(lines), 97):
        (tmp_path / "cut.jsonl").write_text("".join(lines[:end]))
        assert npu.replay(tmp_path / "cut.jsonl").difference is None
    assert "outcomes match" in forked.command("replay", healthy.path).stdout
