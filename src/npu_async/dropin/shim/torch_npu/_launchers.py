"""Lets the job hear of a rank's failure from torch's own launchers, as it does from `--nproc`."""

import functools
import time
from collections.abc import Callable
from typing import Any

from npu_async import patches
from npu_async.dropin.process.ending import tell_of_exit
from npu_async.dropin.process.state import state

_RANKS = "torch.distributed.elastic.multiprocessing.api:SubprocessContext"


def watch_launchers() -> None:
    """Patch `torch.multiprocessing.spawn` now, and torchrun once it is imported."""
    patches.wrap("torch.multiprocessing.spawn:_wrap", _noting_uncaught)
    patches.wrap(f"{_RANKS}._start", _noting_the_start, lazily=True)
    patches.wrap(f"{_RANKS}._close", _telling_of_failures, lazily=True)


def _noting_uncaught(run_rank: Callable[..., None]) -> Callable[..., None]:
    """Log the exception of a spawned rank, which torch catches so that no hook sees it."""

    @functools.wraps(run_rank)
    def run_and_note(function: Any, *args: Any) -> None:
        try:
            run_rank(function, *args)
        except SystemExit as leaving:
            if leaving.code == 1 and isinstance(leaving.__context__, Exception):
                state.ending.note_uncaught(leaving.__context__)
            raise

    return run_and_note


def _noting_the_start(start: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(start)
    def note_and_start(ranks: Any, *args: Any, **kwargs: Any) -> Any:
        ranks._npu_async_began = time.monotonic()
        return start(ranks, *args, **kwargs)

    return note_and_start


def _telling_of_failures(close: Callable[..., Any]) -> Callable[..., Any]:
    """Tell the job of the failed ranks at the first close, which has yet to end the others."""

    @functools.wraps(close)
    def tell_and_close(ranks: Any, *args: Any, **kwargs: Any) -> Any:
        if began := vars(ranks).pop("_npu_async_began", None):
            for local, failure in ranks._failures.items():
                rank, code = int(ranks.envs[local].get("RANK", local)), failure.exitcode
                status = 128 - code if code < 0 else code
                tell_of_exit(rank, failure.pid, status, time.monotonic() - began)
        return close(ranks, *args, **kwargs)

    return tell_and_close
