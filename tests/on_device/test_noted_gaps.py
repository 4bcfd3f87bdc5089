"""What is not emulated and raises nothing is noted when a script meets it."""

import pytest
import torch

import torch_npu
from npu_async.dropin import notes
from npu_async.dropin.native.values import IssuedOp
from npu_async.dropin.process import launches
from npu_async.dropin.process.state import state


@pytest.fixture
def noted(monkeypatch):
    """Return a function that gives the notes of this test as one text."""
    monkeypatch.setattr(notes, "_noted", set())
    return lambda: "\n".join(notes._noted)


def test_a_limit_on_cores(noted):
    stream = torch.npu.Stream()
    torch.npu.set_stream_limit(stream, 4, 8)
    torch.npu.reset_stream_limit(stream)
    assert "a limit on cores" in noted()


def test_swapped_memory(noted):
    assert torch_npu.empty_with_swapped_memory([4], dtype=torch.half, device="npu").shape == (4,)
    assert "empty_with_swapped_memory takes the device's memory" in noted()


@pytest.mark.parametrize(("context", "stacks"), [("all", "python"), ("alloc", "all")])
def test_stacks_that_a_snapshot_lacks(noted, context, stacks):
    torch.npu.memory._record_memory_history(context="alloc", stacks="python")
    assert noted() == ""
    torch.npu.memory._record_memory_history(context=context, stacks=stacks)
    torch.npu.memory._record_memory_history(None)
    assert "a memory snapshot has no C++ frames" in noted()


def test_attention_under_the_flops_counter(noted):
    query, counter = torch.ones(1, 1, 16, 16).half().npu(), torch_npu.utils.FlopsCounter()
    counter.start()
    try:
        query @ query
        assert noted() == ""
        torch_npu.npu_fusion_attention(query, query, query, 1, "BNSD")
    finally:
        counter.stop()
    assert "FlopsCounter leaves out npu_fusion_attention" in noted()


def test_a_wait_for_the_memory_of_queued_ops(noted, monkeypatch):
    torch.npu.synchronize()
    monkeypatch.setattr(launches, "_MAX_QUEUED_BYTES", -1)
    launches_of_process = state.session().launches
    assert launches_of_process.admit(IssuedOp("add", 0, 0), blocking=False)
    assert "the host waits for a stream" in noted()
