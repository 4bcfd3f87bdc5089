"""Each file here runs one stack, from the environment of that name that `make clients` made."""

import itertools
import os
import subprocess
from pathlib import Path

import pytest
from jobs import QUICK_START, FinishedJob, replayed
from nodes import one_node
from support import ROOT

TINY_MODELS = Path(__file__).with_name("programs") / "tiny_models.py"


class Client:
    """Runs commands in one stack's environment, on a node with no way out."""

    def __init__(self, name, folder, node):
        self.folder = folder
        self._node = node
        self._numbers = itertools.count()
        self._bin = ROOT / ".clients" / name / "bin"
        assert self._bin.exists(), f"run `make clients CLIENTS={name}`"

    def on_cpu(self, *words, status=0):
        """Run a command outside the emulator, and check its exit status."""
        env = os.environ | {
            "PATH": f"{self._bin}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.folder),
            "PYTHONPATH": str(QUICK_START),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        }
        command = [*self._node.enter, *map(str, words)]
        done = subprocess.run(command, env=env, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == status, f"{done.stdout[-4000:]}\n{done.stderr[-8000:]}"
        return done

    def on_npu(self, *words, status=0):
        """Run a command under `npu-async run`, and replay its log."""
        path = self.folder / f"job{next(self._numbers)}.jsonl"
        done = self.on_cpu(
            "npu-async", "run", "--timeout", 220, "--log", path, *words, status=status
        )
        return FinishedJob(done.stdout, done.stderr, replayed(path), path)


@pytest.fixture(scope="module")
def client(request, tmp_path_factory):
    """Give the test file's client, whose folder has the models `dense` and `moe`, and `data`."""
    name = request.path.stem.removeprefix("test_")
    with one_node() as node:
        made = Client(name, tmp_path_factory.mktemp(name), node)
        made.on_cpu("python", TINY_MODELS)
        yield made
