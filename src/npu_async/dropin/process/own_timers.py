"""How long a blocked program's other threads may yet act on timers of their own.

The kernel says which system call each thread is in, and with what timeout, for native threads too.
"""

import contextlib
import os
import platform
import struct
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# In multiples of --skip-after. A thread that polls may be counting towards a limit of its own.
_FOR_POLLING = 3
_HORIZON = 12  # a longer timeout guards against a hang, and nothing is planned for its end
_TO_ACT = 0.5  # seconds, for a thread that has woken
_NOT_THE_PROGRAMS = ("gloo_tcp_loop", "pt_", "TP_")  # torch's
_POLL_PERIOD = 1.0  # seconds; a thread that sleeps no longer is polling
_MILLISECONDS, _TIMESPEC, _SLEEP, _FUTEX, _CHILD = range(5)
_GLOO_LOOP = (_MILLISECONDS, 3), [64, 10]  # how its thread waits, which has no name in older torch
# By system call: the form of its timeout, and which argument has it.
_CALLS = {
    "x86_64": {
        7: (_MILLISECONDS, 2),  # poll
        23: (_TIMESPEC, 4),  # select
        35: (_TIMESPEC, 0),  # nanosleep
        61: (_CHILD, 0),  # wait4
        202: (_FUTEX, 3),
        230: (_SLEEP, 2),  # clock_nanosleep
        232: (_MILLISECONDS, 3),  # epoll_wait
        247: (_CHILD, 0),  # waitid
        270: (_TIMESPEC, 4),  # pselect6
        271: (_TIMESPEC, 2),  # ppoll
        281: (_MILLISECONDS, 3),  # epoll_pwait
    },
    "aarch64": {
        22: (_MILLISECONDS, 3),  # epoll_pwait
        72: (_TIMESPEC, 4),  # pselect6
        73: (_TIMESPEC, 2),  # ppoll
        95: (_CHILD, 0),  # waitid
        98: (_FUTEX, 3),
        101: (_TIMESPEC, 0),  # nanosleep
        115: (_SLEEP, 2),  # clock_nanosleep
        260: (_CHILD, 0),  # wait4
    },
}.get(platform.machine(), {})
_FUTEX_WAIT_UNTIL, _FUTEX_REALTIME = 9, 256


class _Wait(NamedTuple):
    seconds: float  # that are left, at most
    is_planned: bool = False  # a sleep or a child's run, which ends by itself
    is_main_asleep: bool = False


def extra_patience(skip_after: float, next_timer: float, waited: float, is_first: bool) -> float:
    """How many more seconds to wait, before asking again. `next_timer` is the emulator's."""
    patience, horizon = 0.0, _HORIZON * skip_after
    for wait in _waits():
        if is_first and wait.seconds <= horizon:
            patience = max(patience, (_FOR_POLLING - 1) * skip_after, wait.seconds + _TO_ACT)
        elif (is_first and wait.is_main_asleep and wait.seconds < next_timer) or (
            wait.is_planned and waited + wait.seconds <= horizon
        ):
            patience = max(patience, wait.seconds + _TO_ACT)
    return patience


def _waits() -> Iterator[_Wait]:
    ours = {each.native_id for each in threading.enumerate() if each.name.startswith("npu_async")}
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended, or this kernel does not say
            is_torchs = (thread / "comm").read_text().startswith(_NOT_THE_PROGRAMS)
            if int(thread.name) not in ours and not is_torchs and (wait := _wait_of(thread)):
                yield wait


def _wait_of(thread: Path) -> _Wait | None:
    number, *arguments = (thread / "syscall").read_text().split()
    if number == "running":
        return _Wait(0)
    if (call := _CALLS.get(int(number))) is None:
        return None
    if call[0] == _CHILD:
        return _Wait(0, is_planned=True)
    values = [int(each, 16) for each in arguments]
    if (call, values[2:4]) == _GLOO_LOOP or (seconds := _seconds_left(*call, values)) is None:
        return None
    # Python 3.10 sleeps in a `select` of no files.
    is_asleep = call[0] == _SLEEP or (call == (_TIMESPEC, 4) and not values[0])
    is_main = int(thread.name) == os.getpid()
    return _Wait(seconds, is_asleep and seconds > _POLL_PERIOD, is_asleep and is_main)


def _seconds_left(form: int, index: int, arguments: list[int]) -> float | None:
    """At most. None if the call has no timeout."""
    value = arguments[index]
    if form == _MILLISECONDS:
        return None if value & 1 << 31 else (value & 0xFFFFFFFF) / 1000
    if not value:
        return None
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        whole, nanoseconds = struct.unpack("qq", os.pread(memory.fileno(), 16, value))
    seconds: float = whole + nanoseconds / 1e9
    if form == _SLEEP and arguments[1]:
        return seconds - time.clock_gettime(arguments[0])
    if form == _FUTEX and arguments[1] & 0x7F == _FUTEX_WAIT_UNTIL:
        return seconds - (time.time() if arguments[1] & _FUTEX_REALTIME else time.monotonic())
    return seconds
