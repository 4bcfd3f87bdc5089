"""Runs a script again and again for `explore`, each time in a fork that has torch imported."""

import contextlib
import gc
import importlib
import os
import re
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from npu_async.analysis.explain.result import first_words
from npu_async.analysis.explore.search import NEW_FOLDER, Ran
from npu_async.cli.hosting import has_own_cluster
from npu_async.dropin.job.spec import JobSpec
from npu_async.dropin.launcher import process_tree
from npu_async.dropin.launcher.run import TIMED_OUT, Launch, host_job
from npu_async.dropin.native.build import build
from npu_async.errors import InputError, say
from npu_async.faults.fault import Fault
from npu_async.faults.trial import Trial

_PRELOADED = (
    "torch._dynamo",
    "npu_async.api.cluster",
    "npu_async.dropin.launcher.elastic",
    "anyio._backends._asyncio",
)
_EXCEPTION = re.compile(
    r"^(?:\[rank\d+\]: |[ |]+)?((?:\w+\.)*\w*(?:Error|Exception)\b.*)", re.MULTILINE
)
_TAIL_BYTES = 1 << 20


class Trials:
    def __init__(self, launch: Launch, spec: JobSpec, trial: Trial) -> None:
        self.timeout = launch.timeout
        # Then it needs no coordinator or compiler. The first run shows if the guess is right.
        source = Path(launch.program.words[0]).read_bytes()
        self.opens_a_cluster = launch.nproc is None and b"Cluster(" in source
        self.output = ""
        script, *args = launch.program.words
        args = [each.replace(NEW_FOLDER, str(trial.folder / "tmp")) for each in args]
        self._launch = replace(launch, program=replace(launch.program, words=(script, *args)))
        self._trial = trial
        self._spec = replace(spec, log=self._trial.folder / "job.jsonl")
        for module in _PRELOADED:
            importlib.import_module(module)
        gc.freeze()

    def __call__(self, faults: Sequence[Fault]) -> Ran:
        trial = self._trial
        for file in trial.folder.iterdir():
            shutil.rmtree(file) if file.is_dir() else file.unlink()
        (trial.folder / "tmp").mkdir()
        if not self.opens_a_cluster:
            build()
        sys.stdout.flush()
        parent = os.getpid()
        if not (pid := os.fork()):
            self._be_the_run(parent, faults)
        status = self._wait(pid)
        self.output = output = _tail(trial.folder / "output")
        if not faults and self.opens_a_cluster != has_own_cluster(trial):
            self.opens_a_cluster = not self.opens_a_cluster
            if not self.opens_a_cluster:
                return self(faults)
        errors = _EXCEPTION.findall(output)
        error = errors[-1 if self.opens_a_cluster else 0] if errors else f"status {status}"
        return Ran(
            status,
            status == TIMED_OUT,
            first_words(error),
            trial.result(),
            trial.cluster_log if self.opens_a_cluster else trial.folder / "job.jsonl",
        )

    def _be_the_run(self, parent: int, faults: Sequence[Fault]) -> None:
        status = 2
        try:
            process_tree.signal_on_death_of(parent, signal.SIGTERM)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            file = os.open(self._trial.folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            for number in (1, 2):
                os.dup2(file, number)
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
            self._trial.begin(faults, check_races=False, wants_result=True)
            if self.opens_a_cluster:
                status = self._launch.program.run_as_main()
            else:
                launch, spec = (
                    replace(self._launch, timeout=self.timeout),
                    replace(self._spec, faults=faults),
                )
                status = host_job(launch, spec, None, lambda _: None).status
        except InputError as error:
            say(str(error))
        except BaseException:
            traceback.print_exc()
        finally:
            with contextlib.suppress(BaseException):
                sys.stdout.flush()
            os._exit(status)

    def _wait(self, pid: int) -> int:
        """A coordinator keeps the time limit itself."""
        began = time.monotonic()
        try:
            while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
                if (
                    self.opens_a_cluster
                    and self.timeout
                    and time.monotonic() - began > self.timeout
                ):
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
                    return TIMED_OUT
                time.sleep(0.002)
        except KeyboardInterrupt:
            os.kill(pid, signal.SIGTERM)
            os.waitpid(pid, 0)
            raise
        return process_tree.exit_status(ended[1])


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace")
