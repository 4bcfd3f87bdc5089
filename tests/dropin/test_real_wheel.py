"""With the real torch-npu installed and no CANN, `import torch` fails. The emulator must not."""

import os
import sys
from pathlib import Path

import pytest
from jobs import NPU_ASYNC, case
from nodes import free_port
from support import ROOT, python

REAL = Path(sys.prefix, "real-torch-npu")  # `make test` installs it there, off the path
ALL_REDUCE = case("launched", "all_reduce")
SHOWS_ITSELF = (
    "import importlib.metadata as m, torch, torch_npu;"
    "print(m.version('torch_npu').partition('+')[2], torch.ones(2).npu().sum().item())"
)
PLUGIN_TEST = """
import torch

async def test_cluster(npu_cluster):
    await npu_cluster.run(lambda rank: rank.world.barrier())

def test_script(npu_script, tmp_path):
    (script := tmp_path / "s.py").write_text("import torch; print(torch.ones(1).npu().item())")
    assert npu_script(script).stdout == "1.0\\n"
"""
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not REAL.exists() and "CI" not in os.environ, reason=f"no {REAL}"),
]


def beside_it(*words, **env):
    """Run Python with the real torch_npu on its path, check its status, and return stdout."""
    done = python(*words, **{"PYTHONPATH": str(REAL), "GLOO_SOCKET_IFNAME": "lo"} | env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_outside_a_job_it_is_left_alone():
    done = python("-c", "import torch", PYTHONPATH=str(REAL))
    assert "Failed to load the backend extension: torch_npu" in done.stderr


def test_holding_it_back_reaches_no_other_program():
    program = "import npu_async, torch, os; print(os.environ.get('TORCH_DEVICE_BACKEND_AUTOLOAD'))"
    assert beside_it("-c", program) == "None\n"


def test_run_and_its_launchers():
    assert beside_it(NPU_ASYNC, "run", "--", "python", "-c", SHOWS_ITSELF) == "npu.async 2.0\n"
    torchrun = "torchrun", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    for launcher in (("--nproc", 2), ("--", *torchrun, "--nproc-per-node=2")):
        assert beside_it(NPU_ASYNC, "run", *launcher, *ALL_REDUCE) == "sum 2.0\n" * 2


def test_a_sourced_cann_environment_changes_nothing(tmp_path):
    (tmp_path / "acl.py").write_text("raise ImportError('the real one')")
    cann = {"ASCEND_HOME_PATH": str(tmp_path), "PYTHONPATH": f"{tmp_path}:{REAL}"}
    program = f"import acl; {SHOWS_ITSELF}"
    assert beside_it(NPU_ASYNC, "run", "--", "python", "-c", program, **cann) == "npu.async 2.0\n"
    program = f"import npu_async; npu_async.install(); {program}"
    assert beside_it("-c", program, **cann) == "npu.async 2.0\n"


def test_the_demo_the_async_api_and_install(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "bit for bit" in beside_it(NPU_ASYNC, "demo", "--ranks", 2)
    assert "device.error" in beside_it(ROOT / "docs/examples/first_fault.py")
    program = f"import npu_async, torch; npu_async.install(); {SHOWS_ITSELF}"
    assert beside_it("-c", program) == "npu.async 2.0\n"


def test_the_plugin(tmp_path):
    (test := tmp_path / "test_mine.py").write_text(PLUGIN_TEST)
    assert "2 passed" in beside_it("-m", "pytest", "--asyncio-mode=auto", test)


def test_once_another_torch_npu_is_imported_install_says_what_to_do(tmp_path):
    (tmp_path / "torch_npu.py").touch()
    program = "import torch_npu, npu_async; npu_async.install()"
    done = python("-c", program, PYTHONPATH=str(tmp_path))
    assert "Call npu_async.install() before importing torch" in done.stderr
