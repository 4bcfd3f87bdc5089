"""One `Cluster.run`: a program on every rank, from start to outcome."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from npu_async.api.rank import Rank
from npu_async.api.rank_client import RankClient
from npu_async.engine.engine import wake
from npu_async.errors import RankDeadError, RunError, repeatable_text
from npu_async.events.inputs import ProcessExit, ProgramEnd, Synchronize
from npu_async.events.tracebacks import program_end, with_users_frames
from npu_async.hccl.comm import name_ranks

_MAX_REPORT_LINES = 12


class Run:
    """Starts the program on each rank, and collects what each returns or raises."""

    def __init__(self, program: Callable[[Rank], Awaitable[Any]], size: int) -> None:
        self.results: list[Any] = [None] * size
        self.failed = [False] * size
        self.running: dict[asyncio.Task[None], Rank] = {}
        self.unseen_errors: list[tuple[int, str]] = []
        self._program = program
        self._attempts = [0] * size
        self._idle: asyncio.Future[None] | None = None

    def start(self, rank: Rank) -> None:
        """Start the program on a rank. That of a dead rank fails at once."""
        self._attempts[rank.index] = rank.attempt
        if not rank.alive:
            self._record_outcome(rank, rank._process.death_error(), failed=True)
            return
        task = rank._client.tasks.start(self._main(rank), f"npu_async rank {rank.index} program")
        self.running[task] = rank
        task.add_done_callback(self._task_done)

    async def wait(self) -> None:
        """Wait until no rank's program is running, including those that start meanwhile."""
        while self.running:
            self._idle = asyncio.get_running_loop().create_future()
            await self._idle

    def error(self) -> RunError | None:
        """Return the error that sums up the failed ranks, or None if none has failed."""
        failures = [(rank, self.results[rank]) for rank, bad in enumerate(self.failed) if bad]
        if not failures:
            return None
        lines = summarise([(rank, _first_line(rank, error)) for rank, error in failures])
        error = RunError(
            f"{len(failures)} of {len(self.results)} ranks failed:{lines}", self.results
        )
        raised = (error for _, error in failures if not isinstance(error, RankDeadError))
        error.__cause__ = next(raised, None)
        return error

    async def _main(self, rank: Rank) -> None:
        """Run the program on one rank, and end it as torch_npu ends a process."""
        client = rank._client
        try:
            body = self._program(rank)
            if not inspect.isawaitable(body):
                raise TypeError("a rank's program must be an async function")
            value = await body
            if unseen := await client.wait(Synchronize(at_exit=True)):
                self.unseen_errors.append((rank.index, unseen))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if not rank.alive:
                raise asyncio.CancelledError from None
            self._record_outcome(rank, with_users_frames(_as_reported(client, error)), failed=True)
        except BaseException as error:  # such as pytest's outcomes: the caller's to deal with
            if rank.alive:
                _as_reported(client, error)
            client.process.job.engine.fail(with_users_frames(error))
            return
        else:
            client.call(ProgramEnd())
            self._record_outcome(rank, value, failed=False)
            return
        await _exit(client)

    def _record_outcome(self, rank: Rank, outcome: Any, failed: bool) -> None:
        """Keep what a rank has returned or raised, unless it has been respawned since."""
        if self._attempts[rank.index] == rank.attempt:
            self.results[rank.index] = outcome
            self.failed[rank.index] = failed

    def _task_done(self, task: asyncio.Task[None]) -> None:
        """Note that a rank's program is over, and wake `wait` if it was the last."""
        rank = self.running.pop(task)
        if task.cancelled() and rank._process.failure is None:
            self._record_outcome(rank, rank._process.death_error(), failed=True)
        elif not task.cancelled() and (error := task.exception()) is not None:
            rank._process.job.engine.fail(error)
        if not self.running:
            wake(self._idle)


def _as_reported(client: RankClient, error: BaseException) -> BaseException:
    """Log an uncaught exception, and return it, or the FORCE STOP that takes its place."""
    try:
        client.call(program_end(error))
    except RuntimeError as force_stop:
        force_stop.__cause__ = error
        return force_stop
    return error


async def _exit(client: RankClient) -> None:
    """End a process after an uncaught exception, once torch_npu's exit hook has synchronised."""
    with contextlib.suppress(Exception):
        await client.wait(Synchronize(at_exit=True))
    client.call(ProcessExit())


def _first_line(rank: int, error: BaseException) -> str:
    return repeatable_text(error).partition("\n")[0].replace(f"rank {rank} is dead: ", "")


def summarise(lines: list[tuple[int, str]]) -> str:
    """Return one line for all the ranks that have the same text, the rarest first."""
    ranks_by_text: dict[str, list[int]] = {}
    for rank, text in lines:
        ranks_by_text.setdefault(text, []).append(rank)
    merged = sorted(ranks_by_text.items(), key=lambda item: len(item[1]))
    shown = [f"\n  {name_ranks(ranks)}: {text}" for text, ranks in merged[:_MAX_REPORT_LINES]]
    more = f"\n  and {len(merged) - len(shown)} more" if len(merged) > len(shown) else ""
    return "".join(shown) + more
