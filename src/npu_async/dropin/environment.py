"""The variables by which a job's processes find it, and what they say before any is started."""

import functools
import os
import socket
import sys
from multiprocessing import context
from multiprocessing.process import BaseProcess
from pathlib import Path

import msgspec

from npu_async import autoload
from npu_async.dropin.machine import set_up_machine
from npu_async.events.base import RunSettings
from npu_async.settings.chips import DEFAULT_CHIP, Chip, find_chip
from npu_async.settings.fold import Fold
from npu_async.settings.variables.reading import read_variables
from npu_async.settings.visible import Visible, visible_devices

JOB = autoload.JOB
NODE = "NPU_ASYNC_NODE"
CHIP = "NPU_ASYNC_CHIP"
DEVICES = "NPU_ASYNC_DEVICES"
SHAPES_ONLY = "NPU_ASYNC_SHAPES_ONLY"
EXPERT_SKEW = "NPU_ASYNC_EXPERT_SKEW"
FOLD = "NPU_ASYNC_FOLD"
# This is 1 in a job by shapes that no other node can join, and which may therefore be folded.
MAY_FOLD = "NPU_ASYNC_MAY_FOLD"
# This is ASKED:TAKEN, the ports of a folded job's launcher. The first is 0 if it was given none.
MOVED_PORT = "NPU_ASYNC_MOVED_PORT"
TEMPORARY = "NPU_ASYNC_TEMPORARY"
SHIM_PATH = "NPU_ASYNC_SITE"  # npu_async.pth reads it
MASK = "ASCEND_RT_VISIBLE_DEVICES"
UPSTREAM = "NPU_ASYNC_UPSTREAM"  # a checkout, whose test helpers the emulated package lends
MODULE_FLAG = "-m"  # before a module's name, in place of a script's path
DEFAULT_DEVICES = 8
# `npu-async` of this very Python, without the working directory on its path.
COMMAND = (
    sys.executable,
    "-c",
    "import sys; sys.path[:] = filter(None, sys.path); sys.argv[0] = 'npu-async'; "
    "from _npu_async_command import main; main()",
)
SHIM = Path(__file__).with_name("shim")
_STARTED_PROCESSES = (context.SpawnProcess, context.ForkProcess, context.ForkServerProcess)


def enter_job(address: str, settings: RunSettings, library: Path) -> None:
    """Let this process and its children find `torch_npu`, and through it the job."""
    may_fold = settings.shapes_only and os.path.isabs(address)
    own = [str(SHIM), str(set_up_machine(library.parent, has_remote_shells=not may_fold))]
    paths = [*own, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(paths))
    os.environ[SHIM_PATH] = os.pathsep.join(own)
    os.environ.update({JOB: address, CHIP: settings.chip, DEVICES: str(settings.devices)})
    os.environ[SHAPES_ONLY] = str(int(settings.shapes_only))
    os.environ[EXPERT_SKEW] = str(settings.expert_skew)
    os.environ[FOLD] = msgspec.json.encode(settings.fold).decode()
    os.environ[MAY_FOLD] = str(int(may_fold))
    os.environ.setdefault(NODE, os.urandom(4).hex())
    sys.path[:0] = own


def node() -> str:
    """Return the name of this node. Each `run` is one, and so is each of its torchrun agents."""
    return f"{os.environ.get(NODE) or socket.gethostname()}/{os.environ.get('GROUP_RANK', 0)}"


def chip() -> Chip:
    return find_chip(os.environ.get(CHIP, DEFAULT_CHIP))


def is_shapes_only() -> bool:
    """Return whether the job runs with no values in its large tensors."""
    return os.environ.get(SHAPES_ONLY) == "1"


def fold() -> Fold | None:
    """Return which ranks are real, or None unless a few processes stand for all."""
    return _decoded_fold(os.environ.get(FOLD, "null"))


@functools.lru_cache(1)
def _decoded_fold(text: str) -> Fold | None:
    decoded: Fold | None = msgspec.json.decode(text, type=Fold | None)
    return decoded


def advice_on_host_memory() -> str:
    """Say what to do about a job that the host has too little memory for."""
    if is_shapes_only():
        return "Each process takes some even by shapes, so use fewer ranks or loader workers"
    return "Device tensors take the host's memory here, but with --shapes-only large ones take none"


def expert_skew() -> float:
    return float(os.environ.get(EXPERT_SKEW, 1))


def installed_devices() -> int:
    return int(os.environ.get(DEVICES, DEFAULT_DEVICES))


def visible() -> Visible:
    """Return the devices that `ASCEND_RT_VISIBLE_DEVICES` now leaves to this process."""
    return visible_devices(os.environ.get(MASK), installed_devices())


def rank_id() -> int:
    """Return `RANK` as torch_npu's native errors give it: -1 if it is no number."""
    text = os.environ.get("RANK", "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else -1


def likely_rank(process: BaseProcess) -> int:
    """Guess the rank of a process that uses a device before `init_process_group` says it."""
    if rank_id() >= 0:
        return rank_id()
    if not isinstance(process, _STARTED_PROCESSES):
        return 0
    fields = vars(process)
    if getattr(fields["_target"], "__module__", "") == "torch.multiprocessing.spawn":
        return int(fields["_args"][1])
    return 0


def warnings_are_shown() -> bool:
    """Return whether torch_npu would print its warnings in this process."""
    names = "TORCH_NPU_WARNING_DISABLE", "TORCH_NPU_DISABLED_WARNING"
    return rank_id() <= 0 and read_variables(os.environ).of_either_name(*names) != 1
