import pytest
from nodes import free_port
from results import PROGRAMS, digests

PROGRAM = PROGRAMS / "with_deepspeed.py"
KILL = ("--fault", "kill:rank=1,step=4")


@pytest.mark.parametrize("stage", [2, 3])
def test_a_killed_rank_and_a_resume_give_the_fault_free_weights(client, stage):
    def launcher(folder):
        port = f"--master_port={free_port()}"
        return "--devices", 2, "--", "deepspeed", port, PROGRAM, stage, f"{folder}{stage}"

    healthy = client.on_npu(*launcher("healthy"))
    assert len(digests(healthy)) == 2

    killed = client.on_npu(*KILL, *launcher("by hand"), status=247)  # its launcher exits with -9
    assert [event.rank for event in killed.log.find("fault.injected")] == [1]
    assert not digests(killed)
    resumed = client.on_npu(*launcher("by hand"))
    elastic = client.on_npu(*KILL, "--nproc", 2, "--max-restarts", 1, PROGRAM, stage, f"own{stage}")
    for job in (resumed, elastic):
        assert "resumed at 2" in job.out
        assert sorted(digests(job)) == sorted(digests(healthy))


# Stage 2 steps with the damaged gradient itself, and stage 3 copies it first.
@pytest.mark.parametrize(("stage", "trigger"), [(2, "step=2"), (3, "collective=169")])
def test_a_flipped_gradient_among_the_partitioned_ones_is_caught(client, stage, trigger):
    fault = ("--fault", f"bitflip:rank=1,{trigger},target=grad")
    job = client.on_npu(*fault, "--nproc", 2, PROGRAM, stage, f"flipped{stage}", status=5)
    [hit] = job.log.find("fault.injected")
    assert hit.label == "grad"
    assert "grad" in hit.tensor


def test_a_flip_that_the_next_backward_overwrites_is_no_failure(client):
    fault = ("--fault", "bitflip:rank=1,collective=150,target=grad")
    flipped = client.on_npu(*fault, "--nproc", 2, PROGRAM, 3, "overwritten")
    healthy = client.on_npu("--nproc", 2, PROGRAM, 3, "never flipped")
    assert len(digests(healthy)) == 2
    assert sorted(digests(flipped)) == sorted(digests(healthy))
