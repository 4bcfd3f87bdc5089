import math
import re
import shlex

import pytest
from results import PROGRAMS, operators

import npu_async as npu

TASK = PROGRAMS / "verl_task.py"
# Without `logger=console`, verl reports to Weights & Biases.
COMMON = """
    data.train_files=data/sums.parquet data.train_batch_size=4
    trainer.logger=console trainer.total_training_steps=2 trainer.save_freq=1
""".split()
SFT = """
    torchrun --nproc-per-node 2 -m verl.trainer.sft_trainer model.path=dense data.num_workers=0
""".split()
# Beyond what verl requires, these only make the job small: few tokens, and few processes.
GRPO = """
    python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo data.val_files=data/sums.parquet
    data.max_prompt_length=32 data.max_response_length=8 data.dataloader_num_workers=0
    actor_rollout_ref.model.path=dense actor_rollout_ref.actor.ppo_mini_batch_size=4
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4 actor_rollout_ref.rollout.name=vllm
    actor_rollout_ref.rollout.n=2 actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=4
    actor_rollout_ref.rollout.max_model_len=64 actor_rollout_ref.rollout.max_num_seqs=8
    actor_rollout_ref.rollout.max_num_batched_tokens=256
    actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes=16
    actor_rollout_ref.rollout.agent.num_workers=1 reward.num_workers=1
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    trainer.n_gpus_per_node=2 trainer.val_before_train=false ray_kwargs.ray_init.num_cpus=10
    +ray_kwargs.ray_init.include_dashboard=false +ray_kwargs.ray_init.object_store_memory=200000000
""".split()
GRPO_ENV = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Ray lowers its workers' priority, and beside another job they would then hardly run.
    "RAY_worker_niceness": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_USE_AOT_COMPILE": "0",
    # This release of vllm-ascend's sampler lacks a `record_stream`.
    "NPU_ASYNC_RACES": "warn",
}
ROLES = "roles: VllmWorker (ranks 0-1), WorkerDict (ranks 0-1)"


@pytest.fixture(scope="module", autouse=True)
def task(client):
    client.on_cpu("python", TASK)


@pytest.fixture
def grpo(client, offline):
    """Give a function that runs GRPO with its checkpoints in a folder of that name."""

    def run(folder, *options, status=0):
        env = [f"{name}={value}" for name, value in (offline | GRPO_ENV).items()]
        own = f"reward.custom_reward_function.path={TASK}", f"trainer.default_local_dir={folder}"
        command = ("env", *env, *GRPO, *COMMON, *own)
        options = ("--devices", 2, "--timeout", 800, *options)
        return client.on_npu(*options, "--", *command, status=status)

    return run


def metric(job, name):
    """Return what the job has logged under a name, by step."""
    found = re.findall(rf"step:(\d+) - .*?{name}:(?:np\.\w+\()?([^\s)]+)", job.out)
    return {int(step): float(value) for step, value in found}


def blame(job):
    explanation = npu.explain(job.log)
    return explanation.verdict, explanation.role, explanation.culprits


def test_sft_resumes_after_a_fault_with_the_fault_free_loss(client):
    def command(folder):
        return *SFT, *COMMON, f"trainer.default_local_dir={folder}"

    healthy = client.on_npu("--devices", 2, "--", *command("sft"))
    losses = metric(healthy, "train/loss")
    assert losses[2] < losses[1]
    assert "npu_fusion_attention" in operators(healthy)

    once = shlex.join(command("sft-resumed"))
    fault = ("--fault", "uce:rank=1,step=2,target=param")
    resumed = client.on_npu("--devices", 2, *fault, "--", "sh", "-c", f"{once} || {once}")
    assert blame(resumed) == ("device-fault", None, (1,))
    assert "resumed from a state that the job had, after step 1" in resumed.err
    assert metric(resumed, "train/loss") == losses


def test_grpo_takes_two_steps_with_the_trainers_weights_in_the_rollout(grpo):
    job = grpo("grpo")
    assert ROLES in job.err
    assert npu.explain(job.log).verdict == "ok"
    agreement = metric(job, "training/rollout_actor_probs_pearson_corr")
    assert list(agreement) == [1, 2]
    assert min(agreement.values()) > 0.99
    assert all(0 < norm < math.inf for norm in metric(job, "actor/grad_norm").values())
    assert job.log.find("call.replay_graph")


def test_a_fault_in_the_rollout_is_blamed_on_its_worker(grpo):
    # The warm-up has 13 steps. The engine hears of the first worker's errors only.
    job = grpo("rollout", "--fault", "uce:role=VllmWorker,rank=0,forward=17,target=param", status=1)
    assert blame(job) == ("device-fault", "VllmWorker", (0,))


@pytest.mark.timeout(1700)
def test_a_fault_in_the_trainer_is_blamed_on_it_and_the_job_resumes(grpo):
    job = grpo("trainer", "--fault", "uce:role=WorkerDict,rank=1,step=2,target=param", status=1)
    assert blame(job) == ("device-fault", "WorkerDict", (1,))
    assert list(metric(job, "actor/grad_norm")) == [1]

    resumed = grpo("trainer")
    agreement = metric(resumed, "training/rollout_actor_probs_pearson_corr")
    assert list(agreement) == [2]
    assert agreement[2] > 0.99
