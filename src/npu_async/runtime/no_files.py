"""Keeps a process that only repeats a job's calls from writing that job's files."""

from npu_async.hccl.flight_recorder import DebugInfoWriter
from npu_async.runtime.process import Process


class _Discard(DebugInfoWriter):
    """Takes the flight recorder's dumps, and drops them."""

    def write(self, trace: bytes) -> None:
        pass


def write_no_files(process: Process) -> None:
    """Turn off a process's dumps and status file, since a log must not make a replay write any."""
    process.backend.recorder.register_writer(_Discard())
    process.backend.status_file.folder = None
