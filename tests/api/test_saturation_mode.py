"""Saturation mode in the async API."""

import pytest
import torch

import npu_async as npu

LARGEST = 65504
MODES = [{"chip": "310P"}, {"env": {"INF_NAN_MODE_FORCE_DISABLE": "1"}}]


@pytest.mark.parametrize("mode", MODES)
async def test_ops_and_sums_over_ranks_saturate(run, mode):
    async def program(rank):
        launch, tensor = rank.stream.launch, rank.device.tensor([300, 300], torch.float16)
        square = await launch(torch.mul, tensor, tensor)
        fused = await launch(npu.ops.npu_swiglu, tensor)
        summed = rank.device.tensor([40000], torch.float16)
        await rank.world.all_reduce(summed)
        return torch.cat([square, fused, summed]).tolist()

    assert (await run(program, **mode)).results == [[LARGEST] * 4] * 2


async def test_the_scalers_op_goes_by_the_flag(single):
    def overflows_found():
        found = [torch.zeros(1), torch.zeros(1)]
        gradient = torch.full((1,), 1e6).half().float()
        for flag in found:
            torch._amp_foreach_non_finite_check_and_unscale_([gradient], flag, torch.tensor(0.5))
        return torch.cat([*found, gradient]).tolist()

    async with single(**MODES[1]) as (rank, _):
        assert await rank.stream.launch(overflows_found) == [1, 0, LARGEST / 2]
