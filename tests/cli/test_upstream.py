"""`npu-async upstream`, on a checkout of this test's own making."""

import json
import shutil
import socket

import pytest
from support import command

from npu_async.cli import isolation

pytestmark = pytest.mark.slow
needs_namespaces = pytest.mark.skipif(not isolation.can_isolate(), reason="it needs namespaces")
TESTS = """
import pytest, torch, unittest
from torch_npu.testing.testcase import TWO

def test_passes(): assert torch.ones(2).npu().sum() == TWO
def test_fails(): assert TWO == 3
def test_skips(): pytest.skip()

class TestThatLooksUpItsMethod(unittest.TestCase):
    def __init__(self, name):
        super().__init__(name)
        self.method = getattr(self, name)

    def test_is_collected(self): assert self.method == self.test_is_collected
"""


OFF_THE_NETWORK = """
import pytest, socket

def test_there_is_only_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]

def test_loopback_works():
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()

def test_the_machines_own_ports_are_out_of_reach():
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", {port}))
"""


@needs_namespaces
def test_the_tests_are_kept_off_the_network(tmp_path):
    (tmp_path / "test").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as outside:
        port = outside.getsockname()[1]
        (tmp_path / "test/test_net.py").write_text(OFF_THE_NETWORK.format(port=port))
        done = command("upstream", "--json", "--src", tmp_path, "test_net")
    assert json.loads(done.stdout)["total"] == {"passed": 3}


@pytest.mark.skipif(isolation.has_only_loopback(), reason="this machine has no network")
def test_with_a_network_and_no_unshare_nothing_runs(tmp_path, monkeypatch):
    (tmp_path / "test").mkdir()
    (tmp_path / "test/test_none.py").touch()
    (tmp_path / "env").symlink_to(shutil.which("env"))
    monkeypatch.setenv("PATH", str(tmp_path))
    done = command("upstream", "--src", tmp_path, "test_none")
    assert done.returncode == 2
    assert "must be kept off the network" in done.stderr


@needs_namespaces
def test_it_lends_the_checkouts_helpers_and_counts_each_outcome(tmp_path):
    files = {"torch_npu/testing/testcase.py": "TWO = 2", "test/npu/test_some.py": TESTS}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "list").write_bytes(b"\xef\xbb\xbfnpu/test_some\r\n")
    done = command("upstream", "--json", "--src", tmp_path, f"@{tmp_path / 'list'}")
    assert json.loads(done.stdout)["total"] == {"passed": 2, "failed": 1, "skipped": 1}
    assert done.returncode == 1
    missing = command("upstream", "--src", tmp_path, "npu/test_other")
    assert missing.returncode == 2
    assert "no test/npu/test_other.py" in missing.stderr
