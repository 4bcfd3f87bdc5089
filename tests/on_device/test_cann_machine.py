"""What frameworks look for on a machine with CANN."""

import importlib.metadata
import json
import os
import pickle
from pathlib import Path

import pytest
import torch

import torch_npu


def test_cann_and_the_package_say_their_versions():
    from torch_npu.npu.utils import _is_gte_cann_version
    from torch_npu.utils.collect_env import get_cann_version

    [info] = Path(os.environ["ASCEND_HOME_PATH"]).glob("*-linux/ascend_toolkit_install.info")
    assert f"\nversion={get_cann_version()}\n" in info.read_text()
    assert torch_npu.utils.get_cann_version() == torch.version.cann == get_cann_version()
    assert torch_npu.utils.get_cann_version("CAN") == ""
    assert _is_gte_cann_version("8.3.RC1") is True
    assert _is_gte_cann_version("10.0.0") is False
    assert importlib.metadata.version("torch-npu") == torch_npu.version.__version__
    assert torch_npu.__version__.split("+")[0] == torch.__version__.split("+")[0]


def test_a_name_exists_only_if_upstream_has_it():
    for module in (torch_npu, torch.npu, torch_npu.optim, torch_npu.profiler, torch_npu.asd):
        assert not hasattr(module, "npu_made_up")
    for module in (torch_npu, torch.ops.npu):
        assert not hasattr(module.npu_prompt_flash_attention, "made_up")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("torch_npu.profiler.made_up")


def test_small_calls_that_frameworks_make():
    assert torch.equal(torch.npu.get_rng_state("cuda:1"), torch.npu.get_rng_state(1))
    assert torch.qint8 in torch_npu.unsupported_dtype
    assert torch.npu.utils.npu_check_overflow(torch.tensor([1, torch.inf]).npu())
    assert not torch.npu.utils.npu_check_overflow(1.0)
    torch.npu.memory._set_allocator_settings("release_lock_on_npumalloc:True")
    with pytest.raises(ValueError, match="unsupported setting: roundup_power2_divisions"):
        torch.npu.memory._set_allocator_settings("roundup_power2_divisions:[256:1,512:2]")
    with pytest.raises(ValueError, match="Unrecognized key 'typo'"):
        torch.npu.memory._set_allocator_settings("expandable_segments:True,typo:1")
    cores = os.sched_getaffinity(0)
    torch_npu.utils.set_thread_affinity([min(cores), min(cores)])
    assert os.sched_getaffinity(0) == {min(cores)}
    torch_npu.utils.reset_thread_affinity()
    assert os.sched_getaffinity(0) == cores
    own = torch.ones(4)
    assert own.pin_memory().is_pinned()  # until then torch does not ask the device
    torch.npu.npurt().npuHostRegister(own.data_ptr(), 16, 0)
    assert own.is_pinned()
    torch.npu.npurt().npuHostUnregister(own.data_ptr())
    assert not own.is_pinned()


def test_flops_are_counted_with_and_without_pauses():
    x, counter = torch.ones(4, 4).npu(), torch_npu.utils.FlopsCounter()
    for action in (counter.start, counter.pause, counter.resume):
        action()
        x @ x
    counts = counter.get_flops()
    counter.stop()
    assert counts == [2 * 128, 3 * 128]


def test_a_snapshot_adds_up_to_the_statistics(tmp_path):
    kept = torch.empty(3_000_000, dtype=torch.uint8, device="npu")
    torch.npu.memory._dump_snapshot(tmp_path / "snapshot")
    everything = pickle.loads((tmp_path / "snapshot").read_bytes())["segments"]
    segments = [segment for segment in everything if segment["device"] == kept.device.index]
    assert sum(segment["total_size"] for segment in segments) == torch.npu.memory_reserved()
    assert sum(segment["allocated_size"] for segment in segments) == torch.npu.memory_allocated()
    assert 3_000_000 in [
        block["requested_size"] for segment in segments for block in segment["blocks"]
    ]


def test_the_profiler_writes_a_trace_of_the_active_steps(tmp_path):
    profiler = torch_npu.profiler
    with profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        schedule=profiler.schedule(wait=1, active=2, repeat=1),
        on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path), "me"),
        experimental_config=profiler._ExperimentalConfig(profiler.ProfilerLevel.Level1),
    ) as running:
        for _ in range(4):
            torch_npu.npu_swiglu(torch.ones(4).npu())
            running.step()
    [trace] = tmp_path.glob("me_*_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json")
    names = [event["name"] for event in json.loads(trace.read_text())]
    assert names.count("npu::npu_swiglu") == 2
    assert not hasattr(running, "key_averages")
