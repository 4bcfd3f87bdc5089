"""A parameter that backward does not reach has no gradient, as in torch."""

import pytest
import torch


def two_heads(dtype=torch.float32):
    torch.manual_seed(0)
    model = torch.nn.ModuleList(torch.nn.Linear(2, 1, dtype=dtype) for _ in range(2))
    return model, torch.optim.AdamW(model.parameters(), weight_decay=0.5)


def backward(head, scale=1.0):
    output = head.weight.sum() + head.bias  # the device has no complex matmul
    (output.real.sum() * scale).backward()


def weights(model):
    return [parameter.tolist() for parameter in model.parameters()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("set_to_none", [True, False])
async def test_training_gives_the_weights_of_plain_torch(single, dtype, set_to_none):
    def train(model, optimizer, launch):
        for head in (0, 0, 1, 0):
            launch(optimizer.zero_grad, set_to_none)
            launch(backward, model[head])
            launch(optimizer.step)

    plain, plain_optimizer = two_heads(dtype)
    train(plain, plain_optimizer, lambda function, *args: function(*args))
    async with single() as (rank, _):
        model, optimizer = two_heads(dtype)
        rank.track(model, optimizer)
        train(model, optimizer, rank.stream.launch)
        await rank.device.synchronize()
    assert weights(model) == weights(plain)


async def test_a_launch_sees_none_and_the_host_one_tensor(single):
    async with single() as (rank, _):
        model, optimizer = two_heads()
        rank.track(model, optimizer)
        on_host = model[1].weight.grad
        rank.stream.launch(backward, model[0])
        assert await rank.stream.launch(lambda: model[1].weight.grad) is None
        assert model[1].weight.grad is on_host


def reduce_one_by_one(rank, gradients):
    for gradient in gradients:
        rank.world.all_reduce(gradient, "avg").wait()


def reduce_flat(rank, gradients):
    flat = rank.device.zeros(sum(gradient.numel() for gradient in gradients))

    def unpack():
        parts = flat.split([gradient.numel() for gradient in gradients])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view_as(gradient) / 2)

    rank.stream.launch(lambda: flat.copy_(torch.cat([grad.flatten() for grad in gradients])))
    rank.world.all_reduce(flat).wait()
    rank.stream.launch(unpack)


@pytest.mark.parametrize("reduce", [reduce_one_by_one, reduce_flat])
@pytest.mark.parametrize("scale", [1.0, -0.0])
async def test_an_all_reduce_gives_a_gradient_if_any_rank_has_one(run, reduce, scale):
    async def train(rank):
        model, optimizer = two_heads()
        rank.track(model, optimizer)
        if rank.index == 0:
            rank.stream.launch(backward, model[0], scale)
        reduce(rank, [parameter.grad for parameter in model.parameters()])
        await rank.stream.launch(optimizer.step)
        return weights(model[0]), weights(model[1])

    first, second = (await run(train, check_races=True)).results
    used, unused = first
    initial, _ = two_heads()
    assert first == second
    assert used != weights(initial[0])
    assert unused == weights(initial[1])


async def test_a_gradient_that_is_none_is_not_unsafe(single):
    async with single() as (rank, _):
        model, optimizer = two_heads()
        rank.track(model, optimizer)
        rank.device.mark_all_unsafe()
        await rank.stream.launch(optimizer.zero_grad)
        assert rank.device.is_safe(model[1].weight.grad)
