"""What `explain` and the report say of memory, on logs of the async API and on written ones."""

import pytest
from report_logs import event, out_of_memory, reported, write_log

import npu_async as npu
from npu_async.analysis.report.memory_curves import MemoryCurves


def test_a_caught_error_names_its_request_its_limit_and_the_largest_tensors(tmp_path):
    log = out_of_memory(tmp_path / "log")
    assert npu.replay(log).difference is None
    explanation = npu.explain(log)
    [shortage] = explanation.out_of_memory
    assert explanation.verdict == "ok"
    assert shortage.ranks == (1,)
    assert shortage.requested == 200 << 20
    assert "report_logs.py:" in shortage.source
    assert shortage.details[0].endswith("by the process's memory fraction")
    assert "400.00 MiB in 4 tensors: " in shortage.details[-1]
    assert "report_logs.py:" in shortage.details[-1]
    assert "communicators" not in reported(log, explanation)[0], "a field of raw JSON"


@pytest.mark.parametrize("allocations", [3, 5000])
def test_the_chart_is_of_the_highest_step_and_keeps_its_peak_however_long(tmp_path, allocations):
    def batch(first_block, nbytes):
        changes = [0] * allocations + [-1 - back for back in range(allocations)]
        fields = {"first_block": first_block, "requests": [[nbytes, 1, 0, 0]], "changes": changes}
        return event("call.blocks", 0, **fields)

    step = event("kernel.step", 0)
    events = [batch(1, 10), step, batch(10_000, 30), step, batch(20_000, 20)]
    curves = MemoryCurves()
    for logged in npu.read_log(write_log(tmp_path / "log", events)):
        curves.feed(logged)
    [rank] = curves.highest_of_each_rank()
    assert rank.best().step == 1
    assert max(rank.best().points) == 30 * allocations
    assert len(rank.best().points) <= 513
