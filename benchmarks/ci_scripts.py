"""Reads one of MindSpeed-LLM's CI scripts, and gives its job stand-ins for its private inputs."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from measure import PROGRAMS

# These name the CI's own checkpoints, data sets and tokenizers, or only say how to read them.
PRIVATE_FLAGS = """
    --load --save --finetune --enable-hf2mg-convert --enable-mg2hf-convert --data-path
    --train-data-path --valid-data-path --test-data-path --data-cache-path --handler-name
    --tokenizer-name-or-path --tokenizer-model --tokenizer-not-use-fast --tokenizer-kwargs
    --vocab-file --merge-file
""".split()
LLAMA2_VOCABULARY = 32_000
_LAUNCHERS = ("torchrun", "python", "python3")
_RECORDER = """#!{python}
import json, os, sys
with open({record!r}, "a") as file:
    print(json.dumps([sys.argv[1:], dict(os.environ)]), file=file)
"""
_SET_BY_THE_SHELL = ("PATH", "PWD", "OLDPWD", "SHLVL", "_", "LC_CTYPE", "PYTHONPATH")


class CannotRunError(Exception):
    """Says why a script gives no figures."""


@dataclass
class Job:
    """What a script launches. Each flag has the words that follow it."""

    program: str
    flags: dict[str, list[str]]
    ranks: int
    variables: dict[str, str]
    nodes: int = 1

    @property
    def words(self):
        return [word for flag, values in self.flags.items() for word in (flag, *values)]

    def number(self, flag, default=None):
        return int(self.flags[flag][0]) if flag in self.flags else default


def _flags_in(words):
    flags, values = {}, []
    for word in words:
        if word.startswith("--"):
            flag, *values = word.split("=", 1)
            flags[flag] = values
        else:
            values.append(word)
    return flags


def job_of(script: Path, folder: Path) -> Job:
    """Run a script in the folder, with launchers that only record their calls and no other tool."""
    tools, record = folder / "tools", folder / "launches.jsonl"
    tools.mkdir()
    record.touch()
    (tools / "dirname").symlink_to(shutil.which("dirname"))
    for name in _LAUNCHERS:
        (tools / name).write_text(_RECORDER.format(python=sys.executable, record=str(record)))
        (tools / name).chmod(0o755)
    bash = [shutil.which("bash"), script]
    subprocess.run(bash, cwd=folder, env={"PATH": str(tools)}, capture_output=True, check=False)
    for words, variables in map(json.loads, record.read_text().splitlines()):
        at = next((at for at, word in enumerate(words) if word.endswith(".py")), 0)
        launcher = {
            flag.replace("_", "-"): values for flag, values in _flags_in(words[:at]).items()
        }
        if "--nproc-per-node" not in launcher:
            continue
        own = {name: value for name, value in variables.items() if name not in _SET_BY_THE_SHELL}
        nodes = int(launcher.get("--nnodes", ["1"])[0])
        ranks = nodes * int(launcher["--nproc-per-node"][0])
        return Job(Path(words[at]).name, _flags_in(words[at + 1 :]), ranks, own, nodes)
    raise CannotRunError("it launches no distributed job")


def shorten_iteration(job: Job, micro_batches: int = 2) -> None:
    """Cut the batch to so many micro-batches for each stage. Two are enough to fill a pipeline."""
    stages = job.number("--pipeline-model-parallel-size", 1)
    splits = job.number("--tensor-model-parallel-size", 1) * job.number(
        "--context-parallel-size", 1
    )
    replicas = job.ranks // (stages * splits)
    enough = micro_batches * stages * replicas * job.number("--micro-batch-size")
    job.flags["--global-batch-size"] = [str(min(enough, job.number("--global-batch-size", enough)))]


def _vocabulary_of(job, given):
    size = job.number("--padded-vocab-size") or job.number("--vocab-size") or given
    if size is None and job.flags.get("--tokenizer-type") == ["Llama2Tokenizer"]:
        return LLAMA2_VOCABULARY
    if size is None:
        raise CannotRunError("only its tokenizer knows the vocabulary's size, so give --vocab-size")
    return size


def use_stand_ins(job: Job, folder: Path, vocabulary: int | None, python_path: str) -> None:
    """Give the job random weights, made-up data and a tokenizer that only has a size."""
    size = _vocabulary_of(job, vocabulary)
    for flag in PRIVATE_FLAGS:
        job.flags.pop(flag, None)
    job.flags |= _flags_in("--num-workers 0 --eval-iters 0 --log-interval 1".split())
    if "--is-instruction-dataset" not in job.flags:
        # This tokenizer adds one token, for the end of a document.
        mock = f"--mock-data --tokenizer-type NullTokenizer --vocab-size {size - 1}"
        job.flags |= _flags_in(mock.split())
        return
    length, is_pairwise = job.number("--seq-length"), "--is-pairwise-dataset" in job.flags
    sides = ["chosen_", "rejected_"] if is_pairwise else [""]
    writer = [sys.executable, PROGRAMS / "instruction_data.py", folder, str(length), *sides]
    variables = os.environ | {"PYTHONPATH": python_path}
    done = subprocess.run(writer, env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CannotRunError(f"its stand-in data could not be written:\n{done.stderr[-2000:]}")
    job.flags |= {
        "--data-path": [str(folder / "data")],
        "--tokenizer-type": ["PretrainedFromHF"],
        "--tokenizer-name-or-path": [str(folder / "tokenizer")],
        "--padded-vocab-size": [str(size)],
    }
