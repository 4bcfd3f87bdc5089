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


async def test_autocast_casts_a_weight_once_so_its_gradient_is_summed_in_low_precision(single):
    def gradient():
        weight = torch.ones(1, 1, requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16):
            outputs = [torch.tensor([[value]]) @ weight for value in (1.0, 256.0)]
        sum(output.float().sum() for output in outputs).backward()
        return weight.grad.item()

    async with single() as (rank, _):
        assert await rank.stream.launch(gradient) == 256


def in_a_thread_of_torchs(x):
    unit = torch.jit.CompilationUnit(
        "def twice(x: Tensor):\n    return x.clone() * 2\n"
        "def forked(x: Tensor):\n    return torch.jit.wait(torch.jit.fork(twice, x))\n"
    )
    return unit.forked(x)


AS_ON_THE_CPU = {
    "grad": torch.func.grad(lambda x: x.clone().half().sum()),
    "vmap": torch.vmap(lambda x: x.clone() + 1),
    "trace": lambda x: torch.jit.trace(lambda y: y.clone(), x)(x),
    "fork": in_a_thread_of_torchs,
    "two numbers": lambda x: torch.mul(2.0, 3),
    "a number for a tensor": lambda x: x.long() & 1,
    "meta": lambda x: torch.tensor((x.to("meta").double() @ x.to("meta").double()).itemsize),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", AS_ON_THE_CPU)
async def test_transforms_numbers_and_meta_tensors_work_as_on_the_cpu(single, name):
    function, value = AS_ON_THE_CPU[name], torch.eye(2)
    async with single() as (rank, _):
        result = await rank.stream.launch(function, rank.device.tensor(value))
    torch.testing.assert_close(result, function(value))
