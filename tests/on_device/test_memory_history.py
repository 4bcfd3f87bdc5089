"""`_record_memory_history`, and the snapshots that torch's own viewer reads."""

import pickle

import pytest
import torch
from torch.cuda import _memory_viz

memory = torch.npu.memory


@pytest.fixture(autouse=True)
def no_recording_afterwards():
    yield
    memory._record_memory_history(None)


def make_tensor(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="npu")


def own_trace(snapshot):
    return snapshot["device_traces"][torch.npu.current_device()]


def test_a_snapshot_has_each_step_with_its_frames_and_the_viewer_opens_it(tmp_path):
    torch.npu.empty_cache()
    memory._record_memory_history()
    kept = make_tensor(77)
    make_tensor(300_000_001)
    with pytest.raises(torch.OutOfMemoryError):
        make_tensor(1 << 40)
    memory._dump_snapshot(tmp_path / "snapshot")
    snapshot = pickle.loads((tmp_path / "snapshot").read_bytes())
    trace = own_trace(snapshot)
    steps = [entry for entry in trace if entry["size"] == 300_000_001]
    assert [entry["action"] for entry in steps] == ["alloc", "free_requested", "free_completed"]
    assert steps[0]["frames"][0]["name"] == "make_tensor"
    assert steps[0]["frames"][0]["filename"] == __file__
    assert {"segment_alloc", "segment_free"} <= {entry["action"] for entry in trace}
    assert trace[-1]["action"] == "oom"
    assert trace[-1]["size"] == 1 << 40
    assert "make_tensor" in _memory_viz.memory(snapshot, format_flamegraph=str)
    assert "raise OutOfMemoryError" in _memory_viz.trace(snapshot)
    assert "total_allocated" in _memory_viz.segsum(snapshot)
    assert "<html" in _memory_viz.trace_plot(snapshot)
    del kept


def test_the_history_keeps_only_the_latest_entries_and_ends_when_told():
    memory._record_memory_history(context=None, max_entries=4)
    for nbytes in range(1, 400):
        make_tensor(nbytes)
    trace = own_trace(memory._snapshot())
    assert [entry["size"] for entry in trace] == [398, 399, 399, 399]
    assert [entry["frames"] for entry in trace] == [[]] * 4
    memory._record_memory_history(None)
    make_tensor(1)
    assert own_trace(memory._snapshot()) == []


def test_an_unknown_mode_is_refused():
    with pytest.raises(RuntimeError, match="expected state to be 'state', 'all', or None"):
        memory._record_memory_history("some")
