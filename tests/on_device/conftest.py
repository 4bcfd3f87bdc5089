"""These tests use `npu` tensors directly. Run them with `npu-async run -- pytest`."""

import pytest
import torch

from npu_async.dropin.native.load import native
from npu_async.dropin.process.state import state


@pytest.fixture
def always_queue(monkeypatch):
    """Make every op take the way that it would behind a stuck collective."""
    launches = state.session().launches
    admit = launches.admit
    monkeypatch.setattr(launches, "open_gate", lambda: None)
    monkeypatch.setattr(launches, "admit", lambda op, blocking: blocking and admit(op, True))
    torch.npu.synchronize()


@pytest.fixture(params=["at once", "queued"])
def either_way(request):
    """Run a test twice: with ops that run at once, and with ops that are queued."""
    if request.param == "queued":
        request.getfixturevalue("always_queue")


@pytest.fixture
def workspaces_apart(monkeypatch):
    """Keep the ops' workspaces out of the allocator's statistics, as TASK_QUEUE_ENABLE=2 does."""
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    native.forget_rulings()
    yield
    native.forget_rulings()
