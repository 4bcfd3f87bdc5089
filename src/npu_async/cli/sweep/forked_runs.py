"""Makes runs of a program, each in a fork of this process, which has torch imported."""

import contextlib
import dataclasses
import gc
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from npu_async.analysis.explore.ran import Ran, Schedule
from npu_async.cli.sweep.placeholders import filled_in
from npu_async.cli.sweep.target import Target
from npu_async.compat import ExceptionGroup
from npu_async.dropin.environment import enter_job
from npu_async.dropin.launcher import process_tree
from npu_async.dropin.launcher.import_record import ImportRecord, common_imports
from npu_async.dropin.launcher.preload import preload
from npu_async.dropin.launcher.program import Program, write_whole_lines
from npu_async.dropin.launcher.run import STOP_SIGNALS, TIMED_OUT, RunOptions, host_job
from npu_async.dropin.native.build import build
from npu_async.errors import InputError, repeatable_text, say
from npu_async.faults.trial import Plan, Trial

_PRELOADED = (
    "torch._dynamo",
    "npu_async.api.cluster",
    "npu_async.dropin.launcher.elastic",
    "anyio._backends._asyncio",
    "numpy.ma",
    "wrapt",
)
_PRELOADED_FOR_RANKS = (
    "torch_npu",
    "npu_async.dropin.process.session",
    "npu_async.dropin.process.observer",
)
_OUTPUT_BYTES = 10_000
_OUTPUT_LINES = 15
_POLL_SECONDS = 0.002


class Terms(NamedTuple):
    """Says how a batch of runs is made."""

    timeout: float | None
    expected: str | None  # the fault-free result, once that is known
    may_share_hash_seed: bool
    records_imports: bool = False


class ForkedRuns:
    """Runs the program under each schedule that it is given, `jobs` at a time."""

    def __init__(self, target: Target, jobs: int, seed: int) -> None:
        self.imports: ImportRecord | None = None  # of the first run that has recorded them
        self._target, self._jobs, self._seed = target, jobs, seed
        # A script that opens a cluster needs no coordinator and no compiler. So a script is first
        # tried without them, and that run shows whether it is one.
        self._is_in_process = target.is_script and target.nproc is None and not target.shapes_only
        if target.is_script:
            preload(_PRELOADED)
        if target.is_script and target.nproc is not None:  # each run then gives its own address
            enter_job("", target.spec().settings, build())
            preload(_PRELOADED_FOR_RANKS)
        gc.freeze()

    def run(
        self, schedules: Sequence[Schedule], terms: Terms
    ) -> Generator[tuple[Schedule, Ran], None, None]:
        """Yield each schedule with its outcome, in the order in which the runs end."""
        waiting, running = list(reversed(schedules)), set[_Run]()
        try:
            while waiting or running:
                while waiting and len(running) < self._jobs:
                    if not self._is_in_process:
                        build()
                    faults = waiting.pop()
                    with interrupts_deferred():
                        running.add(
                            _Run(self._target, faults, self._is_in_process, self._seed, terms)
                        )
                for run in tuple(running):
                    if run.poll() is None:
                        continue
                    with contextlib.closing(run):
                        running.remove(run)
                        if run.needs_a_coordinator:
                            self._is_in_process = False
                            waiting.append(run.faults)
                            continue
                        ran = run.outcome()
                        self.imports = self.imports or run.imports()
                    yield run.faults, ran
                time.sleep(_POLL_SECONDS)
        finally:
            for run in running:
                run.stop()
            for run in running:
                run.close()


class _Run:
    """One run in a forked process, which starts on creation.

    The program's temporary files go in the run's own folder, and are removed with it.
    """

    def __init__(
        self, target: Target, faults: Schedule, is_in_process: bool, seed: int, terms: Terms
    ) -> None:
        self.faults, self.is_in_process = faults, is_in_process
        self._target, self._seed, self._terms = target, seed, terms
        self._status: int | None = None
        self._folder = Path(tempfile.mkdtemp(prefix="npu-"))
        self._log, self._output = self._folder / "job.jsonl", self._folder / "output"
        specs = tuple(map(str, faults))
        plan = Plan(
            faults=specs,
            check_races=False,
            wants_result=True,
            unchecked=target.unchecked,
            wants_imports=terms.records_imports,
        )
        self._trial = Trial.create(self._folder, plan)
        self._began, parent = time.monotonic(), os.getpid()
        sys.stdout.flush()
        self._pid = os.fork()
        if not self._pid:
            self._be_the_run(parent)

    @property
    def needs_a_coordinator(self) -> bool:
        """Whether the run has ended without opening a cluster, and so has to be made again."""
        return self.is_in_process and not self._trial.has_cluster_log

    def poll(self) -> int | None:
        """Return the exit status if the run has ended, and end it if it is past its time limit.

        A run that has a coordinator keeps that limit itself.
        """
        timeout = self._terms.timeout
        is_late = timeout is not None and time.monotonic() - self._began > timeout
        if is_late and self.is_in_process:
            self.stop()
            os.waitpid(self._pid, 0)
            self._status = TIMED_OUT
        elif (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
            self._status = process_tree.exit_status(ended[1])
        return self._status

    def stop(self) -> None:
        """Tell the run to end, if it has not."""
        if self._status is None:
            os.kill(self._pid, signal.SIGKILL if self.is_in_process else signal.SIGINT)

    def close(self) -> None:
        """Wait for the run to end, and remove its folder."""
        if self._status is None:
            os.waitpid(self._pid, 0)
        with interrupts_deferred():
            shutil.rmtree(self._folder, ignore_errors=True)

    def outcome(self) -> Ran:
        """Gather what the ended run left, and compare its result with the expected one."""
        ran = Ran(
            status=self._status or 0,
            is_timed_out=self._status == TIMED_OUT,
            output=_last_lines(self._output),
            result=self._trial.result(),
            seconds=time.monotonic() - self._began,
        )
        log = self._trial.cluster_log if self._trial.has_cluster_log else self._log
        if log.exists() and log.stat().st_size:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # a run that was killed has its log cut short
                ran.read(log, self._terms.expected)
        return ran

    def imports(self) -> ImportRecord | None:
        """Return what the ended run's ranks have imported, if they were to record that."""
        return common_imports(self._folder)

    def _be_the_run(self, parent: int) -> None:
        """Run the program in the forked child, with its output in a file, and exit."""
        status, folder = 2, self._folder
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            process_tree.signal_on_death_of(parent, signal.SIGINT)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            file = os.open(self._output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            for number in (1, 2):
                os.dup2(file, number)
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
            os.environ["TMPDIR"], tempfile.tempdir = str(folder), None
            self._trial.enter()
            status = self._run_program()
        except InputError as error:
            say(str(error))
        except BaseException:
            traceback.print_exc()
        finally:
            with contextlib.suppress(BaseException):
                sys.stdout.flush()
                if os.getppid() != parent:
                    shutil.rmtree(folder)
            os._exit(status)

    def _run_program(self) -> int:
        """Run the program, and return its exit status."""
        target, terms = self._target, self._terms
        program = Program(filled_in(target.words, self._folder), target.is_script)
        if self.is_in_process:
            return self._run_without_coordinator(program)
        options = RunOptions(
            program,
            target.nproc,
            target.max_restarts,
            target.keep_survivors,
            terms.timeout,
            may_share_hash_seed=terms.may_share_hash_seed,
        )
        spec = target.spec(self.faults, self._log, seed=self._seed)
        spec = dataclasses.replace(spec, is_compared=True)
        return host_job(options, spec, public=None, on_event=lambda _: None).status

    def _run_without_coordinator(self, program: Program) -> int:
        """Run a script in this process, and record its exception, since no job's log has that."""
        # A torch_npu script is to fail at once here, and must not find an installed torch_npu.
        sys.modules["torch_npu"] = None  # type: ignore[assignment]
        sys.last_value = None
        write_whole_lines()
        status = program.run_as_main()
        error = sys.last_value
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[-1]
        if error is not None:
            self._trial.record_error(repeatable_text(error))
        return status


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Hold back Ctrl-C and the other signals to stop until the block has ended.

    Python drops an exception in a fork's hooks, and one beside them would leave a folder behind.
    """
    caught: list[int] = []
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    handled = [number for number, handler in handlers.items() if callable(handler)]
    for number in handled:
        signal.signal(number, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, handlers[number])
    if caught:
        signal.raise_signal(caught[0])


def _last_lines(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _OUTPUT_BYTES))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-_OUTPUT_LINES:])
