import pytest
from jobs import case


@pytest.mark.slow
def test_ops_on_dtensors_give_what_they_give_on_whole_tensors(job):
    done = job("--nproc", 2, *case("sharded_ops", "check"))
    assert done.out.split() == ["checked"] * 2
