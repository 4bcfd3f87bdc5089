"""Runs trials on a Ray cluster. Each of its actors keeps a process that forks them."""

import contextlib
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from npu_async.analysis.explore.ran import Ran, Schedule
from npu_async.cli.programs import check_program, prepare_environment
from npu_async.cli.sweep.target import Target
from npu_async.errors import InputError
from npu_async.faults.fault import Fault
from npu_async.settings.environment import emulated_variables

_SERVE = "from npu_async.cli.sweep.on_ray import serve; serve()"
_PLACEMENT_SECONDS = 60


class _Order(msgspec.Struct):
    """One trial, as it is sent to a node."""

    target: Target
    folder: str
    faults: list[str]
    timeout: float | None
    expected: str | None


class _Worker:
    """A Ray actor that passes orders to a child, since it has threads and so cannot fork them."""

    def __init__(self, env: dict[str, str]) -> None:
        own = {name: os.environ[name] for name in os.environ if not name.startswith("RAY_")}
        self._server = subprocess.Popen(
            [sys.executable, "-c", _SERVE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=own | env,
        )

    def run(self, number: int, order: bytes) -> tuple[int, str, bytes]:
        """Have one trial run. Return its number, this node's name and the encoded outcome."""
        assert self._server.stdin is not None
        assert self._server.stdout is not None
        self._server.stdin.write(order + b"\n")
        self._server.stdin.flush()
        return number, socket.gethostname(), self._server.stdout.readline()

    def is_ready(self) -> bool:
        return self._server.poll() is None


class RayTrials:
    """Does what `Trials` does, on the nodes of a Ray cluster."""

    def __init__(self, target: Target, jobs: int | None, address: str) -> None:
        try:
            import ray
        except ImportError:
            raise InputError("--ray needs Ray: pip install ray") from None
        self.timeout: float | None = None
        self.expected: str | None = None
        self._ray, self._target = ray, target
        try:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InputError(f"no Ray cluster answers at {address}: {error}") from None
        cpus = int(ray.cluster_resources().get("CPU", 0))
        if not cpus or (jobs or 0) > cpus:
            raise InputError(f"each of --jobs takes one CPU, and the Ray cluster has {cpus}")
        kind: Any = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_Worker)
        workers = [kind.remote(emulated_variables(os.environ)) for _ in range(jobs or cpus)]
        asked = {worker.is_ready.remote(): worker for worker in workers}
        ready, _ = ray.wait(list(asked), num_returns=len(asked), timeout=_PLACEMENT_SECONDS)
        if not ready:
            raise InputError(f"the Ray cluster had no free CPU for {_PLACEMENT_SECONDS} s")
        self._pool: Any = ray.util.ActorPool([asked[answer] for answer in ready])

    def run(self, schedules: Sequence[Schedule]) -> Iterator[tuple[Schedule, Ran]]:
        """Yield each schedule with its outcome, in the order in which the runs end."""
        orders = (
            _Order(self._target, os.getcwd(), list(map(str, faults)), self.timeout, self.expected)
            for faults in schedules
        )
        encoded = list(enumerate(map(msgspec.json.encode, orders)))
        try:
            for number, host, answer in self._pool.map_unordered(_submit, encoded):
                ran = msgspec.json.decode(answer or b'"its process has ended"', type=Ran | str)
                if isinstance(ran, str):
                    raise InputError(f"a trial cannot run on the Ray node {host}: {ran}")
                yield schedules[number], ran
        except self._ray.exceptions.RayError as error:
            raise InputError(
                f"the Ray cluster failed; --resume goes on from here: {error}"
            ) from None


def _submit(worker: Any, order: tuple[int, bytes]) -> Any:
    """Give a numbered order to a free worker."""
    return worker.run.remote(*order)


def serve() -> None:
    """Answer each order on standard input with one line, until the actor ends."""
    trials: Any = None
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    with contextlib.suppress(BrokenPipeError, KeyboardInterrupt):
        for line in sys.stdin.buffer:
            order = msgspec.json.decode(line, type=_Order)
            answer: Ran | str
            try:
                trials = trials or _trials_for(order)
                trials.timeout, trials.expected = order.timeout, order.expected
                [(_, answer)] = trials.run([tuple(map(Fault.parse, order.faults))])
            except (InputError, OSError) as error:
                answer = str(error)
            answers.write(msgspec.json.encode(answer) + b"\n")


def _trials_for(order: _Order) -> Any:
    """Set this process up as `explore` does, and return what runs its trials."""
    os.chdir(order.folder)
    check_program(order.target.words, order.target.is_script)
    prepare_environment(order.target.nproc)
    from npu_async.cli.sweep.trials import Trials

    return Trials(order.target, jobs=1)
