"""A launched function obeys the same rules of the device as a script's ops."""

import pytest
import torch
from torch.nn.functional import gelu

VALUES = [-2.0, 0.5, 3.0]


@pytest.mark.parametrize(("variable", "form"), [(0, "tanh"), (1, "none")])
async def test_gelu_has_the_form_that_the_variable_chooses(single, variable, form):
    async with single(env={"TORCH_NPU_USE_COMPATIBLE_IMPL": variable}) as (rank, _):
        result = await rank.stream.launch(gelu, rank.device.tensor(VALUES))
        assert torch.equal(result, gelu(torch.tensor(VALUES), approximate=form))


async def test_double_gives_float_with_one_warning(single):
    async with single() as (rank, _):
        tensor = rank.device.tensor([1, 2])
        with pytest.warns(UserWarning, match="do not support double dtype") as caught:
            result = await rank.stream.launch(lambda x: x.double().double() * 2, tensor)
        assert (result.dtype, result.tolist(), len(caught)) == (torch.float32, [2, 4], 1)
        assert tensor.double().dtype is torch.float64  # outside a launch it is the host's op


async def test_channels_last_is_refused(single):
    async with single() as (rank, _):
        image = rank.device.tensor(torch.ones(1, 2, 3, 3))
        with pytest.raises(RuntimeError, match="Only contiguous_format or preserve_format"):
            await rank.stream.launch(lambda x: x.to(memory_format=torch.channels_last), image)
