"""Logs each line at which the program reads a value that is only a stand-in."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_async import patches
from npu_async.dropin.native.load import native
from npu_async.dropin.own_rank import own_rank
from npu_async.events.source import calling_line, innermost_line
from npu_async.ops.values import Values

_noted: set[tuple[str | None, str | None]] = set()


def note_read() -> None:
    """Log the line that this thread is at, unless this process has done so before."""
    source, within = lines = calling_line(), innermost_line()
    if lines not in _noted:
        # `import torch` may load this module while those of the job are half imported.
        from npu_async.dropin.job import wire
        from npu_async.dropin.job.connection import tell_job

        _noted.add(lines)
        tell_job(wire.ReadStandIn(own_rank.current(), source, None if within == source else within))


def watch_reads() -> None:
    """Cover the two ways to read a host tensor that are no op."""
    patches.wrap("torch:Tensor.tolist", functools.partial(_watched, copies=True))
    patches.wrap("torch:Tensor.numpy", functools.partial(_watched, copies=False))


def _watched(read: Callable[..., Any], copies: bool) -> Callable[..., Any]:
    @functools.wraps(read)
    def watched(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not native.is_program_reading(tensor):
            return read(tensor, *args, **kwargs)
        if not tensor.is_cpu and (copies or kwargs.get("force")):
            tensor = tensor.detach().cpu()
        values = native.values_of(tensor) if tensor.is_cpu else Values.KNOWN
        if values != Values.KNOWN:
            note_read()
        if values == Values.ABSENT and copies:
            tensor = tensor.detach().clone()  # If that is small, it gets stand-ins and not zeros.
        return read(tensor, *args, **kwargs)

    return watched
