import pytest
from results import PROGRAMS, assert_same_falling_loss, digests, losses, operators

PROGRAM = PROGRAMS / "with_huggingface.py"


@pytest.mark.parametrize("job", ["trainer", "accelerate"])
def test_a_kill_and_a_resume_give_the_fault_free_weights(client, job):
    healthy = client.on_npu("--nproc", 2, PROGRAM, job, f"healthy {job}")
    restarts = ("--fault", "kill:rank=1,step=4", "--max-restarts", 1)
    resumed = client.on_npu("--nproc", 2, *restarts, PROGRAM, job, f"resumed {job}")
    assert resumed.log.find("rank.died", rank=1, attempt=0)
    assert len(digests(healthy)) == 2
    assert sorted(digests(resumed)) == sorted(digests(healthy))


def test_the_trainer_runs_the_fused_optimizer(client):
    """It replaces each `.grad` between steps, which the optimizer does not notice on hardware."""
    fused = client.on_npu(PROGRAM, "trainer", "fused", "adamw_torch_npu_fused")
    assert "optimizer NpuFusedAdamW" in fused.out
    assert "steps with stale gradients" in fused.err
    client.on_npu(PROGRAM, "trainer", "plain")
    found, plain = (losses(client.folder / name) for name in ("fused", "plain"))
    assert found[:2] == pytest.approx(plain[:2], rel=1e-5)
    assert found[-1] < found[0]


def test_trl_tunes_a_lora_as_on_the_cpu(client):
    client.on_npu(PROGRAM, "trl_with_peft", "trl on npu")
    client.on_cpu("python", PROGRAM, "trl_with_peft", "trl on cpu")
    assert_same_falling_loss(client.folder / "trl on npu", client.folder / "trl on cpu", 1e-4)


def test_diffusers_trains_with_its_npu_kernels(client):
    job = client.on_npu(PROGRAM, "diffusion")
    assert operators(job) == {"npu_fusion_attention", "npu_geglu", "npu_rms_norm"}
    outputs = job.out, client.on_cpu("python", PROGRAM, "diffusion").stdout
    found, expected = (list(map(float, out.split())) for out in outputs)
    assert found == pytest.approx(expected, rel=0.02)
    assert found[-1] < found[0]
