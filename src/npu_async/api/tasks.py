"""Keeps each rank's tasks apart from the others', and ends them when the rank dies."""

import asyncio
import contextlib
import contextvars
import sys
import types
from collections.abc import Coroutine, Generator, Iterator
from typing import Any, TypeVar

import torch

from npu_async.api.torch_state import Modes, Rng, current_modes, switch_modes
from npu_async.api.unwinding import Unwinding, frames_of

T = TypeVar("T")
_MAX_UNWIND_STEPS = 1_000


class RankTasks:
    """A rank's program and every task that it starts."""

    def __init__(self, rng: Rng) -> None:
        self.rng = rng
        self.dead = False
        self.tasks: dict[asyncio.Future[Any], None] = {}
        self.unwinding: Unwinding | None = None  # of the task that is running, once dead
        self._refusals = 0

    def start(self, program: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
        """Start a task that belongs to this rank, as will those that it starts."""
        context = contextvars.copy_context()
        context.run(_OWNER.set, self)
        return context.run(asyncio.create_task, program, name=name)

    def is_current(self) -> bool:
        """Return whether the running task belongs to this rank."""
        return _OWNER.get(None) is self

    def cancellation(self) -> asyncio.CancelledError:
        """Return the error for a dead rank's call.

        A loop that retries the call may never come to an await, so in the end it is unwound by
        force.
        """
        self._refusals += 1
        if self._refusals > _MAX_UNWIND_STEPS and self.unwinding is not None:
            self.unwinding.begin_here()
        return asyncio.CancelledError()

    def kill(self) -> None:
        """Mark the rank as dead, and cancel all its tasks."""
        self.dead = True
        for task in self.tasks:
            task.cancel()


_OWNER: contextvars.ContextVar[RankTasks] = contextvars.ContextVar("npu_async rank")


@types.coroutine
def _drive(owner: RankTasks, body: Coroutine[Any, Any, T], modes: Modes) -> Generator[Any, Any, T]:
    """Step `body` with its rank's torch state swapped in."""
    thrown: BaseException | None = None
    unwind_steps = 0
    guards: list[torch.inference_mode] = []
    try:
        while True:
            outer, outer_rng = current_modes(), owner.rng.swap_in()
            if modes != outer:
                _leave(guards)
                switch_modes(outer, modes)
            try:
                if owner.dead:
                    owner.unwinding = Unwinding(sys._getframe())
                    if unwind_steps > _MAX_UNWIND_STEPS:
                        owner.unwinding.begin(frames_of(body))
                awaited = body.send(None) if thrown is None else body.throw(thrown)
            except StopIteration as returned:
                return returned.value  # type: ignore[no-any-return]
            finally:
                if owner.unwinding is not None:
                    owner.unwinding.end()
                thrown = owner.unwinding = None
                owner.rng.swap_out(outer_rng)
                del outer_rng  # 5 KiB for every waiting task
                modes = current_modes()
                if modes != outer:
                    if modes.inference != outer.inference:
                        guards.append(torch.inference_mode(outer.inference))
                        guards[-1].__enter__()
                    switch_modes(modes, outer)
            if owner.dead and awaited is not None:  # nothing that it waits for may come about
                awaited.cancel()
                awaited = None
            try:
                yield awaited
            except BaseException as error:
                thrown = error
            if owner.dead:
                unwind_steps += 1
                thrown = asyncio.CancelledError()
    finally:
        _leave(guards)


def _leave(guards: list[torch.inference_mode]) -> None:
    """Exit the guards that have switched inference mode, the latest first."""
    while guards:
        guards.pop().__exit__(None, None, None)


async def _owned(owner: RankTasks, body: Coroutine[Any, Any, T], modes: Modes) -> T:
    """Wrap `_drive` in a native coroutine, which is what a task takes."""
    return await _drive(owner, body, modes)


class _TaskFactory:
    """Creates a loop's tasks, and gives each to the rank whose task has started it."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous
        self.users = 0

    def __call__(self, loop: asyncio.AbstractEventLoop, body: Any, **options: Any) -> Any:
        context = options.get("context")
        owner = _OWNER.get(None) if context is None else context.get(_OWNER)
        if owner is None:
            if self.previous is not None:
                return self.previous(loop, body, **options)
            return asyncio.Task(body, loop=loop, **options)
        task = asyncio.Task(_owned(owner, body, current_modes()), loop=loop, **options)
        owner.tasks[task] = None

        def forget(_: object) -> None:
            del owner.tasks[task]
            body.close()  # it has not run if the task was cancelled before its first step

        task.add_done_callback(forget)
        if owner.dead:
            task.cancel()
        return task


@contextlib.contextmanager
def owning_tasks(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Make each task that a rank starts belong to that rank, while this lasts."""
    factory = loop.get_task_factory()
    if not isinstance(factory, _TaskFactory):
        factory = _TaskFactory(factory)
        loop.set_task_factory(factory)
    factory.users += 1
    try:
        yield
    finally:
        factory.users -= 1
        if not factory.users:
            loop.set_task_factory(factory.previous)
