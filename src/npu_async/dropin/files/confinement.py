"""What a process asks of the kernel, so that it and its descendants cannot write real files."""

import contextlib
import ctypes
import os
import stat
from collections.abc import Iterable
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)

_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _PR_SET_PTRACER = 22, 38, 0x59616D61
_SECCOMP_MODE_FILTER = 2
_INSTRUCTION_BYTES = 8

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # Landlock's, on every architecture
_ASK_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_MAKE_AND_REMOVE = sum(1 << bit for bit in range(4, 13))


class _Filter(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


class _PathRule(ctypes.Structure):
    """The kernel's is packed, which leaves out only this one's padding at the end."""

    _fields_ = (("rights", ctypes.c_uint64), ("file", ctypes.c_int32))


def allow_tracing_by(tracer: int) -> None:
    """Let a process that is no ancestor attach, which Yama otherwise forbids."""
    with contextlib.suppress(OSError):  # This kernel has no Yama.
        _prctl(_PR_SET_PTRACER, tracer)


def filter_system_calls(instructions: bytes) -> None:
    """Install a seccomp filter for this thread and all that it starts. It cannot be removed."""
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    program = _Filter(len(instructions) // _INSTRUCTION_BYTES, instructions)
    _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program))


def forbid_writes_outside(own: Iterable[Path], existing: Iterable[Path]) -> None:
    """Have Landlock refuse every change but those below `own`, and writes to `existing` files.

    This guards against a mistake of the tracer's, so a kernel without it is no obstacle. Its first
    version is of no use, since that forbids every move from one folder to another.
    """
    version = _libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION)
    if version < 2:
        return
    writes = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    changes = writes | _MAKE_AND_REMOVE | _REFER
    handled = ctypes.c_uint64(changes)
    size = ctypes.c_size_t(ctypes.sizeof(handled))
    ruleset = _checked(_libc.syscall(_CREATE_RULESET, ctypes.byref(handled), size, 0))
    try:
        for path in own:
            _allow(ruleset, path, changes if path.is_dir() else writes)
        for path in existing:
            with contextlib.suppress(OSError):  # It has no name, and so Landlock ignores it.
                _allow(ruleset, path, writes)
        _checked(_libc.syscall(_RESTRICT_SELF, ruleset, 0))
    finally:
        os.close(ruleset)


def inherited_outputs() -> list[Path]:
    """Return the open files that this process may write, which a program can open again by name."""
    outputs = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):  # It was the listing's own descriptor.
            if link.lstat().st_mode & stat.S_IWUSR and not link.is_dir():
                outputs.append(link)
    return outputs


def _allow(ruleset: int, path: Path, rights: int) -> None:
    file = os.open(path, os.O_PATH)
    try:
        rule = _PathRule(rights, file)
        _checked(_libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, ctypes.byref(rule), 0))
    finally:
        os.close(file)


def _prctl(option: int, first: int, second: int = 0) -> None:
    _checked(_libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
