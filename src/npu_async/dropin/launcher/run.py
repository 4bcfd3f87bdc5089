"""`npu-async run`. This process hosts the job, and a child of it supervises the program.

Either one cleans up after the other, so that no single kill can leave a process behind.
"""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

import psutil

from npu_async.dropin import environment
from npu_async.dropin.descendants import descendants
from npu_async.dropin.files.private import PrivateFiles
from npu_async.dropin.job.connection import Address, Connection, listen
from npu_async.dropin.job.coordinator import Coordinator
from npu_async.dropin.job.spec import JobSpec
from npu_async.dropin.job.wire import AskSettings, Refold, TimedOut
from npu_async.dropin.launcher import process_tree
from npu_async.dropin.launcher.first_imports import imports_torch_first
from npu_async.dropin.launcher.host_memory import Host, MemoryGuard
from npu_async.dropin.launcher.preload import preload
from npu_async.dropin.launcher.program import Program
from npu_async.dropin.launcher.progress import ProgressLines
from npu_async.dropin.launcher.standstill import StandstillWatch
from npu_async.dropin.launcher.timekeeper import Timekeeper, clock_of_node, set_up_node
from npu_async.dropin.native.build import build
from npu_async.dropin.witness import witness
from npu_async.errors import InputError, say
from npu_async.events.base import Event, RunSettings
from npu_async.events.ranks import ranks_named
from npu_async.events.sinks import FileSink
from npu_async.settings.real_time import LIMITS

TIMED_OUT = 124
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_KERNEL_HAS_KILLED = "this machine ran out of memory, and its kernel killed a process"


@dataclass(frozen=True)
class RunOptions:
    """Says what `npu-async run` starts, and how."""

    program: Program
    nproc: int | None
    max_restarts: int
    keep_survivors: bool
    timeout: float | None
    scratch: Path | None = None  # the host's folder, which it cannot remove if it is killed
    has_run_enough: Callable[[], bool] = lambda: False  # If so, the job ends as a success.
    seconds_used: float = 0.0  # of the timeout, by earlier starts of a folded job
    may_share_hash_seed: bool = False  # for speed, unless the user has asked for random ones
    may_share_torch: bool = False  # if this process has imported no more of it than a script would


@dataclass(frozen=True)
class Outcome:
    """Says how a job has ended."""

    status: int
    completed_works: int = 0
    events: list[Event] = field(default_factory=list)  # all but the routine ones
    refold: Refold | None = None  # It was cut short, and is to start again.
    seconds: float = 0.0  # for which the program ran


class _Stop(BaseException):
    """Unwinds the supervisor when it gets SIGTERM."""


def refolding(
    options: RunOptions, spec: JobSpec, host: Callable[[RunOptions, JobSpec], Outcome]
) -> Outcome:
    """Host a job, and start it again for as long as it turns out to need other real ranks."""
    while (refold := (outcome := host(options, spec)).refold) is not None:
        say(f"{refold.why}, so the job starts again with {ranks_named(refold.fold.real)}")
        spec = spec.folded(refold.fold)
        options = replace(options, seconds_used=options.seconds_used + outcome.seconds)
    if spec.real_ranks is not None and spec.settings.fold is None:
        say("--real-ranks had no effect, since no rank of this job was played")
    return outcome


def host_job(
    options: RunOptions, spec: JobSpec, public: Address | None, on_event: Callable[[Event], None]
) -> Outcome:
    """Run the program as a new job, to its end. With a `public` address, other nodes can join."""
    library = build()
    with _private_folder() as folder:
        listener, address = listen(public or Address(f"{folder}/job"))
        file = None if spec.log is None else FileSink(spec.log)
        environment.enter_job(str(address), spec.settings, library)
        set_up_node(Path(folder), library.parent)
        supervisor = _Supervisor(options, folder, library.parent)
        if supervisor.is_this_process:  # forked before the coordinator has any thread
            listener.close()
            supervisor.supervise(spec.seed)
        coordinator, status, began = None, 0, time.monotonic()
        try:
            coordinator = Coordinator(spec, listener, file, supervisor.stop, on_event)
            if public:
                say(f"other nodes join with --join {address}")
            is_long = spec.settings.is_a_plan or spec.settings.fold is not None
            progress = ProgressLines(coordinator.merger) if is_long else None
            standstill = supervisor.standstill_watch(spec, coordinator)
            with supervisor.keeping_time():
                status = supervisor.wait(coordinator, progress, standstill)
                coordinator.wait_until_empty(LIMITS.others_end if public and not status else 0)
        finally:
            supervisor.end_processes()
            if coordinator is not None:
                coordinator.close(supervisor.why_stopped, status)
    if coordinator.problem is not None:
        raise InputError(coordinator.problem)
    merger, seconds = coordinator.merger, time.monotonic() - began
    return Outcome(status, merger.completed_works, merger.notable, coordinator.refold, seconds)


def join_job(options: RunOptions, address: Address) -> int:
    """Run the program as a further node of a job, and return its exit status."""
    library = build()
    with contextlib.closing(Connection(address, may_be_early=True)) as job:
        environment.enter_job(str(address), job.ask(AskSettings(), RunSettings), library)
    with _private_folder() as folder:
        set_up_node(Path(folder), library.parent)
        supervisor = _Supervisor(options, folder, library.parent)
        if supervisor.is_this_process:
            supervisor.supervise(seed=0)
        try:
            with supervisor.keeping_time():
                return supervisor.wait()
        finally:
            supervisor.end_processes()


@contextlib.contextmanager
def _private_folder() -> Iterator[str]:
    """Give the node a folder meanwhile. A forked rank would remove a TemporaryDirectory."""
    folder = os.environ[environment.TEMPORARY] = tempfile.mkdtemp(prefix="npu-")
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class _Supervisor:
    """Forks on creation. The child calls `supervise`, and the host uses the other methods."""

    def __init__(self, options: RunOptions, folder: str, cache: Path) -> None:
        self.why_stopped: str | None = None
        self._options = options
        self._status: int | None = None
        self._has_ended = False
        self._stopping = threading.Event()
        self._files: PrivateFiles | None = None
        if environment.is_shapes_only():  # Its tracer starts now, so that it is spared below.
            self._files = PrivateFiles(Path(folder), cache, options.scratch)
        self._strangers = descendants()  # a shell can hand children down through exec
        self._parent = os.getpid()
        self._folder = folder
        process_tree.adopt_orphans()
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._on_signal)
        sys.stdout.flush()
        self._pid = os.fork()
        self.is_this_process = self._pid == 0

    # In the host.

    def stop(self) -> None:
        """Make `wait` return. Any thread may call it."""
        self._stopping.set()

    def keeping_time(self) -> contextlib.closing[Timekeeper]:
        """Return a context in which the node's timekeeper watches the program."""
        return contextlib.closing(Timekeeper(Address.of_job(), Path(self._folder), self._pid))

    def standstill_watch(self, spec: JobSpec, coordinator: Coordinator) -> StandstillWatch | None:
        """Return the watch for a wait on a played rank, or None if the job has no such rank."""
        fold = spec.settings.fold
        if fold is None or not fold.has_played_ranks:
            return None
        clock = clock_of_node(Path(self._folder))
        return StandstillWatch(fold, spec.limits.standstill, coordinator, clock, self._processes)

    def wait(
        self,
        coordinator: Coordinator | None = None,
        progress: ProgressLines | None = None,
        standstill: StandstillWatch | None = None,
    ) -> int:
        """Wait until the program ends, times out or is to be stopped. Return the run's status."""
        began, timeout = time.monotonic() - self._options.seconds_used, self._options.timeout
        kills = process_tree.out_of_memory_kills()
        guard = MemoryGuard(self._processes, Host())
        while not self._stopping.is_set():
            pid, wait_status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                self._has_ended, status = True, process_tree.exit_status(wait_status)
                if status and process_tree.out_of_memory_kills() > kills:
                    say(f"{_KERNEL_HAS_KILLED}. {environment.advice_on_host_memory()}")
                return self._status or status
            if coordinator and (coordinator.refold or self._options.has_run_enough()):
                coordinator.dismiss()
                process_tree.kill_at_once(self._strangers)
                return 0
            if shortage := guard.shortage():
                process_tree.kill_at_once(self._strangers)
                self.why_stopped = f"{shortage}. {environment.advice_on_host_memory()}"
                break
            if timeout is not None and time.monotonic() - began > timeout:
                self._status, self.why_stopped = TIMED_OUT, f"it ran past --timeout {timeout:g}"
                self._log_stacks()
                break
            if standstill and (problem := standstill.problem()):
                self.why_stopped = problem
                self._log_stacks()
                break
            if self._files and (excess := self._files.excess()):
                process_tree.kill_at_once(self._strangers)
                self.why_stopped = excess
                break
            if progress is not None:
                progress.write_if_due()
            time.sleep(0.02)
        if self.why_stopped is not None:
            say(f"ending the program: {self.why_stopped}")
        return self._status or 2

    def end_processes(self) -> None:
        """End what is left of the program. After SIGTERM, ranks get their time to save."""
        if self._status == 128 + signal.SIGTERM and self._options.nproc and not self._has_ended:
            process_tree.end([psutil.Process(self._pid)], LIMITS.rank_exit + 5)
        process_tree.end_descendants(self._strangers)
        if self._files:
            self._files.close()

    def _processes(self) -> list[psutil.Process]:
        """Return the job's processes on this node, with this one."""
        found = (psutil.Process(), *descendants())
        return [process for process in found if process not in self._strangers]

    @staticmethod
    def _log_stacks() -> None:
        """Have the job log where its threads stand, without waiting for ever on a silent node."""
        with (
            contextlib.suppress(InputError, OSError),
            contextlib.closing(Connection(Address.of_job())) as job,
        ):
            job.send(TimedOut())
            job.answer(None, 2 * LIMITS.stacks)

    def _on_signal(self, number: int, _frame: object) -> None:
        self._status, self.why_stopped = 128 + number, f"got {signal.Signals(number).name}"
        self._stopping.set()

    # In the child.

    def supervise(self, seed: int) -> NoReturn:
        """Run the program, end all that it leaves behind, and exit with its status."""
        status = 1
        try:
            try:
                signal.signal(signal.SIGTERM, _raise_stop)
                process_tree.signal_on_death_of(self._parent, signal.SIGTERM)
                process_tree.adopt_orphans()
                if self._files:
                    self._files.enter()
                status = self._run_program(seed)
            finally:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
        except _Stop:
            status = 128 + signal.SIGTERM
        except InputError as refusal:
            say(str(refusal))
            status = 2
        except BaseException:
            traceback.print_exc()
        finally:
            with contextlib.suppress(BaseException):
                process_tree.end_descendants(spare=[])
                if os.getppid() != self._parent and not self._files:  # or else its tracer does
                    shutil.rmtree(self._folder)
                    shutil.rmtree(self._options.scratch or self._folder, ignore_errors=True)
            os._exit(status)

    def _run_program(self, seed: int) -> int:
        """Start the ranks or the one command, and return the status once they have ended."""
        options = self._options
        if options.nproc is not None:
            from npu_async.dropin.launcher.elastic import run_ranks

            _forget_own_folder()
            return run_ranks(
                options.program,
                options.nproc,
                options.max_restarts,
                options.keep_survivors,
                seed,
                options.may_share_hash_seed,
            )
        parent = os.getpid()
        if not (child := os.fork()):
            process_tree.signal_on_death_of(parent, signal.SIGKILL)
            _become(options.program, options.may_share_torch)
        while True:  # orphans come here too
            pid, wait_status = os.wait()
            if pid == child:
                return process_tree.exit_status(wait_status)


def _become(program: Program, may_share_torch: bool) -> NoReturn:
    """Turn this fork into the job's one program, with the torch that it has if that is safe."""
    if may_share_torch and program.is_script and imports_torch_first(Path(program.words[0])):
        _forget_own_folder()
        witness.watch()  # before torch_npu, as in a new Python
        preload(["torch_npu"])
        program.run_here()
    program.execute()


def _raise_stop(_number: int, _frame: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Stop


def _forget_own_folder() -> None:
    """Take the command's folder off the path, where a script expects only its own."""
    with contextlib.suppress(ValueError):
        sys.path.remove(str(Path(sys.argv[0]).resolve().parent))
