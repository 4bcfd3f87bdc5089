import sys

import pytest
from jobs import case


@pytest.mark.slow
def test_ops_on_dtensors_give_what_they_give_on_whole_tensors(job):
    done = job("--nproc", 2, *case("sharded_ops", "check"))
    assert done.out.split() == ["checked"] * 2


@pytest.mark.slow
def test_importing_torch_npu_does_not_import_dtensor(job):
    code = "import sys, torch_npu; print('torch.distributed.tensor' in sys.modules)"
    assert job("--", sys.executable, "-c", code).out.split() == ["False"]
