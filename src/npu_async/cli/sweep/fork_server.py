"""A child of the sweep that has imported the program's libraries, and forks runs that have them.

An import cannot be undone, so the sweep's own process makes none of them.
"""

import contextlib
import multiprocessing
import os
import shutil
import signal
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from npu_async.analysis.explore.ran import Ran, Schedule
from npu_async.cli.sweep import libraries
from npu_async.cli.sweep.forked_runs import ForkedRuns, Terms, interrupts_deferred
from npu_async.dropin import environment
from npu_async.dropin.launcher import process_tree
from npu_async.dropin.launcher.import_record import ImportRecord
from npu_async.dropin.launcher.preload import preload_for_ranks
from npu_async.errors import InputError


class ServerEndedError(Exception):
    """Says that the server has died, or has not finished its imports in time."""


class ForkServer:
    """Forks on creation, and waits for the imports. With an `obstacle`, it can only be closed."""

    def __init__(self, runs: ForkedRuns, imports: ImportRecord, timeout: float | None) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._has_runs, parent = False, os.getpid()
        with contextlib.ExitStack() as on_failure:
            with interrupts_deferred():
                self._folder = tempfile.mkdtemp(prefix="npu-")
                self._pid = os.fork()
                if not self._pid:
                    self._serve(theirs, runs, imports, parent)
                theirs.close()
                on_failure.callback(self.close)
            self.obstacle: libraries.Obstacle | None = self._receive(timeout)
            on_failure.pop_all()

    def run(self, schedules: Sequence[Schedule], terms: Terms) -> Iterator[tuple[Schedule, Ran]]:
        """Do what `ForkedRuns.run` does. A caller that leaves the loop has to close the server."""
        self._has_runs = True
        self._pipe.send((schedules, terms))
        for _ in schedules:
            yield self._receive(None)

    def close(self) -> None:
        """End the server and its runs. One that is stuck in an import may not heed an interrupt."""
        with interrupts_deferred():
            os.kill(self._pid, signal.SIGINT if self._has_runs else signal.SIGKILL)
            self._pipe.close()
            os.waitpid(self._pid, 0)
            shutil.rmtree(self._folder, ignore_errors=True)

    def _receive(self, timeout: float | None) -> Any:
        try:
            answer = self._pipe.recv() if self._pipe.poll(timeout) else ServerEndedError()
        except (EOFError, ConnectionError):
            raise ServerEndedError from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _serve(
        self, pipe: Connection, runs: ForkedRuns, imports: ImportRecord, parent: int
    ) -> NoReturn:
        """Make the imports in the child, and then each batch of runs, until it is interrupted."""
        try:
            self._pipe.close()
            signal.signal(signal.SIGINT, _interrupt_once)
            for number in (signal.SIGTERM, signal.SIGHUP):  # The sweep passes these on.
                if signal.getsignal(number) is not signal.SIG_IGN:
                    signal.signal(number, lambda *_: None)
            process_tree.signal_on_death_of(parent, signal.SIGINT)
            os.environ[environment.TEMPORARY] = self._folder
            preload_for_ranks()
            pipe.send(libraries.import_libraries(imports, self._folder))
            while True:
                with contextlib.closing(runs.run(*pipe.recv())) as outcomes:
                    for outcome in outcomes:
                        pipe.send(outcome)
        except (KeyboardInterrupt, EOFError, BrokenPipeError):
            pass
        except (InputError, OSError) as error:
            pipe.send(error)
        except BaseException:
            traceback.print_exc()
        finally:
            with contextlib.suppress(BaseException):
                shutil.rmtree(self._folder)
            os._exit(0)


def _interrupt_once(*_: object) -> NoReturn:
    """Heed only the first, since Ctrl-C comes from the terminal and then from the sweep."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt
