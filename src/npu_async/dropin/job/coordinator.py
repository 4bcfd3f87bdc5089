"""The job's own thread, as its launcher starts it, watches it and ends it."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from npu_async import patches
from npu_async.dropin.clock.library import keep_real_time
from npu_async.dropin.job.merge import Merger
from npu_async.dropin.job.problem import FirstProblem
from npu_async.dropin.job.roster import NOT_STARTED
from npu_async.dropin.job.service import JobService
from npu_async.dropin.job.spec import JobSpec
from npu_async.dropin.job.wire import Refold
from npu_async.engine.paced_loop import PacedLoop
from npu_async.events.base import Event
from npu_async.events.sinks import FileSink


class Coordinator:
    """Runs a job's `JobService` on a thread of its own. Its methods are for the launcher."""

    def __init__(
        self,
        spec: JobSpec,
        listener: socket.socket,
        file: FileSink | None,
        on_problem: Callable[[], None],
        on_event: Callable[[Event], None] = lambda _: None,
    ) -> None:
        """Start the thread, which calls `on_problem` if the job has to be ended."""
        self.merger = Merger(file, on_event)
        self._spec = spec
        self._file = file
        self._problem = FirstProblem(spec.log, on_problem)
        built: Future[JobService] = Future()  # the first thing that the loop does is to build it
        self._loop = PacedLoop(NOT_STARTED, on_settled=lambda: built.result().on_settled())
        self._thread = threading.Thread(
            target=self._run, args=(listener, built), name="npu_async coordinator", daemon=True
        )
        self._thread.start()
        self._service = built.result()
        patches.call("os:register_at_fork", after_in_child=self._service.server.disown)

    @property
    def problem(self) -> str | None:
        """Return why the job has to end with status 2, if it has to."""
        return self._problem.text

    @property
    def refold(self) -> Refold | None:
        """Return how the job has to start again, if it has to."""
        return self._service.refolding.wanted

    def has_moved_since(self, moment: float) -> bool:
        """Return whether a rank has made a call since then, or the job is in an emulated hang.

        After a fault one blocked rank is enough, since the others may wait for it, as in gloo.
        """
        members = self._service.members
        if any(member.last_call > moment for member in members):
            return True
        has_fault = len(self.unfired()) < len(self._spec.faults)
        is_one_blocked = any(member.is_blocked(0) for member in members)
        if has_fault and self._service.roster.has_outages and is_one_blocked:
            return True
        return members.all_blocked(0) is not None

    def wait_until_empty(self, seconds: float) -> None:
        """Wait at most so long for the job's processes to leave, and log it if they have not."""
        deadline = time.monotonic() + seconds
        while self._is_in_use() and time.monotonic() < deadline:
            time.sleep(0.02)
        if seconds and self._is_in_use():
            decided = "the job ended while some of its processes still ran"
            self._submit(self._service.limit_log.note, "others_end", decided)

    def dismiss(self) -> None:
        """Take the end of each process from now on for a normal one, since the job is over."""
        self._service.roster.is_dismissed = True

    def unfired(self) -> tuple[str, ...]:
        """Return the faults that no process has injected."""
        return self._service.unfired()

    def close(self, abort: str | None = None, status: int = 0) -> None:
        """Take in what has been sent, end the log, and stop the thread."""
        deadline = time.monotonic() + self._spec.limits.last_messages
        while self._service.server.peers and time.monotonic() < deadline:
            time.sleep(0.005)
        self._submit(self._service.end_log, abort or self.problem, status)
        self._submit(self._service.stop)
        self._thread.join()
        if self._file is not None:
            with contextlib.suppress(OSError):  # a failed write has been reported
                self._file.close()

    def _is_in_use(self) -> bool:
        return bool(self._service.members.live) and self.problem is None

    def _submit(self, action: Callable[..., None], *args: object) -> None:
        self._loop.submit(lambda: self._problem.guard(action, *args))

    def _run(self, listener: socket.socket, built: Future[JobService]) -> None:
        """Build the service, which needs a running loop, and let it serve until it is stopped."""

        async def serve() -> None:
            try:
                service = JobService(self._spec, self._loop, self.merger, self._problem)
            except Exception as error:
                built.set_exception(error)
            else:
                built.set_result(service)
                await service.serve(listener)

        keep_real_time()
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(serve())
