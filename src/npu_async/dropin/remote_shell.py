"""Stands in for a remote shell in a job by shapes, and fails as if the host were out of reach."""

import sys

from npu_async.dropin import environment
from npu_async.dropin.job import wire
from npu_async.dropin.job.connection import tell_job
from npu_async.errors import say

_UNREACHABLE = 255  # the status of ssh


def refuse(command: str) -> int:
    """Say why the command is not run. The job notes it too, as a launcher may hide the output."""
    why = (
        f"{command} is not run in a job by shapes; for several nodes use torchrun --nnodes M, or "
        "give the training script with --nproc N --nnodes M"
    )
    say(why)
    tell_job(wire.Note(max(0, environment.rank_id()), why))
    return _UNREACHABLE


if __name__ == "__main__":
    sys.exit(refuse(sys.argv[1]))
