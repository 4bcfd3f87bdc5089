"""What real processes see of the links' model, and of the faults that slow a job down."""

import pytest
from jobs import PROGRAMS, faults

import npu_async as npu
from npu_async.settings.limits import SECOND

pytestmark = pytest.mark.slow
LONG_TRANSFERS = PROGRAMS / "long_transfers.py"


def test_by_shapes_neither_a_transfer_nor_a_slowdown_takes_real_time(job):
    slowdowns = ["slow:rank=1,factor=1000000", "slow-link:rank=0,peer=1,factor=4,step=2"]
    done = job("--shapes-only", "--nproc=2", *faults(*slowdowns), LONG_TRANSFERS)
    assert [event.spec for event in done.log.find("fault.injected")] == slowdowns
    ended = done.log.find("work.ended")
    assert [event.state for event in ended] == ["completed"] * 80
    # The model gives them 77 s. A skip of the clock would show here too.
    assert ended[-1].t_ns - ended[0].t_ns < 20 * SECOND
    assert "a slow rank or link changes no wall time" in done.err
    assert npu.explain(done.path).verdict == "ok"
