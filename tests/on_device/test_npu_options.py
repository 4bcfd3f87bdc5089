"""The switches of `torch.npu`, its test of the device, and its counts of pinned memory."""

import gc

import pytest
import torch


def test_the_hf32_switches_are_checked_and_shared():
    assert (torch.npu.matmul.allow_hf32, torch.npu.conv.allow_hf32) == (False, True)
    with torch.npu.aclnn.flags(allow_hf32=False):
        assert torch.npu.conv.allow_hf32 is torch.npu.aclnn.allow_hf32 is False
    assert torch.npu.aclnn.allow_hf32 is True
    with pytest.raises(TypeError, match="allow_hf32 must be a bool, but got int"):
        torch.npu.matmul.allow_hf32 = 1


def test_the_cubes_math_type_is_a_member_of_its_enum():
    torch.npu.matmul.cube_math_type = torch.npu.CubeMathType.KEEP_DTYPE
    assert torch.npu.matmul.cube_math_type is torch.npu.CubeMathType.KEEP_DTYPE
    with pytest.raises(TypeError, match="one of Enum CubeMathType"):
        torch.npu.matmul.cube_math_type = 0


def test_an_unknown_switch_is_dropped():
    torch.npu.config.made_up = torch.npu.matmul.allow_tf32 = True
    assert torch.npu.matmul.allow_tf32 is None
    assert not hasattr(torch.npu.config, "made_up")


def test_a_bad_value_sets_none_of_the_options():
    with pytest.raises(ValueError, match="value of ACL_OP_DEBUG_LEVEL should be in"):
        torch.npu.set_option({"MM_BMM_ND_ENABLE": "disable", "ACL_OP_DEBUG_LEVEL": 9})
    assert torch.npu.get_mm_bmm_format_nd()


def test_the_tools_check_their_paths(tmp_path):
    torch.npu.set_aoe(str(tmp_path / "graphs"))
    assert (tmp_path / "graphs").is_dir()
    with pytest.raises(AssertionError, match="path does not exists"):
        torch.npu.set_dump(str(tmp_path / "dump.json"))


@pytest.mark.filterwarnings("ignore:After")
def test_a_deterministic_level_sets_torchs_switch():
    torch.npu.set_deterministic_level(2)
    try:
        assert torch.are_deterministic_algorithms_enabled()
        assert torch.npu._get_deterministic_level() == 2
        with pytest.raises(RuntimeError, match="requires CANN"):
            torch.npu.set_deterministic_level(3)
    finally:
        torch.npu.set_deterministic_level(0)
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_stretch_of_a_model_is_deterministic_in_both_passes():
    seen = []
    inner = torch.npu.enable_deterministic_with_backward(torch.ones(1).npu().requires_grad_()) * 2
    seen.append(torch.are_deterministic_algorithms_enabled())
    inner.register_hook(lambda _: seen.append(torch.are_deterministic_algorithms_enabled()))
    outer = torch.npu.disable_deterministic_with_backward(inner)
    seen.append(torch.are_deterministic_algorithms_enabled())
    outer.backward()
    assert seen == [True, False, True]
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_stress_test_passes_if_it_has_room():
    with torch.npu.device(7):
        assert torch.npu.stress_detect() == 0
        kept = torch.empty(55 << 30, dtype=torch.uint8, device="npu")
        with pytest.warns(UserWarning, match="less than 10 GiB free"):
            assert torch.npu.stress_detect() == 1
        del kept
        assert torch.npu.stress_detect() == 0
    with pytest.warns(UserWarning, match="should be initialized"):
        assert torch.npu.stress_detect("hccs") == 1
    with pytest.warns(UserWarning, match="should be `aic` or `hccs`"):
        assert torch.npu.stress_detect("fans") == 1


def test_pinned_memory_is_counted_in_cached_blocks():
    def growth():
        stats = torch.npu.host_memory_stats()
        return {name: stats[name] - before[name] for name in stats if stats[name] != before[name]}

    gc.collect()
    torch.npu.host_empty_cache()
    torch.npu.reset_peak_host_memory_stats()
    torch.npu.reset_accumulated_host_memory_stats()
    before = torch.npu.host_memory_stats()
    assert before["active_bytes.allocated"] == 0
    for size in (1000, 600):
        pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        assert growth()["active_bytes.current"] == 1024
        del pinned
    assert growth()["active_requests.freed"] == 2
    assert growth()["active_bytes.peak"] == 1024
    assert growth()["num_host_alloc"] == 1, "the second takes the first one's block"
    assert growth()["allocated_bytes.current"] == 1024
    torch.npu.host_empty_cache()
    assert "allocated_bytes.current" not in growth()
    assert growth()["num_host_free"] == 1
