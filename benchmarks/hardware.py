"""Compares memory by shapes with what Huawei's CI measured on hardware. docs/hardware.md has more.

    python benchmarks/hardware.py MINDSPEED_LLM MINDSPEED MEGATRON_LM [SCRIPT]...

Run it with the Python that has that stack's requirements and npu-async. It exits with 1 if a target
is missed or a script gives no figures.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
from ci_scripts import CannotRunError, job_of, shorten_iteration, use_stand_ins
from measure import BIN, cpu_seconds_of_children, summed_pss

# The runs that the emulator's model of memory was developed against.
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

    def error(self, rank, figure):
        """Return by how many percent the emulated figure is above hardware's."""
        emulated, measured = (
            getattr(side[rank], figure) for side in (self.emulated, self.hardware)
        )
        return 100 * (emulated / measured - 1)


def baseline_of(script, checkout):
    """Return hardware's figures by rank. No other script's baseline is opened."""
    folders = (folder for folder in script.parents if folder.is_relative_to(checkout))
    paths = (path for folder in folders for path in folder.glob(f"baseline*/{script.stem}.json"))
    if (path := next(paths, None)) is None:
        raise CannotRunError("it has no baseline")
    entries = json.loads(path.read_text()).get("memo info")
    if not entries:
        raise CannotRunError("its baseline has no figures for memory")
    return {
        entry["rank"]: Memory(entry["allocated memory"], entry["max allocated memory"])
        for entry in entries
    }


def run_first_iteration(job, folder, options, python_path):
    """Run the job by shapes until its first iteration is logged. Return what that cost."""
    words = [BIN / "npu-async", "run", "--shapes-only", "--nproc", job.ranks]
    words += ["--devices", max(job.ranks, 8), "--timeout", options.timeout]
    words += ["--log", folder / "run.jsonl"] if options.log else []
    words += [job.program, *job.words, "--exit-interval", 1]
    variables = os.environ | job.variables | {"PYTHONPATH": python_path}
    most, began, cpu_before = 0, time.monotonic(), cpu_seconds_of_children()
    with (folder / "output.txt").open("w") as output:
        process = psutil.Popen(
            list(map(str, words)),
            cwd=options.mindspeed_llm,
            env=variables,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        while process.poll() is None:
            most = max(most, summed_pss(process))
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(SECONDS_BETWEEN_SAMPLES)
                break
    return Cost(time.monotonic() - began, cpu_seconds_of_children() - cpu_before, most)


def compare(script, folder, options):
    if not script.is_file():
        raise CannotRunError(f"there is no {script}")
    hardware, job = baseline_of(script, options.mindspeed_llm), job_of(script, folder)
    checkouts = options.mindspeed_llm, options.mindspeed, options.megatron_lm
    python_path = os.pathsep.join(filter(None, [*map(str, checkouts), os.getenv("PYTHONPATH")]))
    use_stand_ins(job, folder, options.vocab_size, python_path)
    if options.short:
        shorten_iteration(job)
    cost = run_first_iteration(job, folder, options, python_path)
    lines = MEMORY_LINE.findall((folder / "output.txt").read_text(errors="replace"))
    emulated = {int(rank): Memory(float(at_rest), float(peak)) for rank, at_rest, peak in lines}
    if missing := sorted(hardware.keys() - emulated.keys()):
        raise CannotRunError(f"ranks {missing} printed no memory; see {folder / 'output.txt'}")
    is_moe = job.number("--num-experts", 0) > 1
    return Comparison(script.stem, is_moe, hardware, emulated, cost)


def rows_of(comparison):
    """Yield the table's rows. Ranks whose figures are the same to the MiB share one."""
    groups = {}
    for rank, measured in sorted(comparison.hardware.items()):
        groups.setdefault(tuple(map(round, (*measured, *comparison.emulated[rank]))), []).append(
            rank
        )
    title = f"`{comparison.name}`" + (" (MoE)" if comparison.is_moe else "")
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


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for checkout in ("mindspeed_llm", "mindspeed", "megatron_lm"):
        parser.add_argument(checkout, type=lambda text: Path(text).resolve(), help="its checkout")
    parser.add_argument("scripts", nargs="*", default=SCRIPTS, help="paths within MindSpeed-LLM")
    parser.add_argument("--vocab-size", type=int, help="for a script that does not give it")
    parser.add_argument("--timeout", type=int, default=1800, help="in seconds, for each script")
    parser.add_argument("--short", action="store_true", help="run fewer micro-batches")
    parser.add_argument("--log", action="store_true", help="keep each job's event log too")
    return parser.parse_args()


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
    print()
    for run in comparisons:
        print(f"{run.name}: {run.cost}")
    print(*failures, sep="\n")
    return 0 if are_met and not failures else 1


if __name__ == "__main__":
    sys.exit(main())
