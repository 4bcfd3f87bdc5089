"""Prepares a Python process of the job to say where its threads stand, and what ended it.

`sitecustomize` loads this file as the interpreter starts. So it imports only the standard library
and `patches`, and the latter in a form that does not import the package above it.
"""

import contextlib
import faulthandler
import functools
import importlib
import json
import os
import signal
import threading
from collections.abc import Callable
from types import TracebackType

from npu_async.patches import call, wrap

FOLDER = "NPU_ASYNC_STACKS"
DUMP_SIGNAL = signal.SIGRTMAX - 3
FACTS, DUMP = ".facts", ".dump"  # the suffixes of a process's two files, after its pid
_RANK_PROCESS = "NPU_ASYNC_RANK_PROCESS"  # RANK and pid, since a rank's children inherit its RANK


class Witness:
    """Keeps the process's files, which `launcher/stacks.py` reads."""

    def __init__(self) -> None:
        self.tells_of_exceptions = True  # until torch_npu's own hook takes that over
        self._is_watching = False
        self._dump_file: int | None = None

    @property
    def is_a_rank(self) -> bool:
        """Return whether this is the program's first process, or the first with its RANK."""
        return os.environ.get(_RANK_PROCESS, "").endswith(f":{os.getpid()}")

    def watch(self) -> None:
        """Begin to watch this process, as it starts or is forked to be a rank."""
        if not self._is_watching:
            self._is_watching = True
            wrap("threading:Thread.start", self._noting_names)
            wrap("sys:excepthook", lambda hook: functools.partial(self._on_exception, hook))
            call("os:register_at_fork", after_in_child=self._open_files)
        self._open_files()
        rank = os.environ.get("RANK", "")
        if self.is_a_rank or not os.environ.get(_RANK_PROCESS, "").startswith(f"{rank}:"):
            self.be_rank(int(rank) if rank.isdecimal() else None)

    def watch_unless_watching(self) -> None:
        """Begin late, in a process that has not run the job's `sitecustomize`."""
        if not self._is_watching:
            self.watch()

    def be_rank(self, rank: int | None) -> None:
        """Note that this process is a rank.

        None is for the program's first process, which is rank 0 unless it starts the ranks.
        """
        os.environ[_RANK_PROCESS] = f"{os.environ.get('RANK', '')}:{os.getpid()}"
        self._note(is_a_rank=True, rank=rank)

    def start_afresh(self) -> None:
        """Make the process that this one starts the first of a new job."""
        os.environ.pop(_RANK_PROCESS, None)

    def _open_files(self) -> None:
        """Make this process's two files, and have faulthandler dump its stacks on a signal.

        Only faulthandler can answer while native code holds the GIL.
        """
        with contextlib.suppress(OSError, KeyError):  # the job has ended, or is on another machine
            inherited, flags = self._dump_file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            faulthandler.unregister(DUMP_SIGNAL)
            self._dump_file = os.open(self._path(DUMP), flags, 0o600)
            faulthandler.register(DUMP_SIGNAL, self._dump_file)
            os.close(os.open(self._path(FACTS), flags, 0o600))
            self._note(thread=threading.get_ident(), name="MainThread")
            if inherited is not None:
                os.close(inherited)

    def _noting_names(self, start: Callable[..., None]) -> Callable[..., None]:
        """Wrap `Thread.start` to note each name, since faulthandler gives only numbers."""

        @functools.wraps(start)
        def start_and_note(thread: threading.Thread) -> None:
            start(thread)
            self._note(thread=thread.ident, name=thread.name)

        return start_and_note

    def _note(self, **fact: object) -> None:
        """Append a line of JSON to this process's file of facts."""
        with contextlib.suppress(OSError, KeyError), open(self._path(FACTS), "a") as file:
            file.write(f"{json.dumps(fact)}\n")

    @staticmethod
    def _path(suffix: str) -> str:
        return os.path.join(os.environ[FOLDER], f"{os.getpid()}{suffix}")

    def _on_exception(
        self,
        previous_hook: Callable[..., object],
        kind: type[BaseException],
        error: BaseException,
        trace: TracebackType | None,
    ) -> None:
        """Print an uncaught exception as usual, and then tell the job of it."""
        previous_hook(kind, error, trace)
        if self.tells_of_exceptions:
            with contextlib.suppress(ImportError):  # this may be another Python than the job's
                uncaught = importlib.import_module("npu_async.dropin.process.uncaught")
                uncaught.tell_of(error, self.is_a_rank)


witness = Witness()
