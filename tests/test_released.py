"""Files that a release wrote, in `released/`, open whole."""

import pytest
import torch
from support import TESTS

import npu_async as npu

RELEASED = TESTS / "released"


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*.jsonl")), ids=lambda p: p.stem)
def test_logs_of_a_release_replay_as_they_ran(path):
    result = npu.replay(path)
    assert (result.difference, result.events) == (None, len(npu.read_log(path)))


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
