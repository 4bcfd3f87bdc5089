"""Sees the exceptions that no hook does, as multiprocessing and the data loader catch them."""

import functools
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import get_worker_info

from npu_async import patches
from npu_async.dropin import environment
from npu_async.dropin.witness import witness


def watch_workers(note: Callable[[BaseException, str | None], None]) -> None:
    """Call `note` with each such exception, and with a name for its process if there is one."""

    def watching_the_run(bootstrap: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(bootstrap)
        def bootstrap_and_watch(process: BaseProcess, *args: Any, **options: Any) -> Any:
            target = vars(process).get("_target")
            if getattr(target, "__module__", "") == "torch.multiprocessing.spawn":
                witness.be_rank(environment.likely_rank(process))
            patches.wrap("multiprocessing.process:BaseProcess.run", noting_errors, on=process)
            return bootstrap(process, *args, **options)

        return bootstrap_and_watch

    def noting_errors(run: Callable[[], None]) -> Callable[[], None]:
        def run_and_note() -> None:
            try:
                run()
            except Exception as error:
                note(error, None)
                raise

        return run_and_note

    def noting_a_workers_error(wrap_error: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(wrap_error)
        def note_and_wrap(*args: Any, **options: Any) -> None:
            worker, error = get_worker_info(), sys.exc_info()[1]
            if worker is not None and error is not None:
                note(error, f"DataLoader worker {worker.id}")
            wrap_error(*args, **options)

        return note_and_wrap

    patches.wrap("multiprocessing.process:BaseProcess._bootstrap", watching_the_run)
    patches.wrap("torch._utils:ExceptionWrapper.__init__", noting_a_workers_error)
