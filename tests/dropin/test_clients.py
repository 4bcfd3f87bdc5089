"""Ray, Accelerate and Transformers as released, and jobs on two nodes."""

import pytest
from jobs import case, faults, finished_job, replayed, start, start_forked
from nodes import free_port, one_node, two_nodes
from support import ROOT, SECOND

import npu_async as npu

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "docs/examples"


@pytest.mark.timeout(700)
def test_ray_on_two_nodes(tmp_path, offline):
    # Three trainers run 2, 3 and 5 epochs of two steps. No earlier one gets as far as its fault.
    specs = faults(
        "uce:rank=1,step=3,target=param",
        "kill:rank=0,step=5",
        "link:rank=1,peer=0,collective=13,seconds=1",
    )
    with two_nodes() as (first, second):
        hub, gcs = f"{first.address}:{free_port()}", free_port()
        env = offline | {
            "RAY_ADDRESS": f"{first.address}:{gcs}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(bool(first.enter))),
        }

        def options(node):
            small = ("--num-cpus=2", f"--object-store-memory={100 << 20}")
            return f"--node-ip-address={node.address}", "--disable-usage-stats", *small

        words = ("--timeout", 650, "--listen", hub, "--devices", 2, "--log", tmp_path / "log")
        head = (*options(first), f"--port={gcs}", "--include-dashboard=false")
        program = case("on_ray", "head", tmp_path, *head)
        with (
            (tmp_path / "stderr").open("w+") as errors,
            start(*words, *specs, *program, node=first, stderr=errors, **env) as driver,
        ):
            assert driver.stdout.readline() == "up\n"
            joins = ("ray", "start", "--block", f"--address={env['RAY_ADDRESS']}", *options(second))
            words = ("--timeout", 650, "--join", hub, "--", *joins)
            with start(*words, node=second.apart(), stderr=errors, **env) as other:
                try:
                    out, _ = driver.communicate()
                finally:
                    other.kill()
    assert driver.returncode == 0, out[-5000:] + (tmp_path / "stderr").read_text()[-10_000:]

    log = replayed(tmp_path / "log")
    trainers = log.find("process.start", role="RayTrainWorker")
    starts = {(event.rank, event.attempt): event for event in trainers}
    uce, kill, link = fired = log.find("fault.injected")
    assert [(event.kind, event.rank) for event in fired] == [("uce", 1), ("kill", 0), ("link", 1)]
    for fault, epochs_done in ((uce, 1), (kill, 2), (link, 4)):
        began = list(map(int, (tmp_path / f"{fault.kind}.starts").read_text().split()))
        # Ray may not yet have taken in the last checkpoint.
        assert began in ([0, 0, done, done] for done in (epochs_done - 1, epochs_done))
        places = set()
        for rank in (0, 1):
            assert log.find("work.ended", rank=rank, attempt=fault.attempt + 1, state="completed")
            worker = starts[rank, fault.attempt]
            places.add((worker.node, worker.env["ASCEND_RT_VISIBLE_DEVICES"]))
        nodes, masks = map(set, zip(*places, strict=True))
        is_spread = len(nodes) == 2 and masks <= {"0", "1"}
        is_packed = masks == {"0,1"}
        assert is_spread or (fault == uce and is_packed)
    for fault, text in ((uce, "UCE ERROR"), (link, "HCCS LINK ERROR")):
        assert text in log.find("host.raised", rank=1, attempt=fault.attempt)[0].error
    ended_normally = {(event.rank, event.attempt) for event in log.find("device.released")}
    last_trainer = {(rank, link.attempt + 1) for rank in (0, 1)}
    assert last_trainer <= ended_normally  # and so not lost
    verdicts = [finding.verdict for finding in npu.explain(log).findings]
    assert verdicts == ["device-fault", "dead", "link-fault"]
    assert any('TorchConfig(backend="hccl")' in event.text for event in log.find("notice"))


def test_accelerate_and_the_trainer_on_one_rank_and_on_two(tmp_path, offline):
    losses = []
    with one_node() as node:
        for ranks in (1, 2):
            program = case("on_huggingface", "everything", tmp_path / str(ranks))
            port = f"--main_process_port={free_port()}"
            launch = ("accelerate", "launch", f"--num_processes={ranks}", port)
            options = ["--check-races"] if ranks == 2 else []
            words = (*options, "--", *launch, *program)
            done = finished_job(tmp_path / f"log{ranks}", words, 0, offline | {"node": node})
            assert npu.explain(done.log).verdict == "ok"
            lines = [
                line.split()[1:] for line in done.out.splitlines() if line.startswith("losses")
            ]
            losses += [list(map(float, line)) for line in lines]
    one_rank, on_cpu, two_ranks = losses
    assert len(on_cpu) == 6
    assert one_rank == pytest.approx(on_cpu, rel=1e-5)
    assert two_ranks == pytest.approx(on_cpu, rel=1e-5)


def test_another_machine_reports_a_lost_process_at_once(tmp_path):
    dies = "import os, torch; torch.ones(1).npu(); os.kill(os.getpid(), 9)"
    with two_nodes() as (first, second):
        hub, done = f"{first.address}:{free_port()}", tmp_path / "done"
        waits = ("--", "sh", "-c", 'until [ -e "$0" ]; do sleep 0.1; done', done)
        with start_forked(
            "--listen", hub, "--timeout", 100, "--log", tmp_path / "log", *waits, node=first
        ):
            start("--join", hub, "--", "python", "-c", dies, node=second.apart()).communicate()
            done.touch()
    began, died = replayed(tmp_path / "log").find("process.start", "rank.died")
    assert died.t_ns - began.t_ns < 20 * SECOND  # silence alone would take 60


def test_torchrun_on_two_nodes_recovers_from_a_dead_link_between_them(tmp_path):
    script = EXAMPLES / "train.py"
    with two_nodes() as (first, second):
        nodes = first, second.apart(hiding=tmp_path)
        hub = f"{nodes[0].address}:{free_port()}"
        master = (f"--master-addr={nodes[0].address}", f"--master-port={free_port()}")
        link = faults("link:rank=1,peer=0,collective=6,seconds=0.2")
        roles = ("--listen", hub, "--log", tmp_path / "log", *link), ("--join", hub)
        torchrun = ("--timeout", 200, "--", "torchrun", "--nnodes=2", *master)
        runs = [
            start_forked(
                *role, *torchrun, f"--node-rank={rank}", script, node=node, TMPDIR=tmp_path
            )
            for rank, (node, role) in enumerate(zip(nodes, roles, strict=True))
        ]
        outputs = [run.communicate() for run in runs]
    assert [run.returncode for run in runs] == [0, 0], outputs
    first_nodes_out, _ = outputs[0]
    assert first_nodes_out == finished_job(tmp_path / "healthy", ("--nproc", 2, script), 0, {}).out
    log = replayed(tmp_path / "log")
    assert len({event.node for event in log.find("process.start")}) == 2
    assert sorted(event.rank for event in log.find("rank.recovered")) == [0, 1]
