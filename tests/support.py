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
ZERO_COPY = {"TORCH_HCCL_ZERO_COPY": 1, "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"}


def needs(feature):
    """Return a decorator that skips a test where torch is too old to have this dotted name."""
    try:
        pkgutil.resolve_name(feature)
    except (AttributeError, ImportError):
        return pytest.mark.skip(f"torch {torch.__version__} has no {feature}")
    return lambda test: test


def mode(number):
    """Return the environment that sets the watchdog's mode of error handling."""
    return {"TORCH_HCCL_ASYNC_ERROR_HANDLING": number}


def nothing():
    """Do nothing, as a function to launch."""
    pass


async def error_of(awaitable):
    """Await something, and return the text of its RuntimeError, or None if it raises none."""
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
    """Stop, reconnect and restart all these ranks' devices, each step on all at once."""
    await asyncio.gather(*(rank.stop_device() for rank in ranks))
    await asyncio.gather(*(rank.reinit_process_group(None, rebuild_link) for rank in ranks))
    await asyncio.gather(*(rank.restart_device() for rank in ranks))


def tracked_model(rank):
    """Return a small model and its optimizer, both on the rank's device."""
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    rank.track(model, optimizer)
    return model, optimizer


def launch_step(rank, model, optimizer):
    """Launch one training step, and return the launch of the optimizer's update."""
    rank.stream.launch(optimizer.zero_grad)
    rank.stream.launch(lambda x: model(x).square().sum().backward(), rank.device.tensor([1.0] * 4))
    return rank.stream.launch(optimizer.step)


def names(events):
    return [event.event for event in events]


def python(*args, **env):
    """Run Python to its end, with `env` added to the environment, and capture its output."""
    return subprocess.run(
        [sys.executable, *map(str, args)],
        capture_output=True,
        text=True,
        env={**os.environ, **env},
        check=False,
    )


def command(*args):
    """Run `npu-async` to its end, and capture its output."""
    return python(Path(sys.executable).with_name("npu-async"), *args)
