"""Notices that a job is about to exhaust the host's memory, while it can still be ended in order.

Otherwise the kernel would kill a process of its own choice, which may not even be the job's.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from npu_async.errors import InputError
from npu_async.events.sizes import size_in_words

LIMIT_VARIABLE = "NPU_ASYNC_HOST_MEMORY"
_UNITS = {"M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_LEAST_RESERVE = 64 << 20  # for the kernel, and for ending the job
_LOOKS_AHEAD = 2  # The job must be able to grow for so many more looks, as it did since the last.
# A job that holds less than both of these is not to blame for a shortage.
_BLAMED_SHARE, _BLAMED_BYTES = 0.25, 2 << 30
_FASTEST_GROWTH = 100 << 30  # bytes a second, by which a roomy host needs fewer looks
_SECONDS_BETWEEN_COUNTS = 0.25  # of the job's processes, which takes a walk over all of /proc


class Room(NamedTuple):
    """A limit on memory, and the bytes that are left under it."""

    name: str
    limit: int
    left: int


class _GroupFiles(NamedTuple):
    """Names the files of a control group's memory, and the statistics that count its cache."""

    limit: str
    usage: str
    cache: tuple[str, ...]


_VERSION_1 = _GroupFiles(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_VERSION_2 = _GroupFiles("memory.max", "memory.current", ("active_file", "inactive_file"))


class Host:
    """Reads how much memory is left on the machine, and in each control group of this process."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        total = self._machine().limit
        self._groups = [
            (folder, files)
            for folder, files in self._control_groups()
            if 0 < _number_in(folder / files.limit) < total
        ]

    def tightest(self) -> Room:
        """Return the limit under which the least is left. The kernel can free cached files."""
        rooms = [self._machine()]
        for folder, files in self._groups:
            with contextlib.suppress(OSError):  # the group may have been removed
                statistics = _fields_in(folder / "memory.stat")
                cache = sum(statistics.get(name, 0) for name in files.cache)
                if limit := _number_in(folder / files.limit):
                    left = limit - _number_in(folder / files.usage) + cache
                    rooms.append(Room("its control group", limit, left + self._swap_of(folder)))
        return min(rooms, key=lambda room: room.left)

    def _machine(self) -> Room:
        if not (kibibytes := self._machine_kibibytes()):
            # Free memory is no measure of what is left, since it leaves the cached files out.
            installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            return Room("this machine", installed, installed)
        total = kibibytes["MemTotal"] + kibibytes.get("SwapTotal", 0)
        left = kibibytes["MemAvailable"] + kibibytes.get("SwapFree", 0)
        return Room("this machine", total << 10, left << 10)

    def _machine_kibibytes(self) -> dict[str, int]:
        """Return the kernel's figures, or none if /proc shows only processes."""
        try:
            return _fields_in(self._root / "proc/meminfo")
        except OSError:
            return {}

    def _swap_of(self, group: Path) -> int:
        """Return how many more bytes of a control group can go to swap."""
        left = self._machine_kibibytes().get("SwapFree", 0) << 10
        if left and (group / "memory.swap.max").exists():
            if (group / "memory.swap.max").read_text().strip() != "max":
                limit, used = (
                    _number_in(group / f"memory.swap.{end}") for end in ("max", "current")
                )
                left = min(left, limit - used)
        elif left and (both := _number_in(group / "memory.memsw.limit_in_bytes")):
            swapped = _number_in(group / "memory.memsw.usage_in_bytes")
            swapped -= _number_in(group / _VERSION_1.usage)
            left = min(left, both - _number_in(group / _VERSION_1.limit) - swapped)
        return max(left, 0)

    def _control_groups(self) -> Iterator[tuple[Path, _GroupFiles]]:
        """Yield this process's groups and their ancestors. A container sees its own as the top."""
        try:
            memberships = (self._root / "proc/self/cgroup").read_text().splitlines()
        except OSError:
            return
        for membership in memberships:
            _, controllers, path = membership.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            top = self._root / "sys/fs/cgroup" / controllers
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                yield top / group, _VERSION_1 if controllers else _VERSION_2


class MemoryGuard:
    """Is asked often whether the job has to be ended."""

    def __init__(self, processes: Callable[[], list[psutil.Process]], host: Host) -> None:
        """`processes` returns the job's."""
        self._find_processes = processes
        self._host = host
        self._own_limit = own_limit()
        self._left = host.tightest().left
        self._processes: list[psutil.Process] = []
        self._count_at = self._look_at = 0.0

    def shortage(self) -> str | None:
        """Say what the job is about to exhaust, if anything."""
        if self._own_limit is None and time.monotonic() < self._look_at:
            return None
        room = self._host.tightest()
        self._look_at = time.monotonic() + room.left / _FASTEST_GROWTH
        taken, self._left = self._left - room.left, room.left
        # What the job takes at a stroke says little of its next moments, so it counts only so far.
        reserve = _LEAST_RESERVE + min(_LOOKS_AHEAD * max(taken, 0), room.limit // 20)
        if room.left < reserve:
            blamed = min(int(room.limit * _BLAMED_SHARE), _BLAMED_BYTES)
            if held := self._held_above(blamed):
                return (
                    f"it holds {size_in_words(held)} of the host's memory, and {room.name} has "
                    f"only {size_in_words(max(room.left, 0))} of {size_in_words(room.limit)} left"
                )
        if self._own_limit is not None and (held := self._held_above(self._own_limit)):
            allowed = size_in_words(self._own_limit)
            return (
                f"it holds {size_in_words(held)} of the host's memory, and {LIMIT_VARIABLE} "
                f"allows {allowed}"
            )
        return None

    def _held_above(self, nbytes: int) -> int | None:
        """Return the bytes that the job holds, if they are more than so many.

        The quick count takes a page that forked ranks share once for each, so it is only a bound.
        """
        if time.monotonic() >= self._count_at:
            self._processes = self._find_processes()
            self._count_at = time.monotonic() + _SECONDS_BETWEEN_COUNTS
        if self._sum_over_processes("status", ("RssAnon", "RssShmem", "VmSwap")) <= nbytes:
            return None
        held = self._sum_over_processes("smaps_rollup", ("Pss_Anon", "Pss_Shmem", "SwapPss"), "Pss")
        return held if held > nbytes else None

    def _sum_over_processes(self, file: str, names: tuple[str, ...], otherwise: str = "") -> int:
        """Add up fields of a file in /proc. A kernel that lacks the first has `otherwise`."""
        total = 0
        for process in self._processes:
            with contextlib.suppress(OSError):  # it has ended
                kibibytes = _fields_in(Path(f"/proc/{process.pid}/{file}"))
                wanted = names if names[0] in kibibytes else (otherwise,)
                total += sum(kibibytes.get(name, 0) for name in wanted) << 10
        return total


def own_limit() -> int | None:
    """Return the bytes that the user allows the job, if they have set a limit."""
    if not (text := os.environ.get(LIMIT_VARIABLE)):
        return None
    size = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([MGT])(?:I?B)?", text.upper())
    if size is None or not float(size[1]):
        raise InputError(f"{LIMIT_VARIABLE} must be a size such as 512M or 8G, not {text!r}")
    return int(float(size[1]) * _UNITS[size[2]])


def _fields_in(path: Path) -> dict[str, int]:
    """Read the kernel's lines of a name and a number."""
    lines = (line.split() for line in path.read_text(errors="replace").splitlines())
    return {
        words[0].rstrip(":"): int(words[1]) for words in lines if words[1:] and words[1].isdecimal()
    }


def _number_in(path: Path) -> int:
    """Read a file of one number. It is 0 if the file is missing, or says "max"."""
    try:
        return int(path.read_text())
    except (OSError, ValueError):
        return 0
