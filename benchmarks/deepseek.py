"""Plans MindSpeed-LLM's launch script for DeepSeek-V3 on 512 ranks, and prints what that costs.

    python benchmarks/deepseek.py MINDSPEED_LLM MINDSPEED MEGATRON_LM [NAME=VALUE]...

Run it with the Python that has that stack's requirements and npu-async. A copy of the script is
planned, in which only the lines for the data, the tokenizer and the initial weights differ.
"""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path

import psutil
from measure import BIN, check, cpu_seconds_of_children, summed_pss

SCRIPT = "examples/mcore/deepseek3/pretrain_deepseek3_671b_4k_A3_ptd.sh"
# Each pattern of the script, and what takes its place. This tokenizer adds one token of its own.
STAND_INS = {
    r"--data-path \S+": "--mock-data",
    r"--handler-name \S+": "",
    r"--tokenizer-type \S+": "--tokenizer-type NullTokenizer",
    r"--tokenizer-name-or-path \S+": "",
    r"--vocab-size 129280": "--vocab-size 129279",
    r"--enable-hf2mg-convert": "",
    r"--load \S+": "",
    r"(?m)^CKPT_SAVE_DIR=.*": "CKPT_SAVE_DIR=checkpoints",
}
SECONDS_BETWEEN_SAMPLES = 5


def with_stand_ins(script, settings):
    """Return the script's text with stand-ins, and with other values for the named variables."""
    changes = dict(STAND_INS)
    for setting in settings:
        changes[rf"(?m)^{re.escape(setting.partition('=')[0])}=.*"] = setting
    for pattern, replacement in changes.items():
        script, count = re.subn(pattern, replacement, script)
        check(count == 1, f"the script has {pattern} {count} times")
    return script


def plan(script, options):
    """Plan the script, and return the status and the peak of the host's memory."""
    checkouts = options.mindspeed_llm, options.mindspeed, options.megatron_lm
    python_path = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), *map(str, checkouts)]))
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PATH": path, "PYTHONPATH": python_path, "HF_HUB_OFFLINE": "1"}
    words = [BIN / "npu-async", "plan", "--chip", "A3", "--", "bash", script]
    job, peak = psutil.Popen(words, cwd=options.mindspeed_llm, env=variables), 0
    while job.poll() is None:
        peak = max(peak, summed_pss(job))
        time.sleep(SECONDS_BETWEEN_SAMPLES)
    return job.returncode, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for checkout in ("mindspeed_llm", "mindspeed", "megatron_lm"):
        parser.add_argument(checkout, type=lambda text: Path(text).resolve(), help="its checkout")
    parser.add_argument("settings", nargs="*", help="for a shorter job, such as GBS=512")
    options = parser.parse_args()
    text = with_stand_ins((options.mindspeed_llm / SCRIPT).read_text(), options.settings)
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, Path(SCRIPT).name)
        script.write_text(text)
        began = time.monotonic()
        status, peak = plan(script, options)
    seconds, cpu_seconds = time.monotonic() - began, cpu_seconds_of_children()
    print(f"{seconds:.0f} s, {cpu_seconds:.0f} s of CPU time, {peak / 2**30:.1f} GiB of memory")
    check(status in (0, 1), f"the plan has no answer, and exited with {status}")


if __name__ == "__main__":
    main()
