"""Runs a program again and again on this machine, as quickly as gives the same outcomes."""

import re
from collections.abc import Iterator, Sequence

from npu_async.analysis.explain.result import is_corrupted
from npu_async.analysis.explore.ran import Ran, Schedule
from npu_async.cli.sweep import libraries
from npu_async.cli.sweep.fork_server import ForkServer, ServerEndedError
from npu_async.cli.sweep.forked_runs import ForkedRuns, Terms
from npu_async.cli.sweep.target import Target
from npu_async.dropin.launcher import hash_seeds
from npu_async.errors import InputError, say

_ANEW = "each run imports the program's libraries anew, since"


class Trials:
    """Runs the program under each schedule that it is given, `jobs` at a time."""

    def __init__(self, target: Target, jobs: int, seed: int = 0) -> None:
        self.timeout: float | None = None
        self.timeout_afresh: float | None = None
        self.expected: str | None = None  # the fault-free result, once that is known
        self._target = target
        self._runs = ForkedRuns(target, jobs, seed)
        self._server: ForkServer | None = None  # which has the program's libraries
        self._confirmed: set[tuple[int, str]] = set()  # failures that also come without it

    def run(self, schedules: Sequence[Schedule]) -> Iterator[tuple[Schedule, Ran]]:
        """Yield each schedule with its outcome, in the order in which the runs end.

        The ranks are forks. They begin with the program's libraries, if those are imported.
        """
        left = list(schedules)
        if self._server is not None:
            for faults, ran in self._run_with_libraries(self._server, schedules):
                left.remove(faults)
                yield faults, ran
        yield from self._runs.run(left, self._terms(self.timeout, may_share_hash_seed=True))

    def run_afresh(self, schedules: Sequence[Schedule]) -> Iterator[tuple[Schedule, Ran]]:
        """Do the same, but start the ranks as `npu-async run` does."""
        return self._runs.run(schedules, self._terms(self.timeout_afresh, False))

    def import_libraries(self, healthy: Ran) -> None:
        """Import what the ranks of the `healthy` run imported, so that later runs begin with it.

        That holds only if two runs then give its result. The second finds what the first has left.
        """
        try:
            self._server = server = self._start_server()
            if server is None:
                return
            terms = Terms(self.timeout_afresh, None, may_share_hash_seed=True)
            outcomes = (ran for _ in range(2) for _, ran in list(server.run([()], terms)))
            if not all(_ends_alike(ran, healthy) for ran in outcomes):
                self._give_libraries_up("a fault-free run that began with them ended differently")
        except ServerEndedError:
            self._give_libraries_up("they do not load outside a rank")

    def close(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            server.close()

    def _terms(self, timeout: float | None, may_share_hash_seed: bool) -> Terms:
        records_imports = self._runs.imports is None and self._may_import_libraries()
        return Terms(timeout, self.expected, may_share_hash_seed, records_imports)

    def _may_import_libraries(self) -> bool:
        """Return whether ranks can be forks. By shapes, an import here could change real files."""
        target = self._target
        if not target.is_script or target.nproc is None or target.shapes_only:
            return False
        return hash_seeds.count_with_own(target.nproc, may_share=True) == 0

    def _start_server(self) -> ForkServer | None:
        """Return a server with as many of the recorded imports as it may make, if that is any."""
        imports = self._runs.imports
        while imports is not None and libraries.has_new_modules(imports):
            server = ForkServer(self._runs, imports, self.timeout_afresh)
            if (obstacle := server.obstacle) is None:
                return server
            server.close()
            why = f"since it {obstacle.reason}"
            say(f"each run imports {obstacle.module} anew, {why}, and so all later imports too")
            imports = libraries.up_to(obstacle, imports)
        return None

    def _run_with_libraries(
        self, server: ForkServer, schedules: Sequence[Schedule]
    ) -> Iterator[tuple[Schedule, Ran]]:
        """Yield the server's outcomes, until one is a failure that does not come without it."""
        try:
            for faults, ran in server.run(schedules, self._terms(self.timeout, True)):
                if (failure := _failure_of(ran)) and failure not in self._confirmed:
                    [(_, again)] = self._runs.run([faults], self._terms(self.timeout_afresh, True))
                    if _failure_of(again) is None:
                        self._give_libraries_up("a run has failed only when it began with them")
                        return
                    self._confirmed.add(failure)
                yield faults, ran
        except ServerEndedError:
            raise InputError("the process that starts the sweep's runs has ended") from None

    def _give_libraries_up(self, why: str) -> None:
        self.close()
        say(f"{_ANEW} {why}")
        self.timeout = self.timeout_afresh


def _ends_alike(ran: Ran, healthy: Ran) -> bool:
    result, expected = ran.result, healthy.result
    has_the_state = result.without_downloads().expected == expected.without_downloads().expected
    return not ran.status and has_the_state and result.has_the_downloads_of(expected)


def _failure_of(ran: Ran) -> tuple[int, str] | None:
    """Return what runs that fail alike have in common, or None if this one has not failed."""
    if not ran.status and not (ran.explanation and is_corrupted(ran.explanation)):
        return None
    return ran.status, re.sub(r"\d+", "", ran.error)
