"""Compares the step that `plan` gives with throughputs that MindSpeed-LLM has published.

    python benchmarks/throughput.py MINDSPEED_LLM MINDSPEED MEGATRON_LM [--old CHECKOUT] [NAME]...

`--old` is a checkout of MindSpeed-LLM's branch 1.0.RC3. Only its scripts are read: their jobs run
on today's code. It exits with 1 if a run misses the target or gives no step.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from ci_scripts import CannotRunError, job_of, shorten_iteration
from hardware import parser_for, predicted_seconds_in, run_plan

MOST_ERROR = 30  # percent
# For each stage. With so many, the optimizer and the pipeline's bubble add at most a few percent.
MICRO_BATCHES = 16
_RENAMED_SINCE = {"--use-mc2": "--use-ascend-mc2"}
_DEFAULTS_THEN = {"--transformer-impl": ["local"], "--ckpt-format": ["torch"]}


class Published(NamedTuple):
    script: str  # within examples/mcore
    tokens_per_second: float  # for each rank
    is_old: bool = True
    chip: str | None = None  # if it is no Atlas A2
    vocabulary: int | None = None


RUNS = {
    # The figure is taken to be for a card, which has two ranks.
    "qwen3-8b": Published("qwen3/pretrain_qwen3_8b_4K_ptd_A3.sh", 7617 / 2, False, "A3"),
    "llama2-7b": Published("llama2/pretrain_llama2_7b_ptd.sh", 4672),
    "llama2-13b": Published("llama2/pretrain_llama2_13b_ptd.sh", 2016),
    "llama2-34b": Published("llama2/pretrain_llama2_34B_ptd_16p.sh", 810),
    "llama3-8b": Published("llama3/pretrain_llama3_8b_ptd.sh", 2400, vocabulary=128_256),
}


def predicted_throughput(run, folder, options):
    """Return the tokens that each rank is predicted to train on in a second."""
    checkout = options.old if run.is_old else options.mindspeed_llm
    if checkout is None:
        raise CannotRunError("its script is in the branch 1.0.RC3, so give --old")
    job = job_of(checkout / "examples/mcore" / run.script, folder)
    if run.is_old:
        renamed = {_RENAMED_SINCE.get(flag, flag): values for flag, values in job.flags.items()}
        job.flags = _DEFAULTS_THEN | renamed
    if run.vocabulary is not None:
        job.flags["--vocab-size"] = [str(run.vocabulary)]
    shorten_iteration(job, MICRO_BATCHES)
    answer, _ = run_plan(job, folder, options, run.chip or options.chip)
    tokens = job.number("--global-batch-size") * job.number("--seq-length")
    return tokens / predicted_seconds_in(answer, folder) / job.ranks


def main():
    parser = parser_for(__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(RUNS)}; by default all")
    parser.add_argument("--old", type=lambda text: Path(text).resolve(), help="see above")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.names if name not in RUNS]:
        parser.error(f"no run is called {unknown[0]}")
    outputs = Path(tempfile.mkdtemp(prefix="npu-async-throughput-"))
    print(f"The jobs' output is in {outputs}.", file=sys.stderr)
    print("| Run | Tokens/s for each rank: hardware | Here | Error of the step |", flush=True)
    print("|---" * 4 + "|")
    are_met = True
    for name in options.names or RUNS:
        run, folder = RUNS[name], outputs / name
        folder.mkdir()
        try:
            predicted = predicted_throughput(run, folder, options)
        except CannotRunError as reason:
            print(f"{name} gives no figures: {reason}", file=sys.stderr)
            are_met = False
            continue
        error = 100 * (run.tokens_per_second / predicted - 1)
        figures = f"{run.tokens_per_second:,.0f} | {predicted:,.0f} | {error:+.1f}%"
        print(f"| {name} | {figures} |", flush=True)
        are_met &= abs(error) <= MOST_ERROR
    return 0 if are_met else 1


if __name__ == "__main__":
    sys.exit(main())
