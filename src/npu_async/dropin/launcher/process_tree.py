"""Ends a process's descendants, however they or their parents have ended."""

import contextlib
import ctypes
import os
import re
import signal
import time
from pathlib import Path

import psutil

from npu_async.dropin.descendants import descendants
from npu_async.settings.real_time import LIMITS

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# They remove the others' shared memory once those are gone, and then leave by themselves.
_JANITORS = ("multiprocessing.resource_tracker", "torch_shm_manager")


def _prctl(option: int, value: int) -> None:
    with contextlib.suppress(AttributeError):  # Linux only
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent ends."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_on_death_of(parent: int, number: signal.Signals) -> None:
    """Have this process get the signal when its parent ends, or now if that has ended."""
    _prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        signal.raise_signal(number)


def exit_status(wait_status: int) -> int:
    """Return the status as a shell gives it: 128 and the number, for a signal."""
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def out_of_memory_kills() -> int:
    """Count the processes that the kernel has killed for memory since it started, in any cgroup."""
    try:
        counted = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
    except OSError:  # /proc may show only processes
        return 0
    return int(counted[1]) if counted else 0


def end(processes: list[psutil.Process], grace: float = LIMITS.process_exit) -> None:
    """Send the processes SIGTERM, and SIGKILL to those that are left after `grace` seconds."""
    for number, seconds in ((signal.SIGTERM, grace), (signal.SIGKILL, LIMITS.process_exit)):
        _send(processes, number)
        processes = _wait_for(processes, seconds)


def kill_at_once(spare: list[psutil.Process]) -> None:
    """Kill all descendants but `spare` and those that clean up, without a word from any of them.

    All are stopped first, so that none runs a handler or sees another one end.
    """
    stopped: list[psutil.Process] = []
    try:
        for _ in range(5):  # one may have been starting another
            known = {*spare, *stopped}
            found = [process for process in descendants() if process not in known]
            if not (running := [process for process in found if not _is_janitor(process)]):
                break
            stopped += running
            _send(running, signal.SIGSTOP)
    finally:
        _send(stopped, signal.SIGKILL)


def _send(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def end_descendants(spare: list[psutil.Process], grace: float = LIMITS.process_exit) -> None:
    """End and reap all descendants but `spare`. Those that clean up shared memory go last."""
    for _ in range(5):  # one may have been starting another
        others = [
            process for process in descendants() if process not in spare and _is_running(process)
        ]
        if not others:
            break
        janitors = list(filter(_is_janitor, others))
        end([process for process in others if process not in janitors], grace)
        end(_wait_for(janitors, LIMITS.process_exit))
    for zombie in descendants():
        if zombie not in spare:
            with contextlib.suppress(ChildProcessError):  # it is another's child
                os.waitpid(zombie.pid, os.WNOHANG)


def _wait_for(processes: list[psutil.Process], seconds: float) -> list[psutil.Process]:
    """Wait for the processes to end, and return those that are still running."""
    deadline = time.monotonic() + seconds
    while (processes := list(filter(_is_running, processes))) and time.monotonic() < deadline:
        time.sleep(0.01)
    return processes


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        # A zombie whose other threads are still ending holds on to its files.
        is_dead = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not is_dead
    return False


def _is_janitor(process: psutil.Process) -> bool:
    """Return whether it is a process that removes shared memory after the others."""
    with contextlib.suppress(psutil.Error):
        return any(name in " ".join(process.cmdline()) for name in _JANITORS)
    return False
