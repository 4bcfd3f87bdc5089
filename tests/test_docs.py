import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import forked
import pytest
from support import ROOT, command

from npu_async.dropin.native.build import library_path
from npu_async.events.schema import EVENT_TYPES

DOCS = ROOT / "docs"
EXAMPLES = DOCS / "examples"
# test_recovery_scripts.py runs the others.
ASYNC_EXAMPLES = [path for path in sorted(EXAMPLES.glob("*.py")) if "npu.run(" in path.read_text()]


@pytest.mark.slow
@pytest.mark.parametrize("example", ASYNC_EXAMPLES, ids=lambda path: path.name)
def test_the_async_example_runs(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = forked.python(example)
    assert done.returncode == 0, done.stderr
    assert done.stderr == ""
    if example.name == "first_fault.py":
        readme = (ROOT / "README.md").read_text()
        assert example.read_text() in readme
        assert done.stdout in readme


@pytest.mark.slow
def test_the_demo_survives_the_example_scenario():
    assert (EXAMPLES / "scenario.toml").read_text() in (DOCS / "faults.md").read_text()
    done = forked.command("demo", "--scenario", EXAMPLES / "scenario.toml")
    assert done.returncode == 0, done.stderr
    assert done.stderr == ""


def test_every_event_is_documented():
    text = (DOCS / "event-log.md").read_text()
    assert [name for name in EVENT_TYPES if f"`{name}`" not in text] == []


def test_the_index_links_to_every_page():
    index = (DOCS / "index.md").read_text()
    assert [page.name for page in DOCS.glob("*.md") if f"({page.name})" not in index] == [
        "index.md"
    ]


@pytest.mark.slow
def test_the_ci_recipe_runs_a_projects_tests_and_reuses_its_cache(tmp_path):
    [recipe] = re.findall(r"```sh\n(.*?)```", (DOCS / "ci.md").read_text(), re.DOTALL)
    (tmp_path / "tests").mkdir()
    test = "import torch, torch_npu\ndef test_it(): assert torch.ones(2).npu(1).sum() == 2"
    (tmp_path / "tests/test_mine.py").write_text(test)
    built = library_path().parent
    shutil.copytree(built, tmp_path / ".npu-async-cache" / built.name)  # as a runner restores it
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["sh", "-ec", recipe], cwd=tmp_path, env=env, capture_output=True, text=True, check=True
    )
    assert "1 passed" in done.stdout
    assert "building" not in done.stderr
    assert command("explain", tmp_path / "run.jsonl").returncode == 0
