"""Compares the memory and the step that `plan` gives with what Huawei's CI measured on hardware.

    python benchmarks/hardware.py MINDSPEED_LLM MINDSPEED MEGATRON_LM [SCRIPT]...

Run it with the Python that has that stack's requirements and npu-async. It exits with 1 if a target
is missed or a script gives no figures. docs/hardware.md has more.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
from ci_scripts import CannotRunError, job_of, shorten_iteration, use_stand_ins
from measure import BIN, cpu_seconds_of_children, summed_pss

# The runs that the emulator's models of memory and time were developed against.
SCRIPTS = """
    tests/st/shell_scripts/qwen3_8b_tp2_pp4_vpp2.sh
    tests/st/shell_scripts/qwen3_8b_tp2_pp2_vpp2_noop_layer.sh
    tests/st/shell_scripts/qwen3_30b_tp4_cp2_ep2.sh
    tests/pipeline/st/qwen3-8b/pretrain_qwen3_8b_general_cp_ring.sh
    tests/pipeline/st/hunyuan3/pretrain_huyuan3_4k_tp1pp1ep4_ptd.sh
    tests/pipeline/legacy/deepseek2/deepseek_v2_mcore_tp1_pp1_ep8.sh
    tests/pipeline/legacy/glm4/glm4_9b_8k_tp2_pp2_ptd.sh
    tests/pipeline/legacy/llama2/llama2_tp1_pp8_patch_gloo_ptd.sh
    tests/pipeline/legacy/llama2/llama2_tp2_cp4_general_double_ring.sh
    tests/pipeline/legacy/llama2/llama2_tp2_pp4_vpp2_ptd.sh
    tests/pipeline/legacy/llama2/llama2_tp2_pp4_vpp2_swap.sh
    tests/pipeline/legacy/llama2/llama2_tp8_pp1_coc_ptd.sh
    tests/pipeline/legacy/mixtral/mixtral_mcore_tp4_cp2_ep2_ptd.sh
    tests/pipeline/legacy/qwen25/tune_qwen25_0point5b_tp1_pp1_pack.sh
""".split()
MEMORY_LINE = re.compile(
    r"\[Rank (\d+)\] \(after 1 iterations\) memory \(MB\) "
    r"\| allocated: ([\d.]+) \| max allocated: ([\d.]+)"
)
SECONDS_BETWEEN_SAMPLES = 2
# The baselines do not name their chip. docs/hardware.md says why it is taken to be this one.
CHIP = "Ascend910B3"
WARM_UP_ITERATIONS = 5  # The median of a baseline's later ones is its step.


class Memory(NamedTuple):
    """A rank's allocated MiB after the first iteration, and the most until then."""

    at_rest: float
    peak: float


class Cost(NamedTuple):
    """What a job took of the host."""

    seconds: float
    cpu_seconds: float
    peak_bytes: int

    def __str__(self):
        memory = f"{self.peak_bytes / 2**30:.1f} GiB"
        return f"{self.seconds:.0f} s, {self.cpu_seconds:.0f} s of CPU time, {memory} of memory"


@dataclass
class Comparison:
    """One script's figures by rank, and what its run cost the host."""

    name: str
    is_moe: bool
    hardware: dict[int, Memory]
    emulated: dict[int, Memory]
    cost: Cost
    hardware_seconds: float | None = None  # of a step
    predicted_seconds: float | None = None

    @property
    def title(self):
        return f"`{self.name}`" + (" (MoE)" if self.is_moe else "")

    @property
    def step_error(self):
        """By how many percent the predicted step is above hardware's, if both are known."""
        if self.hardware_seconds is None or self.predicted_seconds is None:
            return None
        return 100 * (self.predicted_seconds / self.hardware_seconds - 1)

    def error(self, rank, figure):
        """Return by how many percent the emulated figure is above hardware's."""
        emulated, measured = (
            getattr(side[rank], figure) for side in (self.emulated, self.hardware)
        )
        return 100 * (emulated / measured - 1)


def read_baseline(script, checkout):
    """Return what the CI has recorded of a script. No other script's baseline is opened."""
    folders = (folder for folder in script.parents if folder.is_relative_to(checkout))
    paths = (path for folder in folders for path in folder.glob(f"baseline*/{script.stem}.json"))
    if (path := next(paths, None)) is None:
        raise CannotRunError("it has no baseline")
    return json.loads(path.read_text())


def baseline_of(script, checkout):
    """Return hardware's memory by rank."""
    return {
        entry["rank"]: Memory(entry["allocated memory"], entry["max allocated memory"])
        for entry in read_baseline(script, checkout).get("memo info", ())
    }


def step_seconds_of(script, checkout):
    """Return hardware's step, or None if the baseline has no times."""
    milliseconds = read_baseline(script, checkout).get("time info", [])[WARM_UP_ITERATIONS:]
    return statistics.median(milliseconds) / 1000 if milliseconds else None


def run_plan(job, folder, options, chip):
    """Plan the job, with stand-ins for its inputs. Return the answer, and what it cost."""
    checkouts = options.mindspeed_llm, options.mindspeed, options.megatron_lm
    python_path = os.pathsep.join(filter(None, [*map(str, checkouts), os.getenv("PYTHONPATH")]))
    use_stand_ins(job, folder, options.vocab_size, python_path)
    words = [BIN / "npu-async", "plan", "--json", "--chip", chip, "--timeout", options.timeout]
    words += ["--nproc", job.ranks // job.nodes, "--nnodes", job.nodes]
    words += ["--real-ranks", "all"] if options.all_ranks else []
    words += ["--log", folder / "run.jsonl"] if options.log else []
    words += [job.program, *job.words]
    variables = os.environ | job.variables | {"PYTHONPATH": python_path}
    most, began, cpu_before = 0, time.monotonic(), cpu_seconds_of_children()
    with (folder / "stdout.txt").open("w") as output, (folder / "stderr.txt").open("w") as errors:
        process = psutil.Popen(
            list(map(str, words)),
            cwd=options.mindspeed_llm,
            env=variables,
            stdout=output,
            stderr=errors,
        )
        while process.poll() is None:
            most = max(most, summed_pss(process))
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(SECONDS_BETWEEN_SAMPLES)
                break
    cost = Cost(time.monotonic() - began, cpu_seconds_of_children() - cpu_before, most)
    try:
        return json.loads(
            (folder / "stdout.txt").read_text(errors="replace").splitlines()[-1]
        ), cost
    except (IndexError, ValueError):
        raise CannotRunError(f"plan gave no answer; see {folder}") from None


def predicted_seconds_in(answer, folder):
    if answer.get("step_seconds") is None:
        why = answer.get("step_problem") or answer.get("problem")
        raise CannotRunError(f"plan gave no step, since {why}; see {folder}")
    return answer["step_seconds"]


def memory_by_rank(job, folder, ranks):
    """Return what each rank has printed. A played one has the figures of its stage's first."""
    text = "".join(path.read_text(errors="replace") for path in sorted(folder.glob("*.txt")))
    lines = MEMORY_LINE.findall(text)
    printed = {int(rank): Memory(float(at_rest), float(peak)) for rank, at_rest, peak in lines}
    per_stage = job.ranks // job.number("--pipeline-model-parallel-size", 1)
    found = {rank: printed.get(rank) or printed.get(rank - rank % per_stage) for rank in ranks}
    if missing := sorted(rank for rank, memory in found.items() if memory is None):
        raise CannotRunError(f"ranks {missing} printed no memory; see {folder}")
    return found


def compare(script, folder, options):
    if not script.is_file():
        raise CannotRunError(f"there is no {script}")
    hardware, job = baseline_of(script, options.mindspeed_llm), job_of(script, folder)
    seconds = None if options.short else step_seconds_of(script, options.mindspeed_llm)
    if not hardware and seconds is None:
        raise CannotRunError("its baseline has no figures to compare with")
    if options.short:
        shorten_iteration(job)
    answer, cost = run_plan(job, folder, options, options.chip)
    emulated = memory_by_rank(job, folder, hardware)
    predicted = None if seconds is None else predicted_seconds_in(answer, folder)
    is_moe = job.number("--num-experts", 0) > 1
    return Comparison(script.stem, is_moe, hardware, emulated, cost, seconds, predicted)


def rows_of(comparison):
    """Yield the table's rows. Ranks whose figures are the same to the MiB share one."""
    groups = {}
    for rank, measured in sorted(comparison.hardware.items()):
        groups.setdefault(tuple(map(round, (*measured, *comparison.emulated[rank]))), []).append(
            rank
        )
    title = comparison.title
    for ranks in groups.values():
        cells = [title, ", ".join(map(str, ranks))]
        for figure in Memory._fields:
            for side in (comparison.hardware, comparison.emulated):
                cells.append(f"{getattr(side[ranks[0]], figure):,.0f}")
            cells.append(f"{round(comparison.error(ranks[0], figure), 1) or 0:+.1f}%")
        yield f"| {' | '.join(cells)} |"
        title = ""


def report_targets(comparisons):
    """Print the errors over all ranks beside their targets, and return whether all are met."""
    dense = [comparison for comparison in comparisons if not comparison.is_moe]
    moe = [comparison for comparison in comparisons if comparison.is_moe]
    print("\n| Error over all ranks | Measured | Target |\n|---|---|---|")
    are_met = True
    for title, figure, among, summary, target in (
        ("At rest, median", "at_rest", comparisons, statistics.median, 1),
        ("At rest, worst", "at_rest", comparisons, max, 3),
        ("Peak, median", "peak", comparisons, statistics.median, 3),
        ("Peak, worst of dense models", "peak", dense, max, 10),
        ("Peak, worst of MoE", "peak", moe, max, 15),
    ):
        if errors := [abs(run.error(rank, figure)) for run in among for rank in run.hardware]:
            print(f"| {title} | {summary(errors):.2f}% | {target}% |")
            are_met &= summary(errors) <= target
    return are_met


def report_steps(comparisons):
    """Print each step, and the errors beside their targets. Return whether all are met."""
    timed = [comparison for comparison in comparisons if comparison.step_error is not None]
    if not timed:
        return True
    print("\n| Script | Step: hardware, ms | Here | Error |\n|---|---|---|---|")
    for run in timed:
        steps = f"{1000 * run.hardware_seconds:,.0f} | {1000 * run.predicted_seconds:,.0f}"
        print(f"| {run.title} | {steps} | {run.step_error:+.1f}% |")
    print("\n| Error of the step | Measured | Target |\n|---|---|---|")
    are_met = True
    for title, is_moe, summary, target in (
        ("Dense models, median", False, statistics.median, 15),
        ("Dense models, worst", False, max, 30),
        ("MoE, median", True, statistics.median, 35),
        ("MoE, worst", True, max, 35),
    ):
        if errors := [abs(run.step_error) for run in timed if run.is_moe == is_moe]:
            print(f"| {title} | {summary(errors):.1f}% | {target}% |")
            are_met &= summary(errors) <= target
    return are_met


def parser_for(description):
    """Return a parser with the options that `run_plan` reads."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    for checkout in ("mindspeed_llm", "mindspeed", "megatron_lm"):
        parser.add_argument(checkout, type=lambda text: Path(text).resolve(), help="its checkout")
    parser.add_argument("--chip", default=CHIP, help="the chip of the runs on Atlas A2")
    parser.add_argument("--vocab-size", type=int, help="for a script that does not give it")
    parser.add_argument("--timeout", type=int, default=1800, help="in seconds, for each script")
    parser.add_argument("--all-ranks", action="store_true", help="play no rank from another")
    parser.add_argument("--log", action="store_true", help="keep each job's event log too")
    return parser


def parse_options():
    parser = parser_for(__doc__)
    parser.add_argument("scripts", nargs="*", default=SCRIPTS, help="paths within MindSpeed-LLM")
    parser.add_argument("--short", action="store_true", help="fewer micro-batches, and no step")
    return parser.parse_intermixed_args()


def main():
    options = parse_options()
    outputs = Path(tempfile.mkdtemp(prefix="npu-async-hardware-"))
    print(f"The jobs' output is in {outputs}.", file=sys.stderr)
    print("| Script | Ranks | At rest: hardware | Here | Error | Peak: hardware | Here | Error |")
    print("|---" * 8 + "|", flush=True)
    comparisons, failures = [], []
    for number, name in enumerate(options.scripts):
        script = options.mindspeed_llm / name
        folder = outputs / f"{number}-{script.stem}"
        folder.mkdir()
        try:
            comparisons.append(compare(script, folder, options))
        except CannotRunError as reason:
            failures.append(f"{script.stem} gives no figures: {reason}")
        else:
            print(*rows_of(comparisons[-1]), sep="\n", flush=True)
    are_met = report_targets(comparisons)
    are_met &= report_steps(comparisons)
    print()
    for run in comparisons:
        print(f"{run.name}: {run.cost}")
    print(*failures, sep="\n")
    return 0 if are_met and not failures else 1


if __name__ == "__main__":
    sys.exit(main())
