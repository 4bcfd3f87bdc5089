"""Sees the exceptions that no hook does, as multiprocessing and the data loader catch them."""

import functools
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

import torch._utils
import wrapt
from torch.utils.data import get_worker_info

from npu_async.dropin import environment
from npu_async.dropin.witness import witness


def watch_workers(note: Callable[[BaseException, str | None], None]) -> None:
    """Call `note` with each such exception, and with a name for its process if there is one."""
    base: Any = BaseProcess
    bootstrap = base._bootstrap

    @functools.wraps(bootstrap)
    def bootstrap_and_watch(process: BaseProcess, *args: Any, **options: Any) -> Any:
        target = vars(process).get("_target")
        if getattr(target, "__module__", "") == "torch.multiprocessing.spawn":
            witness.be_rank(environment.likely_rank(process))
        vars(process)["run"] = functools.partial(run_and_note, process.run)
        return bootstrap(process, *args, **options)

    def run_and_note(run: Callable[[], None]) -> None:
        try:
            run()
        except Exception as error:
            note(error, None)
            raise

    def wrap_and_note(wrap: Any, _: object, args: Any, options: Any) -> None:
        worker, error = get_worker_info(), sys.exc_info()[1]
        if worker is not None and error is not None:
            note(error, f"DataLoader worker {worker.id}")
        wrap(*args, **options)

    base._bootstrap = bootstrap_and_watch
    wrapt.wrap_function_wrapper(torch._utils, "ExceptionWrapper.__init__", wrap_and_note)
