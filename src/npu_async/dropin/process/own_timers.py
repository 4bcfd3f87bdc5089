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

# In multiples of --skip-after. A thread that polls may be counting towards a limit of its own.
_FOR_POLLING = 3
_HORIZON = 12  # a longer timeout guards against a hang, and nothing is planned for its end
_TO_ACT = 0.5  # seconds, for a thread that has woken
_NOT_THE_PROGRAMS = ("gloo_tcp_loop", "pt_", "TP_")  # torch's
_GLOO_LOOP = [64, 10]  # its thread has no name in older torch, but always waits with these
_MILLISECONDS, _TIMESPEC, _SLEEP, _FUTEX = range(4)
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


def extra_patience(skip_after: float, next_timer: float) -> float:
    """Asked after `skip_after` seconds: how many more to wait. `next_timer` is the emulator's."""
    patience = 0.0
    for seconds, is_main_asleep in _timeouts():
        if seconds <= _HORIZON * skip_after or (is_main_asleep and seconds < next_timer):
            patience = max(patience, (_FOR_POLLING - 1) * skip_after, seconds + _TO_ACT)
    return patience


def _timeouts() -> Iterator[tuple[float, bool]]:
    ours = {each.native_id for each in threading.enumerate() if each.name.startswith("npu_async")}
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended
            if int(thread.name) in ours or (thread / "comm").read_text().startswith(
                _NOT_THE_PROGRAMS
            ):
                continue
            number, *arguments = (thread / "syscall").read_text().split()
            if number == "running":
                yield 0, False
            elif (call := _CALLS.get(int(number))) is not None:
                values = [int(each, 16) for each in arguments]
                if call == (_MILLISECONDS, 3) and values[2:4] == _GLOO_LOOP:
                    continue
                # Python 3.10 sleeps in a `select` of no files.
                is_asleep = call[0] == _SLEEP or (call == (_TIMESPEC, 4) and not values[0])
                if (seconds := _seconds_left(*call, values)) is not None:
                    yield seconds, is_asleep and int(thread.name) == os.getpid()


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
