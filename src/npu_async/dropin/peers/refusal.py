"""Ends a job that cannot go on with played ranks."""

from typing import NoReturn

from npu_async.dropin.job import wire
from npu_async.dropin.job.connection import ask_job


def give_up(why: str) -> NoReturn:
    """End all of the job's processes, and have the command say why."""
    ask_job(wire.Unfoldable(why))
    raise AssertionError("the job has gone on")
