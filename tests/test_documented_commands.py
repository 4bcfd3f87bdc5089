"""Runs the commands of the README and the task pages. test_docs.py runs those of docs/ci.md."""

import re
import shlex
import subprocess
from dataclasses import dataclass

import forked
import pytest
from jobs import QUICK_START, run_forked
from support import ROOT

FENCE = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# The lines of output that are compared with the page, but for their numbers.
HEADLINE = re.compile(r"(npu-async: )?(verdict:|Fits:|Checkpoint every|checked:|ended:).*")
SHORT_SWEEP, FEW_LAYERS = ["--budget", "1"], ["--layers", "1"]


@dataclass
class Example:
    """A block of commands, and the output that the page shows after it."""

    lines: list[str]
    shown: str


def examples_in(page):
    blocks = FENCE.findall((ROOT / page).read_text("utf-8"))
    following = [*blocks[1:], ("", "")]
    return [
        Example(text.replace("\\\n", "").splitlines(), after if kind_after == "text" else "")
        for (kind, text), (kind_after, after) in zip(blocks, following, strict=True)
        if kind == "sh"
    ]


def words_of(line):
    return shlex.split(line, comments=True)


def shortened(words, status):
    """Return the words with a sweep cut to one run, and a model that fits cut to one layer."""
    if words[0] == "explore":
        program = next(index for index, word in enumerate(words) if word.endswith(".py"))
        return [*words[:program], *SHORT_SWEEP, *words[program:]]
    if words[0] == "plan" and status == 0:
        return [*words, *FEW_LAYERS]
    return words


def output_of(line):
    """Run a line in this folder, check its exit status, and return all that it printed."""
    program, *words = words_of(line)
    stated = re.search(r"# exits with (\d+)", line)
    expected = int(stated[1]) if stated else 0
    if program == "npu-async":
        status, out, err = run_forked(shortened(words, expected))
    else:
        # The real `make test` would start this suite again. `.ci/run` runs both of the targets.
        dry_run = ["make", "--dry-run", "-C", ROOT, *words]
        command = dry_run if program == "make" else ["bash", "-c", line]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        status, out, err = done.returncode, done.stdout, done.stderr
    assert status == expected, f"{line}\n{out}\n{err}"
    return out + err


def headlines(text):
    """Return how each of the main lines begins, without its figures."""
    found = filter(None, map(HEADLINE.fullmatch, text.splitlines()))
    return {re.sub(r"\d[\d,.]*", "N", line[0]).partition(" (")[0] for line in found}


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Work in a folder that has the examples and the environment where the pages expect them."""
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    (tmp_path / ".venv/bin").mkdir(parents=True)
    activate = forked.NPU_ASYNC.with_name("activate")
    # A conda environment, as in `make matrix`, has no such script.
    (tmp_path / ".venv/bin/activate").write_text(activate.read_text() if activate.exists() else "")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", ["README.md", "docs/recovery.md", "docs/hangs.md", "docs/scale.md"]
)
def test_each_command_ends_as_the_page_says(page, checkout):
    examples = examples_in(page)
    assert examples
    for example in examples:
        output = "".join(map(output_of, example.lines))
        assert headlines(example.shown) <= headlines(output), output


@pytest.mark.slow
def test_the_test_of_a_recovery_on_the_ci_page_passes(checkout):
    [test] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.DOTALL)
    (checkout / "test_mine.py").write_text(test)
    done = forked.python(
        "-m", "pytest", "--basetemp=temporary", "test_mine.py", PYTHONPATH=QUICK_START
    )
    assert "1 passed" in done.stdout


def test_the_chinese_readme_has_the_commands_and_output_of_the_first_screen():
    chinese = examples_in("README.zh-CN.md")
    first_screen = (ROOT / "README.md").read_text("utf-8").partition("\n## ")[0]
    english = examples_in("README.md")[: first_screen.count("```sh")]
    for ours, theirs in zip(chinese, english, strict=True):
        assert list(map(words_of, ours.lines)) == list(map(words_of, theirs.lines))
        assert theirs.shown.startswith(ours.shown)


def test_the_recovery_code_is_that_of_the_examples():
    page = (ROOT / "docs/recovery-code.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for block, name in zip(blocks, ("checkpoint.py", "train.py"), strict=True):
        source = (ROOT / "docs/examples" / name).read_text()
        assert [line for line in block.splitlines() if line not in source] == []
