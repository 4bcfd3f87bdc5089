"""Runs a program again and again on this machine, each time in a fork that has torch imported."""

import contextlib
import gc
import os
import re
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from npu_async.analysis.explain.result import first_words
from npu_async.analysis.explore.ran import Ran, Schedule
from npu_async.cli.sweep.placeholders import filled_in
from npu_async.cli.sweep.target import Target
from npu_async.dropin.environment import enter_job
from npu_async.dropin.job.spec import JobSpec, job_spec
from npu_async.dropin.launcher import process_tree
from npu_async.dropin.launcher.preload import preload
from npu_async.dropin.launcher.program import Program
from npu_async.dropin.launcher.run import STOP_SIGNALS, TIMED_OUT, Launch, host_job
from npu_async.dropin.native.build import build
from npu_async.errors import InputError, say
from npu_async.faults.trial import Trial

_PRELOADED = (
    "torch._dynamo",
    "npu_async.api.cluster",
    "npu_async.dropin.launcher.elastic",
    "anyio._backends._asyncio",
)
_PRELOADED_FOR_RANKS = (
    "torch_npu",
    "npu_async.dropin.process.session",
    "npu_async.dropin.process.observer",
)
_EXCEPTION = re.compile(
    r"^(?:\[rank\d+\]: |[ |]+)?((?:\w+\.)*\w*(?:Error|Exception)\b(?! in thread| ignored).*)",
    re.MULTILINE,
)
_TAIL_BYTES = 1 << 20
_OUTPUT_LINES = 15


class Trials:
    """`jobs` at a time."""

    def __init__(self, target: Target, jobs: int) -> None:
        self.timeout: float | None = None
        self.expected: str | None = None  # the fault-free result, once that is known
        self._target, self._jobs = target, jobs
        # Then it needs no coordinator or compiler. The first run shows if the guess is right.
        self._may_open_a_cluster = target.is_script and target.nproc is None
        self._opens_a_cluster = (
            self._may_open_a_cluster and b"Cluster(" in Path(target.words[0]).read_bytes()
        )
        if target.is_script:
            preload(_PRELOADED)
        if target.is_script and target.nproc is not None:  # each run then gives its own address
            enter_job("", _spec_for(target, None).settings, build())
            preload(_PRELOADED_FOR_RANKS)
        gc.freeze()

    def run(self, schedules: Sequence[Schedule]) -> Iterator[tuple[Schedule, Ran]]:
        waiting, running = list(reversed(schedules)), set[_Run]()
        try:
            while waiting or running:
                while waiting and len(running) < self._jobs:
                    if not self._opens_a_cluster:
                        build()
                    with _interrupts_deferred():
                        running.add(
                            _Run(self._target, waiting.pop(), self._opens_a_cluster, self.timeout)
                        )
                for run in tuple(running):
                    if run.poll() is not None:
                        with contextlib.closing(run):
                            running.remove(run)
                            ran = (
                                None if self._has_guessed_wrong(run) else run.outcome(self.expected)
                            )
                        if ran is None:
                            waiting.append(run.faults)
                        else:
                            yield run.faults, ran
                time.sleep(0.002)
        finally:
            for run in running:
                run.stop()
            for run in running:
                run.close()

    def _has_guessed_wrong(self, run: "_Run") -> bool:
        """Whether the run has to be made again, with a coordinator."""
        if run.faults or not self._may_open_a_cluster:
            return False
        self._opens_a_cluster = run.trial.has_a_cluster
        return run.is_in_process and not self._opens_a_cluster


class _Run:
    """Forks on creation. All that the program leaves in temporary folders goes with its own."""

    def __init__(
        self, target: Target, faults: Schedule, is_in_process: bool, timeout: float | None
    ) -> None:
        self.faults, self.is_in_process = faults, is_in_process
        self._target, self._timeout = target, timeout
        self._status: int | None = None
        self.trial = Trial(Path(tempfile.mkdtemp(prefix="npu-")))
        self._log = self.trial.folder / "job.jsonl"
        self._began, parent = time.monotonic(), os.getpid()
        sys.stdout.flush()
        self._pid = os.fork()
        if not self._pid:
            self._be_the_run(parent)

    def poll(self) -> int | None:
        """A coordinator keeps the time limit itself."""
        is_late = self._timeout is not None and time.monotonic() - self._began > self._timeout
        if is_late and self.is_in_process:
            self.stop()
            os.waitpid(self._pid, 0)
            self._status = TIMED_OUT
        elif (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
            self._status = process_tree.exit_status(ended[1])
        return self._status

    def stop(self) -> None:
        if self._status is None:
            os.kill(self._pid, signal.SIGKILL if self.is_in_process else signal.SIGINT)

    def close(self) -> None:
        if self._status is None:
            os.waitpid(self._pid, 0)
        with _interrupts_deferred():
            shutil.rmtree(self.trial.folder, ignore_errors=True)

    def outcome(self, expected: str | None) -> Ran:
        status, output = self._status or 0, _tail(self.trial.folder / "output")
        errors = _EXCEPTION.findall(output)
        error = errors[-1 if self.is_in_process else 0] if errors else f"status {status}"
        ran = Ran(
            status,
            status == TIMED_OUT,
            first_words(error),
            "\n".join(output.splitlines()[-_OUTPUT_LINES:])[-10_000:],
            self.trial.result(),
            time.monotonic() - self._began,
        )
        log = self.trial.cluster_log if self.trial.has_a_cluster else self._log
        if log.exists() and log.stat().st_size:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # a run that was killed has its log cut short
                ran.read(log, expected)
        return ran

    def _be_the_run(self, parent: int) -> None:
        status, folder = 2, self.trial.folder
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            process_tree.signal_on_death_of(parent, signal.SIGINT)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            file = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            for number in (1, 2):
                os.dup2(file, number)
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
            os.environ["TMPDIR"], tempfile.tempdir = str(folder), None
            self.trial.begin(
                self.faults, check_races=False, wants_result=True, unchecked=self._target.unchecked
            )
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
        target = self._target
        program = Program(filled_in(target.words, self.trial.folder), target.is_script)
        if self.is_in_process:
            return program.run_as_main()
        launch = Launch(
            program, target.nproc, target.max_restarts, target.keep_survivors, self._timeout
        )
        spec = replace(_spec_for(target, self._log), faults=self.faults)
        return host_job(launch, spec, None, lambda _: None).status


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Python drops an exception in a fork's hooks, and one beside them would leave a folder."""
    caught: list[int] = []
    raising = [
        each for each in STOP_SIGNALS if signal.getsignal(each) is signal.default_int_handler
    ]
    for number in raising:
        signal.signal(number, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        for number in raising:
            signal.signal(number, signal.default_int_handler)
    if caught:
        raise KeyboardInterrupt


def _spec_for(target: Target, log: Path | None) -> JobSpec:
    return job_spec(
        ranks=target.nproc,
        devices=target.devices,
        chip=target.chip,
        seed=0,
        faults=[],
        log=log,
        skip_after=target.skip_after,
        unchecked=target.unchecked,
    )


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace")
