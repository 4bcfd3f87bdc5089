"""A sweep imports a job's libraries once, unless one of them could tell."""

import json

import pytest
from jobs import run_forked

pytestmark = pytest.mark.slow
RANKS = 2
SCRIPT = """\
import os
import torch
import torch.distributed as dist
import harmless
{before}
import library

torch.npu.set_device(int(os.environ["RANK"]))
dist.init_process_group("hccl")
tensor = torch.full((2,), float(library.VALUE), device="npu")
for _ in range(4):
    dist.all_reduce(tensor)
print(tensor.tolist())
{after}
"""
COUNTS_ITS_IMPORTS = "with open(__file__ + '.imports', 'a') as file:\n    file.write('.')\n"


def sweep(folder, library, before="", after="", budget=1):
    """Sweep a script that has this library, and return the report and what the command has said."""
    (installed := folder / "site-packages").mkdir(parents=True)
    (installed / "harmless.py").write_text(COUNTS_ITS_IMPORTS)
    (installed / "library.py").write_text(f"import os, sys\n{COUNTS_ITS_IMPORTS}{library}")
    (script := folder / "script.py").write_text(SCRIPT.format(before=before, after=after))
    options = "--json", "--nproc", RANKS, "--kinds", "slow", "--budget", budget, "--out", folder
    status, out, err = run_forked(("explore", *options, script, "7"), PYTHONPATH=installed)
    assert status == 0, err
    return json.loads(out), err


def imports_of(folder, module):
    return len((folder / "site-packages" / f"{module}.py.imports").read_text())


def test_a_library_is_imported_by_no_run_of_the_sweep(tmp_path):
    library = "os.environ.setdefault('OWN', '1')\nVALUE = int(dict(os.environ)['OWN'])"
    report, said = sweep(tmp_path, library, budget=3)
    assert report["runs"] == 3
    assert "anew" not in said
    by_the_first_run, by_the_fork_server = RANKS, 1
    assert imports_of(tmp_path, "library") == by_the_first_run + by_the_fork_server


@pytest.mark.parametrize(
    ("library", "before", "reason"),
    [
        ("VALUE = int(os.getenv('RANK', 0))", "", "reads RANK"),
        ("VALUE = int(os.getenv('SET', 0))", "os.environ['SET'] = '1'", "reads SET"),
        ("VALUE = int('7' in sys.argv)", "", "reads the program's arguments"),
        ("import torch\nVALUE = 1\ntorch.npu.init()", "", "uses a device"),
        (
            "from threading import Event, Thread\nVALUE = 1\n"
            "Thread(target=Event().wait, daemon=True).start()",
            "",
            "starts a thread",
        ),
        ("import signal\nVALUE = 1\nsignal.signal(15, print)", "", "sets a signal's handler"),
        (
            "import tempfile\nVALUE = 1\nKEPT = tempfile.TemporaryDirectory()",
            "",
            "makes a temporary",
        ),
        ("import torch\nVALUE = torch.given", "torch.given = 1", "raises AttributeError"),
    ],
)
def test_a_library_that_could_tell_is_left_to_each_rank(tmp_path, library, before, reason):
    _, said = sweep(tmp_path, library, before)
    assert f"each run imports library anew, since it {reason}" in said
    assert imports_of(tmp_path, "harmless") < imports_of(tmp_path, "library")


def test_nothing_is_imported_ahead_if_that_changes_the_result(tmp_path):
    library = "import torch\nVALUE = getattr(torch, 'given', 0)"
    report, said = sweep(tmp_path, library, before="torch.given = 1")
    assert "each run imports the program's libraries anew" in said
    assert [tried["outcome"] for tried in report["tried"]] == ["survived"]


def test_a_failure_that_only_early_imports_cause_is_none(tmp_path):
    library = "import torch\nVALUE, WAS_GIVEN = 1, hasattr(torch, 'given')"
    has_a_fault = "'slow' in open(os.environ['NPU_ASYNC_TRIAL']).readline()"
    after = f"assert library.WAS_GIVEN or not {has_a_fault}"
    report, said = sweep(tmp_path, library, "torch.given = 1", after, budget=2)
    assert "a run has failed only when it began with them" in said
    assert [tried["outcome"] for tried in report["tried"]] == ["survived"] * 2


def test_a_library_that_ends_the_process_outside_a_rank_does_not_end_the_sweep(tmp_path):
    library = "import torch\nVALUE = 1\nif not hasattr(torch, 'given'):\n    os._exit(3)"
    report, said = sweep(tmp_path, library, "torch.given = 1")
    assert "they do not load outside a rank" in said
    assert report["runs"] == 1
