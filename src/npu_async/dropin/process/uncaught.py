"""Tells the job of an uncaught exception in a process that has not used a device."""

import multiprocessing
import os
import sys

from npu_async.dropin import environment
from npu_async.dropin.job import wire
from npu_async.dropin.job.connection import tell_job
from npu_async.dropin.own_role import own_origin
from npu_async.errors import gap_behind, loggable, repeatable_text
from npu_async.events.source import raising_line

# With these a launcher only passes on what the job has heard from the rank itself.
_LAUNCHERS = ("torch.distributed.elastic.multiprocessing", "torch.multiprocessing.spawn")


def tell_of(
    error: BaseException, is_a_rank: bool, rank: int | None = None, process: str | None = None
) -> None:
    """Send the exception to the job, unless it is only an echo of another.

    `rank` is this process's own or that of the rank that it belongs to, and by default is its RANK.
    """
    is_passed_on = isinstance(error, KeyboardInterrupt) or type(error).__module__.startswith(
        _LAUNCHERS
    )
    if is_passed_on or environment.JOB not in os.environ:
        return
    if rank is None and environment.rank_id() >= 0:
        rank = environment.rank_id()
    name, text = loggable(process or _process_name()), loggable(repeatable_text(error))
    source, gap = raising_line(error), gap_behind(error)
    tell_job(wire.Raised(rank, is_a_rank, name, text, source, gap, own_origin()))


def _process_name() -> str:
    if multiprocessing.parent_process() is not None:
        return multiprocessing.current_process().name
    return f"a process of {os.path.basename(sys.argv[0]) if sys.argv else 'Python'}"
