"""Trains Qwen3-8B by shapes on 8 ranks in three stacks, and prints CPU time and host memory.

The stacks come from the environments that `make clients` makes.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from measure import PROGRAMS, check, cpu_seconds_of_children, summed_pss

CLIENTS = Path(__file__).parents[1] / ".clients"
LORA = {
    "stage": "sft",
    "do_train": True,
    "model_name_or_path": "model",
    "finetuning_type": "lora",
    "dataset": "text",
    "template": "qwen",
    "cutoff_len": 2048,
    "max_steps": 2,
    "per_device_train_batch_size": 1,
    "bf16": True,
    "logging_steps": 1,
    "output_dir": "out",
    "report_to": "none",
}
# Each job's environment, and the words that follow `run`.
JOBS = {
    "fsdp2": ("huggingface", "--nproc", "8", PROGRAMS / "trainer.py", "fsdp2"),
    "zero3": ("deepspeed", "--nproc", "8", PROGRAMS / "trainer.py", "zero3"),
    "lora": ("llamafactory", "--", "llamafactory-cli", "train", "lora.yaml"),
}


def measure(client, *words):
    """Run a job in a new folder, and return its seconds of CPU time and its peak of host memory."""
    commands = CLIENTS / client / "bin"
    path = f"{commands}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["python", PROGRAMS / "qwen3_8b.py"], cwd=folder, env=env, check=True)
        Path(folder, "lora.yaml").write_text(json.dumps(LORA))
        before, peak = cpu_seconds_of_children(), 0
        job = psutil.Popen(["npu-async", "run", "--shapes-only", *words], cwd=folder, env=env)
        while job.poll() is None:
            peak = max(peak, summed_pss(job))
            time.sleep(1)
    check(job.returncode == 0, f"the job exited with {job.returncode}")
    return cpu_seconds_of_children() - before, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(JOBS)}; by default all")
    names = parser.parse_args().names or list(JOBS)
    if unknown := set(names) - set(JOBS):
        parser.error(f"there is no job {min(unknown)}")
    figures = {name: measure(*JOBS[name]) for name in names}
    for name, (seconds, peak) in figures.items():
        print(f"{name}: {seconds:.0f} s of CPU time, {peak / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
