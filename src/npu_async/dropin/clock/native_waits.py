"""Finds the timers of native code, which keep real time when the job's clock skips.

The kernel says which system call each thread is in, and with what timeout.
"""

import contextlib
import os
import platform
import struct
import time
from pathlib import Path

from npu_async.dropin.clock.threads import Thread

_NOT_THE_PROGRAMS = (b"gloo_tcp_loop", b"pt_", b"TP_", b"npu_async_pages")  # torch's, and ours
_MILLISECONDS, _TIMESPEC, _SLEEP, _FUTEX = range(4)
_GLOO_LOOP = (_MILLISECONDS, 3), [64, 10]  # how its thread waits, which has no name in older torch
# By system call: the form of its timeout, and which argument has it.
_CALLS = {
    "x86_64": {
        7: (_MILLISECONDS, 2),  # poll
        23: (_TIMESPEC, 4),  # select
        35: (_TIMESPEC, 0),  # nanosleep
        202: (_FUTEX, 3),
        230: (_SLEEP, 2),  # clock_nanosleep
        232: (_MILLISECONDS, 3),  # epoll_wait
        270: (_TIMESPEC, 4),  # pselect6
        271: (_TIMESPEC, 2),  # ppoll
        281: (_MILLISECONDS, 3),  # epoll_pwait
    },
    "aarch64": {
        22: (_MILLISECONDS, 3),  # epoll_pwait
        72: (_TIMESPEC, 4),  # pselect6
        73: (_TIMESPEC, 2),  # ppoll
        98: (_FUTEX, 3),
        101: (_TIMESPEC, 0),  # nanosleep
        115: (_SLEEP, 2),  # clock_nanosleep
    },
}.get(platform.machine(), {})
_FUTEX_WAIT_UNTIL, _FUTEX_REALTIME = 9, 256


def timer_of(thread: Thread) -> float | None:
    """Return the seconds that are left, at most, if a thread of the program is in a timed wait."""
    with contextlib.suppress(OSError):  # it has ended, or this kernel does not say
        if Path(thread.folder, "comm").read_bytes().startswith(_NOT_THE_PROGRAMS):
            return None
        number, arguments = _system_call(thread)
        call = _CALLS.get(number)
        if call is not None and (call, arguments[2:4]) != _GLOO_LOOP:
            return _seconds_left(thread, *call, arguments)
    return None


def waits_for_a_lock(thread: Thread) -> bool:
    """Return whether it may wait for another thread, and not for a file, socket or child.

    That is assumed of a thread that is in no system call, or cannot be inspected.
    """
    with contextlib.suppress(OSError):
        number, _ = _system_call(thread)
        return number < 0 or _CALLS.get(number) == (_FUTEX, 3)
    return True


def _system_call(thread: Thread) -> tuple[int, list[int]]:
    """Return the number and arguments of the thread's system call, or -1 if it is in none."""
    number, *arguments = Path(thread.folder, "syscall").read_text().split()
    return -1 if number == "running" else int(number), [int(value, 16) for value in arguments]


def _seconds_left(thread: Thread, form: int, index: int, arguments: list[int]) -> float | None:
    """Return what is left of the timeout in the argument at `index`, or None if it has none."""
    value = arguments[index]
    if form == _MILLISECONDS:
        return None if value & 1 << 31 else (value & 0xFFFFFFFF) / 1000
    if not value:
        return None
    with open(f"{thread.folder}/mem", "rb", buffering=0) as memory:
        whole, nanoseconds = struct.unpack("qq", os.pread(memory.fileno(), 16, value))
    seconds: float = whole + nanoseconds / 1e9
    if form == _SLEEP and arguments[1]:
        return seconds - time.clock_gettime(arguments[0])
    if form == _FUTEX and arguments[1] & 0x7F == _FUTEX_WAIT_UNTIL:
        return seconds - (time.time() if arguments[1] & _FUTEX_REALTIME else time.monotonic())
    return seconds
