"""Ends a job that cannot go on with the ranks that it plays."""

from typing import NoReturn

from npu_async.dropin.job import wire
from npu_async.dropin.job.connection import ask_job
from npu_async.settings.fold import Fold


def give_up(why: str) -> NoReturn:
    """End all of the job's processes, and have the command say why."""
    ask_job(wire.Unfoldable(why))
    raise AssertionError("the job has gone on")


def start_again(fold: Fold, why: str) -> NoReturn:
    """End all of the job's processes, and have it start again with this fold."""
    ask_job(wire.Refold(fold, why))
    raise AssertionError("the job has gone on")
