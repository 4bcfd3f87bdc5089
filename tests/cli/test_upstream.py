"""`npu-async upstream`, on a checkout of this test's own making."""

import json

import pytest
from support import command

pytestmark = pytest.mark.slow
TESTS = """
import pytest, torch
from torch_npu.testing.testcase import TWO

def test_passes(): assert torch.ones(2).npu().sum() == TWO
def test_fails(): assert TWO == 3
def test_skips(): pytest.skip()
"""


def test_it_lends_the_checkouts_helpers_and_counts_each_outcome(tmp_path):
    files = {"torch_npu/testing/testcase.py": "TWO = 2", "test/npu/test_some.py": TESTS}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "list").write_bytes(b"\xef\xbb\xbfnpu/test_some\r\n")
    done = command("upstream", "--json", "--src", tmp_path, f"@{tmp_path / 'list'}")
    assert json.loads(done.stdout)["total"] == {"passed": 1, "failed": 1, "skipped": 1}
    assert done.returncode == 1
    missing = command("upstream", "--src", tmp_path, "npu/test_other")
    assert (missing.returncode, "no test/npu/test_other.py" in missing.stderr) == (2, True)
