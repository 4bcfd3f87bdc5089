"""Finds the processes that descend from this one."""

import contextlib
import os

import psutil


def descendants() -> list[psutil.Process]:
    """Return this process's descendants.

    psutil's own walk reads the time of boot, which a /proc that shows only processes lacks.
    """
    children, found = _children_by_parent(), []
    pids = children.pop(os.getpid(), [])
    while pids:
        pid = pids.pop()
        pids += children.pop(pid, [])
        with contextlib.suppress(psutil.Error):  # it has ended
            found.append(psutil.Process(pid))
    return found


def _children_by_parent() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for pid in psutil.pids():
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
            parent = int(file.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(pid)
    return children
