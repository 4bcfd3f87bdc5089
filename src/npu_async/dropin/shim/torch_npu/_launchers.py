"""Lets the job hear of a rank's failure from torch's own launchers, as it does from `--nproc`."""

import functools
import sys
import time
from typing import Any

import torch.multiprocessing  # noqa: F401
import wrapt

from npu_async.dropin.process.state import state, tell_of_exit


def watch_launchers() -> None:
    _watch_spawn(sys.modules["torch.multiprocessing.spawn"])
    wrapt.register_post_import_hook(
        _watch_torchrun, "torch.distributed.elastic.multiprocessing.api"
    )


def _watch_spawn(spawn: Any) -> None:
    """It catches a rank's exception, so no exception hook sees that."""
    run_rank = spawn._wrap

    @functools.wraps(run_rank)
    def run_and_note(function: Any, *args: Any) -> None:
        try:
            run_rank(function, *args)
        except SystemExit as leaving:
            if leaving.code == 1 and isinstance(leaving.__context__, Exception):
                state.note_uncaught(leaving.__context__)
            raise

    spawn._wrap = run_and_note


def _watch_torchrun(api: Any) -> None:
    def start(plain: Any, ranks: Any, args: Any, kwargs: Any) -> Any:
        ranks._npu_async_began = time.monotonic()
        return plain(*args, **kwargs)

    def close(plain: Any, ranks: Any, args: Any, kwargs: Any) -> Any:
        """The first time, it has yet to end the ranks that have not failed."""
        began = vars(ranks).pop("_npu_async_began", None)
        for local, failure in ranks._failures.items() if began else ():
            rank, code = int(ranks.envs[local].get("RANK", local)), failure.exitcode
            status, lived = 128 - code if code < 0 else code, time.monotonic() - began
            tell_of_exit(rank, status, lived)
        return plain(*args, **kwargs)

    wrapt.wrap_function_wrapper(api, "SubprocessContext._start", start)
    wrapt.wrap_function_wrapper(api, "SubprocessContext._close", close)
