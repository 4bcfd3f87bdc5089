"""Opens the files that a user names for output, so that no other work of theirs is lost."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from npu_async.errors import InputError
from npu_async.events.reader import is_log


def check_replaceable(path: Path, kind: str, is_of_kind: Callable[[Path], bool]) -> None:
    """Refuse a file that holds anything but `kind`. A device or a pipe holds nothing."""
    if os.path.isfile(path) and os.path.getsize(path) > 0 and not is_of_kind(path):
        raise InputError(
            f"{path} is not {kind}, and this would overwrite it; remove it or choose another file"
        )


def check_log_replaceable(path: Path) -> None:
    check_replaceable(path, "an event log", is_log)


@contextlib.contextmanager
def writing_log(path: Path) -> Iterator[BinaryIO]:
    """Open a log for one writer, and empty it only once that writer holds it."""
    with contextlib.ExitStack() as cleanup:
        try:
            file = cleanup.enter_context(open(path, "wb", opener=_without_truncating))
            if path.is_file():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Closing would not free the lock while a forked child has a copy of the descriptor.
                cleanup.callback(fcntl.flock, file, fcntl.LOCK_UN)
                check_log_replaceable(path)
                file.truncate()
        except BlockingIOError:
            raise InputError(f"cannot write the log {path}: another job is writing it") from None
        except OSError as error:
            raise InputError(f"cannot write the log {path}: {error.strerror}") from None
        yield file
        file.flush()


def _without_truncating(path: str, flags: int) -> int:
    """Open a file as `open` asks to, but keep its contents."""
    return os.open(path, flags & ~os.O_TRUNC, 0o666)
