"""Tells the job how a process's program has ended, and closes its session on exit.

`import torch` may load this while the job's modules are half imported, so those are imported only
when they are needed.
"""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from npu_async.dropin import environment, notes
from npu_async.dropin.own_rank import own_rank
from npu_async.dropin.process.training import TrainingWatch
from npu_async.dropin.witness import witness

if TYPE_CHECKING:
    from npu_async.dropin.process.session import Session


class Ending:
    """Hears of a process's uncaught exceptions and of its exit, with or without a session."""

    def __init__(self, started: Callable[[], "Session | None"], training: TrainingWatch) -> None:
        """`started` returns the process's session, if it has one by then."""
        self._started, self._training = started, training
        self._has_raised = False
        self._exit_hooks = contextlib.ExitStack()

    def at_exit(self, hook: Callable[[], None]) -> None:
        """Have a function called once the session is closed, also where `atexit` is skipped."""
        self._exit_hooks.callback(hook)

    def note_uncaught(self, error: BaseException, worker: str | None = None) -> None:
        """Log an exception of the program, or of the data loader's worker with that name.

        This happens at once, since the launcher may end the process before its exit hook runs.
        """
        from npu_async.dropin.process import uncaught

        self._has_raised = True
        if isinstance(error, RuntimeError) and (nbytes := notes.bytes_refused_by_host(str(error))):
            notes.note_full_host(nbytes)
        if (session := self._open_session()) is not None and worker is None:
            session.end_program(error)
            return
        is_spawned = witness.is_a_rank and multiprocessing.parent_process() is not None
        rank = own_rank.current() if is_spawned or own_rank.is_known else None
        uncaught.tell_of(error, witness.is_a_rank, rank, worker)

    def exit(self) -> None:
        """Close the session and run the exit hooks. A second call does nothing."""
        if not self._has_raised and (error := _ended_by()) is not None:
            self.note_uncaught(error)
        if (session := self._open_session()) is not None:
            session.close()
            self._training.close()
        self._exit_hooks.close()

    def after_fork(self) -> None:
        """Forget the parent's exception, in a forked child."""
        self._has_raised = False

    def _open_session(self) -> "Session | None":
        """Return the process's session, if that has been started and is not closed."""
        session = self._started()
        return None if session is None or session.bridge.closed else session


def tell_of_exit(rank: int, pid: int, status: int, lived_seconds: float) -> None:
    """Tell the job that a rank which this process has started has exited."""
    from npu_async.dropin.job import wire
    from npu_async.dropin.job.connection import tell_job

    origin = wire.Origin(environment.node(), (pid, os.getpid()))
    tell_job(wire.Exited(rank, status, lived_seconds, origin))


def _ended_by() -> BaseException | None:
    """Return the exception that ended the program, even if a hook of the program's own took it."""
    error: BaseException | None = getattr(sys, "last_value", None)
    trace = getattr(sys, "last_traceback", None)  # pytest sets both for a test that has failed
    is_from_the_top = trace and trace.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
    return error if is_from_the_top else None
