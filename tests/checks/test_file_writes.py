import gc
import subprocess
import sys

import pytest

from npu_async.checks.damage import file_writes

COUNTS_HOOKS = """
import sys
import npu_async as npu
from npu_async.cli.demo_job import Training

async def train():
    async with npu.Cluster(2, faults=["uce:rank=1,collective=3,target=param"]) as cluster:
        await Training(cluster, seed=0).run()

sys.addaudithook(lambda event, _: event == "sys.addaudithook" and print("added"))
for _ in range(3):
    npu.run(train)
"""


class Listener:
    def __init__(self, paths):
        self.paths = paths
        file_writes.listen(self.note)

    def note(self, path):
        self.paths.append(path)


def test_each_listener_hears_of_writes_and_renames_while_it_lives(tmp_path):
    first, second = [], []
    listeners = [Listener(first), Listener(second)]
    draft, final = tmp_path / "draft", tmp_path / "final"
    draft.write_text("weights")
    draft.read_text()
    listeners.pop()
    gc.collect()
    draft.rename(final)
    assert first == [str(draft), str(final)]
    assert second == [str(draft)]


@pytest.mark.slow
def test_damaged_clusters_share_one_audit_hook():
    assert subprocess.check_output([sys.executable, "-c", COUNTS_HOOKS], text=True) == "added\n"
