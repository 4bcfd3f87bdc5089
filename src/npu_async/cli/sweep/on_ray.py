"""Runs trials on a Ray cluster. Each of its actors keeps a process that forks them."""

import contextlib
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from npu_async.analysis.explore.ran import Ran, Schedule, check_fault_free
from npu_async.cli.programs import check_program, prepare_environment
from npu_async.cli.sweep.target import Target
from npu_async.errors import InputError
from npu_async.faults.fault import Fault
from npu_async.settings.variables.reading import OF_A_PROGRAM

_SERVE = "from npu_async.cli.sweep.on_ray import serve; serve()"
_PLACEMENT_SECONDS = 60
_READY = b"ready\n"


class _Order(msgspec.Struct):
    """One trial, as it is sent to a node."""

    target: Target
    folder: str
    faults: list[str]
    timeout: float | None
    timeout_afresh: float | None
    is_afresh: bool
    is_compared: bool  # with a fault-free run
    compares_downloads: bool


class _Worker:
    """A Ray actor that passes orders to a child, since it has threads and so cannot fork them."""

    def __init__(self, env: dict[str, str]) -> None:
        self._server = subprocess.Popen(
            [sys.executable, "-c", _SERVE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=trial_environment(os.environ, env),
        )

    def run(self, number: int, order: bytes) -> tuple[int, str, bytes]:
        """Have one trial run. Return its number, this node's name and the encoded outcome."""
        assert self._server.stdin is not None
        assert self._server.stdout is not None
        self._server.stdin.write(order + b"\n")
        self._server.stdin.flush()
        return number, socket.gethostname(), self._server.stdout.readline()

    def why_not_ready(self) -> str | None:
        """Wait until the child can take orders, or say on which node it has failed to start."""
        assert self._server.stdout is not None
        if _READY in iter(self._server.stdout.readline, b""):
            return None
        return f"its process on {socket.gethostname()} exited with {self._server.wait()}"


def program_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return the part of the user's environment that goes to the nodes."""
    return {name: env[name] for name in OF_A_PROGRAM if name in env}


def trial_environment(of_node: Mapping[str, str], passed_on: dict[str, str]) -> dict[str, str]:
    """Return a node's environment with the user's variables in place of its own."""
    kept = (name for name in of_node if name not in OF_A_PROGRAM and not name.startswith("RAY_"))
    return {name: of_node[name] for name in kept} | passed_on


class RayTrials:
    """Does what `Trials` does, on the nodes of a Ray cluster."""

    def __init__(self, target: Target, jobs: int | None, address: str) -> None:
        try:
            import ray
        except ImportError:
            raise InputError("--ray needs Ray: pip install ray") from None
        self.timeout: float | None = None
        self.expected: str | None = None
        self.timeout_afresh: float | None = None
        self._whole_result: str | None = None  # of the fault-free run, with its downloads
        self._ray, self._target = ray, target
        try:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InputError(f"no Ray cluster answers at {address}: {error}") from None
        cpus = int(ray.cluster_resources().get("CPU", 0))
        if not cpus or (jobs or 0) > cpus:
            raise InputError(f"each of --jobs takes one CPU, and the Ray cluster has {cpus}")
        kind: Any = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_Worker)
        workers = [kind.remote(program_variables(os.environ)) for _ in range(jobs or cpus)]
        asked = {worker.why_not_ready.remote(): worker for worker in workers}
        ready, _ = ray.wait(list(asked), num_returns=len(asked), timeout=_PLACEMENT_SECONDS)
        if not ready:
            raise InputError(f"the Ray cluster had no free CPU for {_PLACEMENT_SECONDS} s")
        try:
            problems = list(filter(None, ray.get(ready)))
        except ray.exceptions.RayError as error:
            problems = [str(error)]
        if problems:
            raise InputError(f"a Ray node cannot run trials: {problems[0]}")
        self._pool: Any = ray.util.ActorPool([asked[answer] for answer in ready])
        self._one_worker: Any = ray.util.ActorPool([asked[ready[0]]])

    def run(self, schedules: Sequence[Schedule]) -> Iterator[tuple[Schedule, Ran]]:
        return self._run(schedules, is_afresh=False)

    def run_afresh(self, schedules: Sequence[Schedule]) -> Iterator[tuple[Schedule, Ran]]:
        return self._run(schedules, is_afresh=True)

    def import_libraries(self, healthy: Ran) -> None:
        """Do nothing here, since each node does it after a fault-free run of its own."""

    def close(self) -> None:
        """Do nothing, since Ray ends the actors with this process."""

    def _run(
        self, schedules: Sequence[Schedule], is_afresh: bool
    ) -> Iterator[tuple[Schedule, Ran]]:
        """Yield each schedule with its outcome, in the order in which the runs end."""
        encoded = list(enumerate(self._order_for(faults, is_afresh) for faults in schedules))
        # Fault-free runs are compared with each other, so they must have the same processor.
        pool = self._pool if any(schedules) else self._one_worker
        try:
            for number, host, answer in pool.map_unordered(_submit, encoded):
                ran = msgspec.json.decode(answer or b'"its process has ended"', type=Ran | str)
                if isinstance(ran, str):
                    raise InputError(f"a trial cannot run on the Ray node {host}: {ran}")
                if not schedules[number] and self._whole_result is None:
                    self._whole_result = ran.result.expected
                yield schedules[number], ran
        except self._ray.exceptions.RayError as error:
            raise InputError(
                f"the Ray cluster failed; --resume goes on from here: {error}"
            ) from None

    def _order_for(self, faults: Schedule, is_afresh: bool) -> bytes:
        order = _Order(
            self._target,
            os.getcwd(),
            list(map(str, faults)),
            self.timeout,
            self.timeout_afresh,
            is_afresh,
            is_compared=self.expected is not None,
            compares_downloads=self.expected == self._whole_result,
        )
        return msgspec.json.encode(order)


def _submit(worker: Any, order: tuple[int, bytes]) -> Any:
    """Give a numbered order to a free worker."""
    return worker.run.remote(*order)


def serve() -> None:
    """Answer each order on standard input with one line, until the actor ends."""
    trials: Any = None
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    with contextlib.suppress(BrokenPipeError, KeyboardInterrupt):
        answers.write(_READY)
        for line in sys.stdin.buffer:
            order = msgspec.json.decode(line, type=_Order)
            answer: Ran | str
            try:
                trials = trials or _trials_for(order)
                trials.timeout, trials.timeout_afresh = order.timeout, order.timeout_afresh
                if order.is_compared and trials.expected is None:
                    trials.expected = _own_expected_result(trials, order.compares_downloads)
                run = trials.run_afresh if order.is_afresh else trials.run
                [(_, answer)] = run([tuple(map(Fault.parse, order.faults))])
            except (InputError, OSError) as error:
                answer = str(error)
            answers.write(msgspec.json.encode(answer) + b"\n")


def _own_expected_result(trials: Any, with_downloads: bool) -> str | None:
    """Make a fault-free run on this node, since another processor may round otherwise."""
    ran: Ran = dict(trials.run_afresh([()]))[()]
    check_fault_free(ran)
    trials.import_libraries(ran)
    return (ran.result if with_downloads else ran.result.without_downloads()).expected


def _trials_for(order: _Order) -> Any:
    """Set this process up as `explore` does, and return what runs its trials."""
    os.chdir(order.folder)
    check_program(order.target.words, order.target.is_script)
    prepare_environment(order.target.nproc)
    from npu_async.cli.sweep.trials import Trials

    return Trials(order.target, jobs=1)
