"""Files that a release wrote, in `released/`, open whole."""

import pytest
import torch
from support import TESTS

import npu_async as npu

RELEASED = TESTS / "released"


@pytest.mark.parametrize("name", ["connect_timeout", "uce_recovery"])
def test_a_log_replays_if_no_rule_that_it_needs_has_changed(name):
    path = RELEASED / f"{name}.jsonl"
    result = npu.replay(path)
    assert (result.difference, result.events) == (None, len(npu.read_log(path)))


def test_a_log_that_a_corrected_rule_makes_differ_says_how_to_record_it_anew():
    difference = npu.replay(RELEASED / "retry_failed_in_a_step.jsonl").difference
    assert "the log has fault.injected where the replay gives kernel.ended" in difference
    assert "from an earlier release, 0.1.0" in difference
    assert "To record it anew, run the same program" in difference


def test_a_scenario_of_a_release_loads():
    assert list(map(str, npu.load_scenario(RELEASED / "scenario.toml"))) == [
        "uce:rank=1,step=2,target=param",
        "link:rank=0,peer=2,collective=6,seconds=0.05",
    ]


async def test_a_checkpoint_of_a_release_loads(single):
    async with single() as (rank, _):
        rank.device.allow_internal_format = True
        saved = await rank.device.load(RELEASED / "checkpoint.pt")
        values = torch.arange(24.0).view(4, 6)
        assert (saved["plain"].tolist(), saved["step"]) == (values.tolist(), 7)
        assert saved["row"].data_ptr() == saved["plain"][1].data_ptr()
        assert saved["weight"].tolist() == values.tolist()
        assert rank.device.format_of(saved["weight"]) is npu.Format.FRACTAL_NZ
