"""Puts notes for the user into the job's log, without starting the runtime.

This module implements `HintHooks`. `import torch` may load it while the job's modules are half
imported, so those are imported only when they are needed.
"""

import re
import sys

from npu_async.dropin import environment
from npu_async.dropin.own_rank import own_rank
from npu_async.errors import loggable
from npu_async.events.sizes import size_in_words
from npu_async.events.source import calling_line

_noted: set[str] = set()


def note(text: str) -> None:
    """Log a text, unless this process has done so before."""
    if text not in _noted:
        from npu_async.dropin.job import wire
        from npu_async.dropin.job.connection import ask_job
        from npu_async.dropin.own_role import own_origin

        _noted.add(text)
        ask_job(wire.Note(own_rank.current(), loggable(text), own_origin()))


def note_missing_backend(device_type: str) -> None:
    """Say what to do about a process group that has no backend for a tensor's type of device."""
    if device_type == "cpu":
        note("hccl takes no CPU tensors; move them to the NPU, or use a gloo group")
    elif "ray" in sys.modules:
        note(
            "only hccl takes NPU tensors, but Ray Train's default is gloo; give the trainer "
            'torch_config=TorchConfig(backend="hccl")'
        )
    else:
        note('only hccl takes NPU tensors; make the group with backend="hccl"')


def note_default_device(chosen: int) -> None:
    """Say that this thread allocates on device 0, although another has chosen a device."""
    note(
        f"a thread that has not called set_device allocates on npu:0{_at(calling_line())}"
        f", although another chose npu:{chosen}; the current device belongs to each thread"
    )


def note_late_choice(first_use: str | None) -> None:
    """Say that the program has chosen a device only after using device 0, at that line."""
    note(
        f"a device was used{_at(first_use)} before set_device, which leaves a context on npu:0 "
        "that takes some of its memory; call set_device first"
    )


def bytes_refused_by_host(error: str) -> int | None:
    """Return the size of the tensor that the host had no room for, if torch's error says so."""
    wanted = re.search(r"DefaultCPUAllocator: .* tried to allocate (\d+) bytes", error)
    return int(wanted[1]) if wanted else None


def note_full_host(nbytes: int) -> None:
    """Say what to do about a tensor that the host has no room for."""
    note(f"the host has no room for {size_in_words(nbytes)}. {environment.advice_on_host_memory()}")


def _at(line: str | None) -> str:
    return f" at {line}" if line else ""
