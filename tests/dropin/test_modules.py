"""`-m MODULE` runs a module as Python does, be it the user's or an installed one."""

import json
import subprocess
import sys

import pytest
from jobs import faults, run_forked

import npu_async as npu

pytestmark = pytest.mark.slow
INTRODUCES_ITSELF = """
import sys
from . import NAME
print(NAME, sys.argv, sys.path[0], __name__, __package__, __spec__.name, __file__, __cached__)
print(vars(sys.modules["__main__"]) is globals())
"""
TRAINS = """
import torch
import torch_npu
torch.manual_seed(0)
model, ones = torch.nn.Linear(4, 4).npu(), torch.ones(2, 4, device="npu")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    model(ones).sum().backward(); optimizer.step(); torch.npu.synchronize()
"""
TRAINING_LINE = "trainer/main.py:8"


@pytest.fixture
def installed(tmp_path):
    """Give the search path of a package that lies where pip would put it."""
    package = tmp_path / "site-packages/trainer"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("NAME = 'trainer'")
    (package / "__main__.py").write_text(INTRODUCES_ITSELF)
    (package / "main.py").write_text(TRAINS)
    return {"PYTHONPATH": str(package.parent)}


def test_a_package_sees_what_it_does_under_python(installed):
    words = ("-m", "trainer", "--nproc", "-m")
    python = subprocess.run([sys.executable, *words], env=installed, capture_output=True, text=True)
    status, out, err = run_forked(("run", "--nproc", 1, *words), **installed)
    assert status == 0, err
    assert out == python.stdout
    assert out.startswith("trainer [")


def test_an_installed_module_is_blamed_at_its_own_line(job, installed):
    words = ("--nproc", 1, *faults("ecc:rank=0,step=2"), "-m", "trainer.main")
    done = job(*words, status=1, **installed)
    assert npu.explain(done.log).verdict == "device-fault"
    assert done.log.find("program.end")[0].source == TRAINING_LINE
    lines = {call.source for call in done.log.find("call.synchronize") if not call.at_exit}
    assert lines == {TRAINING_LINE}


def test_a_module_is_planned_and_explored(installed, tmp_path):
    status, out, err = run_forked(("plan", "--json", "-m", "trainer.main"), **installed)
    assert status == 0, err
    assert json.loads(out)["fits"] == "yes"

    sweep = ("--nproc", 1, "--kinds", "ecc", "--budget", 1, "--out", tmp_path / "failures")
    status, out, err = run_forked(("explore", *sweep, "-m", "trainer.main"), **installed)
    assert status == 1, err
    assert "crash-1.toml -m trainer.main" in out


@pytest.mark.parametrize(
    ("name", "status", "phrase"),
    [
        ("absent.main", 2, "absent.main: no such module"),
        (__file__, 2, "is a script, and needs no -m"),
        ("trainer.absent", 1, "No module named trainer.absent"),
    ],
)
def test_a_module_that_is_not_there_is_named(installed, name, status, phrase):
    found, _, err = run_forked(("run", "--nproc", 1, "-m", name), **installed)
    assert found == status
    assert phrase in err
