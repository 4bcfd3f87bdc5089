"""Works out what a process is called, from whatever its program or its launcher has named it."""

import ctypes
import multiprocessing
import os
import re
import sys
import time
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil

from npu_async.dropin import environment
from npu_async.dropin.job import wire
from npu_async.events.roles import as_role
from npu_async.settings.limits import SECOND

ROLE = "NPU_ASYNC_ROLE"
_DEFAULT_NAMES = """
    MainProcess Process SpawnProcess ForkProcess ForkServerProcess SpawnPoolWorker ForkPoolWorker
    ForkServerPoolWorker
""".split()
# The processes of one role are told apart by numbers, as in "worker-3" and "Worker_DP0_TP1".
_NUMBERING = re.compile(r"(?:[-_:. ]+[A-Z]{0,3}\d+)+$|\d+$")
_TITLE = re.compile(r"(?:\w+::)?([^\s.(:]+)")  # as in "framework::Name.method()"


def own_origin() -> wire.Origin:
    """Return what the job needs to know in order to tell which role this process has."""
    process = multiprocessing.current_process()
    chosen = os.environ.get(ROLE) or _given_name(process) or _actor_class() or _title()
    name = chosen or _function_name(process) or _program_name()
    return wire.Origin(environment.node(), _lineage(), as_role(name), is_chosen=bool(chosen))


def process_age() -> float:
    """Return for how many real seconds this process has existed. Skips move neither figure."""
    now = (ctypes.c_long * 2)()  # A skip moves Python's own clocks, and /proc/uptime may be hidden.
    ctypes.CDLL(None).clock_gettime(time.CLOCK_BOOTTIME, now)
    uptime: float = now[0] + now[1] / SECOND
    start_ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return uptime - start_ticks / os.sysconf("SC_CLK_TCK")


def _given_name(process: BaseProcess) -> str | None:
    """Return the name that the program has given a process of multiprocessing, if it gave one."""
    name = _NUMBERING.sub("", process.name)
    return None if name in _DEFAULT_NAMES else name


def _actor_class() -> str | None:
    """Return the class of a Ray actor. Its title would not do, as that changes with each call."""
    ray = sys.modules.get("ray")
    if ray is None or multiprocessing.parent_process() or not hasattr(ray, "is_initialized"):
        return None
    if not ray.is_initialized():
        return None
    try:
        actor = ray.get_runtime_context().current_actor
    except RuntimeError:  # This is a driver or a task.
        return None
    qualified_name: str = actor._ray_actor_creation_function_descriptor.class_name
    return qualified_name.rpartition(".")[2]


def _title() -> str | None:
    """Return the name in the title that the process has given itself, if it has done so."""
    words = psutil.Process().cmdline()
    if not words or words[0] == sys.orig_argv[0] or words[0] in sys.executable:
        return None
    found = _TITLE.match(words[0])
    return found and _NUMBERING.sub("", found[1])


def _function_name(process: BaseProcess) -> str | None:
    """Return the name of the program's function that a process of multiprocessing runs."""
    fields = vars(process)
    function = fields.get("_target")
    if getattr(function, "__module__", "") == "torch.multiprocessing.spawn":
        function = fields["_args"][0]
    is_a_launchers = (getattr(function, "__module__", None) or "").startswith("torch.")
    return None if is_a_launchers else getattr(function, "__name__", None)


def _program_name() -> str:
    """Return the last name of the module, or the stem of the script, that Python was given."""
    path = Path(sys.argv[0] if sys.argv else "")
    name = path.parent.name if path.stem == "__main__" else path.stem
    return "python" if name.startswith("-") else name


def _lineage() -> tuple[int, ...]:
    """Return this process's pid, and then those of its ancestors."""
    pids = [os.getpid()]
    try:
        while parent := psutil.Process(pids[-1]).ppid():
            pids.append(parent)
    except psutil.Error:  # An ancestor has just ended, or is hidden.
        pass
    return tuple(pids)
