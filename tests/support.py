import asyncio
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SECOND = 1_000_000_000
TESTS = Path(__file__).parent
ROOT = TESTS.parent


def needs(feature):
    """Skips a test where torch is too old to have this dotted name."""
    try:
        pkgutil.resolve_name(feature)
    except (AttributeError, ImportError):
        return pytest.mark.skip(f"torch {torch.__version__} has no {feature}")
    return lambda test: test


def mode(number):
    return {"TORCH_HCCL_ASYNC_ERROR_HANDLING": number}


def nothing():
    pass


async def error_of(awaitable):
    """The RuntimeError's text, or None."""
    try:
        await awaitable
    except RuntimeError as error:
        return str(error)
    return None


async def one_all_reduce(rank):
    tensor = rank.device.tensor([1.0, 2.0])
    await rank.world.all_reduce(tensor)
    return tensor.tolist()


async def two_all_reduces(rank):
    await one_all_reduce(rank)
    return await one_all_reduce(rank)


async def recover(ranks, rebuild_link=False):
    await asyncio.gather(*(rank.stop_device() for rank in ranks))
    await asyncio.gather(*(rank.reinit_process_group(None, rebuild_link) for rank in ranks))
    await asyncio.gather(*(rank.restart_device() for rank in ranks))


def tracked_model(rank):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    rank.track(model, optimizer)
    return model, optimizer


def launch_step(rank, model, optimizer):
    rank.stream.launch(optimizer.zero_grad)
    rank.stream.launch(lambda x: model(x).square().sum().backward(), rank.device.tensor([1.0] * 4))
    return rank.stream.launch(optimizer.step)


def names(events):
    return [event.event for event in events]


def python(*args, **env):
    return subprocess.run(
        [sys.executable, *map(str, args)],
        capture_output=True,
        text=True,
        env={**os.environ, **env},
        check=False,
    )


def command(*args):
    return python(Path(sys.executable).with_name("npu-async"), *args)
