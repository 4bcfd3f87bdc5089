"""Runs a program's main function."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio
from typing_extensions import TypeVarTuple, Unpack

from npu_async.engine.loop import new_event_loop
from npu_async.events.tracebacks import with_users_frames
from npu_async.faults.trial import Trial

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


def run(main: Callable[[Unpack[Ts]], Awaitable[T]], *args: Unpack[Ts]) -> T:
    """Run `main(*args)` on virtual time and return its result, as `anyio.run` does on real time."""
    trial = Trial.wanting_a_result()
    is_first = trial is not None and not trial.is_claimed
    try:
        result = anyio.run(main, *args, backend_options={"loop_factory": new_event_loop})
    except Exception as error:
        with_users_frames(error)
        raise
    if trial is not None and is_first and trial.is_claimed:
        trial.record_returned("main", result)
    return result
