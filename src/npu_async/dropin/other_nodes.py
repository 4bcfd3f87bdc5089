"""Keeps the torchrun of a job that runs by shapes on one machine from turning to other nodes.

`sitecustomize` loads this file as the interpreter starts, since torchrun need not import torch_npu.
So it imports at first only what `witness.py` may.
"""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

from npu_async.patches import wrap


def fold_torchrun() -> None:
    """Have torchrun start only the real ranks, if this process turns out to be one."""
    with contextlib.suppress(RuntimeError):  # This may be another Python than the job's.
        wrap("torch.distributed.launcher.api:launch_agent", _folding, lazily=True)


def _folding(launch_agent: Callable[..., Any]) -> Callable[..., Any]:
    def launch_real_ranks(*args: Any, **options: Any) -> Any:
        torchrun = importlib.import_module("npu_async.dropin.launcher.torchrun")
        return torchrun.launch(launch_agent, *args, **options)

    return launch_real_ranks
