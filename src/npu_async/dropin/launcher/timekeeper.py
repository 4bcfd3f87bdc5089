"""A node's part in skipping: it moves the node's clock, and tells the coordinator what it sees."""

import contextlib
import os
import threading
import time
from pathlib import Path

from npu_async.dropin import environment
from npu_async.dropin.clock import library
from npu_async.dropin.clock.shared import SharedClock
from npu_async.dropin.job import wire
from npu_async.dropin.job.connection import Address, Connection
from npu_async.dropin.launcher.lookout import Lookout
from npu_async.dropin.launcher.stacks import collect_stacks
from npu_async.dropin.witness import FOLDER, witness

_CLOCK_FILE, _STACKS_FOLDER = "clock", "stacks"
_WATCH_SECONDS = 0.005


def set_up_node(folder: Path, cache: Path) -> None:
    """Make a node's files in its private folder, for the processes that this one starts."""
    SharedClock.create(folder / _CLOCK_FILE)
    (folder / _STACKS_FOLDER).mkdir()
    witness.start_afresh()
    use_node(folder, cache)


def use_node(folder: Path, cache: Path) -> None:
    """Have the processes that this one starts use the files of a node that is set up."""
    library.offer_clock(library.build_clock(cache), folder / _CLOCK_FILE)
    os.environ[FOLDER] = str(folder / _STACKS_FOLDER)


def clock_of_node(folder: Path) -> SharedClock:
    return SharedClock(folder / _CLOCK_FILE)


class Timekeeper:
    """Carries out the coordinator's orders on a thread of its own, until it is closed."""

    def __init__(self, address: Address, folder: Path, root: int) -> None:
        """Watch the process `root` and its descendants."""
        self._folder = folder
        self._clock = clock_of_node(folder)
        self._lookout = Lookout(self._clock, root)
        self._connection = Connection(address)
        self._node = environment.node()
        self._has_skipped = threading.Event()
        self._is_closed = False
        for target in (self._serve, self._wake_late_waits):
            threading.Thread(target=target, name="npu_async timekeeper", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        self._has_skipped.set()
        self._connection.close()

    def _serve(self) -> None:
        """Answer each order of the coordinator, until the job ends."""
        library.keep_real_time()
        answer: wire.ToCoordinator = wire.KeepsTime(self._node)
        with contextlib.suppress(OSError, ValueError):  # the job has ended
            while True:
                order = self._connection.ask(answer, wire.Order | wire.AskStacks)
                try:
                    answer = self._carry_out(order)
                except Exception as error:
                    answer = wire.EndJob(f"the job's timekeeper failed: {error!r}")

    def _carry_out(self, order: wire.Order | wire.AskStacks) -> wire.ToCoordinator:
        if isinstance(order, wire.AskStacks):
            return wire.Stood(collect_stacks(self._folder / _STACKS_FOLDER))
        if order.skipped > self._clock.skipped:
            self._clock.advance(order.skipped)
            self._has_skipped.set()
        return self._lookout.look(order)

    def _wake_late_waits(self) -> None:
        """End the waits that began before a skip, since the kernel would end them too late."""
        library.keep_real_time()
        clock = self._clock
        while self._has_skipped.wait() and not self._is_closed:
            self._has_skipped.clear()
            time.sleep(_WATCH_SECONDS)
            for wait in clock.waiters():
                is_late = wait.deadline and wait.skipped != clock.skipped
                if is_late and os.path.exists(f"/proc/{wait.process}/task/{wait.thread}"):
                    self._has_skipped.set()
                    if wait.deadline <= clock.now():
                        library.nudge(wait.process, wait.thread)
