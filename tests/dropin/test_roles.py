"""Jobs whose processes have several roles, and number their ranks in several worlds."""

import json

import pytest
from jobs import QUICK_SKIP, case, faults, finished_job, run_forked
from nodes import one_node

import npu_async as npu

ROLES = "roles: Rollout (ranks 0-1), Rollout#2 (ranks 0-1), trainer (ranks 0-1)"


def forking(name, *args):
    """Return the words that run a case in a process which has imported torch already."""
    return "--nproc", 1, *case("roles", name, *args)


def roles_of(log, *names):
    """Return the role that each event of these names was logged in."""
    roles = {(start.world, start.rank): start.role for start in log.find("process.start")}
    return [roles[event.world, event.rank] for event in log.find(*names)]


def test_a_fault_strikes_only_its_role_and_every_view_names_that(job, tmp_path):
    spec = "link:role=Rollout#2,rank=1,collective=3"
    done = job(*faults(spec), *forking("three_worlds", tmp_path), status=1)
    assert ROLES in done.err
    assert "verdict: link-fault, caused by rank 1 of Rollout#2; not recovered" in done.err
    troubles = ("fault.injected", "device.error", "work.blocked", "rank.died")
    assert set(roles_of(done.log, *troubles)) == {"Rollout#2"}
    explanation = npu.explain(done.log)
    [finding] = explanation.findings
    assert (finding.role, finding.culprits) == ("Rollout#2", [1])
    assert explanation.to_dict()["role"] == "Rollout#2"

    for view in ("trace", "report"):
        assert run_forked([view, done.path, "-o", tmp_path / view])[0] == 0
    records = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    names = {record["args"]["name"] for record in records if record["name"] == "process_name"}
    roles = ("Rollout", "Rollout#2", "trainer")
    assert names == {"job", *(f"rank {rank} of {role}" for rank in (0, 1) for role in roles)}
    page = (tmp_path / "report").read_text()
    assert "link-fault, rank 1 of Rollout#2" in page
    assert '"owner":"rank 1 of Rollout#2","title":"events","isCulprit":true' in page
    assert '"owner":"rank 1 of trainer","title":"events","isCulprit":false' in page


def test_a_wait_is_blamed_within_its_own_world(job, tmp_path):
    specs = faults("hang:role=Rollout,rank=1,collective=4")
    done = job(*QUICK_SKIP, *specs, *forking("three_worlds", tmp_path), status=1)
    [finding] = npu.explain(done.log).findings
    assert (finding.role, finding.culprits) == ("Rollout", [1])
    assert set(roles_of(done.log, "work.blocked")) == {"Rollout"}


@pytest.mark.parametrize(("restart", "status"), [("well", 0), ("badly", 5)])
def test_a_restart_is_an_attempt_of_its_role_and_is_checked(job, tmp_path, restart, status):
    specs = faults("kill:role=trainer,rank=1,step=3")
    done = job(*specs, *forking("three_worlds", tmp_path, restart), status=status)
    assert ROLES in done.err
    assert [start.attempt for start in done.log.find("process.start", role="trainer", rank=1)] == [
        0,
        1,
    ]
    explanation = npu.explain(done.log)
    assert {finding.role for finding in explanation.findings} == {"trainer"}
    assert explanation.recovered == (restart == "well")
    if restart == "well":
        assert "checked: in trainer, the modules and optimizers resumed from a state" in done.err
        assert "not checked: damage that went from one role to another" in done.err
    else:
        assert "in trainer, on ranks 0-1, the optimizer's state was not restored" in done.err


def test_roles_named_outright_may_share_a_world(job, tmp_path):
    specs = faults(
        "ecc:role=critic,rank=1,collective=2",
        "ecc:role=actor,rank=1,op=1",
        "ecc:role=judge,rank=0,op=1",
    )
    done = job(*specs, *forking("one_world_of_two_roles", tmp_path), status=1)
    assert "caused by rank 1 of critic" in done.err
    seen = "the roles were actor (rank 0), critic (rank 1))"
    assert f"(no process that used a device was rank 1 of actor; {seen}" in done.err
    assert f"(no process that used a device had the role judge; {seen}" in done.err


def test_a_single_role_is_shown_nowhere(job, tmp_path):
    done = job(
        *faults("ecc:role=rollout,rank=1,collective=2"), *forking("one_role", tmp_path), status=1
    )
    assert "roles:" not in done.err
    assert "verdict: device-fault, caused by rank 1; not recovered" in done.err
    assert "2 ranks completed" in done.err
    assert "rollout" not in str(npu.explain(done.log))


@pytest.mark.slow
def test_ray_actors_go_by_their_classes_and_tasks_by_their_functions(tmp_path, offline):
    words = (*faults("aicore:role=Sampler,rank=0,op=3"), *case("roles", "on_ray"))
    with one_node() as node:
        env = offline | {"node": node, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        done = finished_job(tmp_path / "log", words, 1, env)
    assert "roles: Learner (rank 0), Sampler (rank 0), work (rank 0)" in done.err
    assert "verdict: device-fault, caused by rank 0 of Sampler; not recovered" in done.err
    assert {start.attempt for start in done.log.find("process.start")} == {0}


@pytest.mark.parametrize("role", ["", "two words", "Worker#"])
def test_a_role_that_no_process_could_have_is_refused(role):
    with pytest.raises(npu.InputError, match="a role is a name of letters"):
        npu.Fault.parse(f"uce:role={role},rank=0,op=1")


async def test_a_cluster_refuses_a_role(cluster):
    with pytest.raises(npu.InputError, match="the ranks of a Cluster have no roles"):
        async with cluster(1, faults=["uce:role=trainer,rank=0,op=1"]):
            pass
