"""TORCH_HCCL_STATUS_SAVE_ENABLE: a file with each group's latest call, for a cluster's monitor."""

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from npu_async.errors import say
from npu_async.hccl.work import Work


class _Place(NamedTuple):
    rank: int
    device: int
    ranks: int


class StatusFile:
    """Writes the one file that a process's watchdogs share. With no `folder` it writes nothing."""

    __slots__ = ("_began_ms", "_latest", "_place", "folder")

    def __init__(self, folder: str | None) -> None:
        self.folder = folder
        self._latest: dict[str | None, dict[str, object]] = {}  # by group
        self._place: _Place | None = None  # known from the first work
        self._began_ms = 0

    def note(self, work: Work) -> None:
        """Remember a work as its group's latest call."""
        if self._place is None:
            self._place = _Place(work.log.rank, work.device.index, work.group_size)
            self._began_ms = time.time_ns() // 10**6
        self._latest[work.call.group] = {
            "seq": work.seq,
            "op_type": work.plan.op_type,
            "pg_id": work.call.group,
            "comm_ids": work.comm.name,
            "status": "end" if work.state == "completed" else "start",
        }

    def save(self, error: str = "", has_ended: bool = False) -> None:
        """Replace the file, in one step so that a reader never sees half of it."""
        if self.folder is None or self._place is None:
            return
        rank, device, ranks = self._place
        master = os.environ.get("MASTER_ADDR", "127.0.0.1")
        name = f"torch_hccl_status-{rank}_{master}_{device}_{ranks}_{os.getpid()}_{self._began_ms}"
        status = {
            "last_comm_op": list(self._latest.values()),
            "is_master": rank == 0,
            "exception_message": error,
            "global_pg_end_time": time.time_ns() // 10**6 if has_ended else self._began_ms,
        }
        partial = Path(self.folder, f".{name}")
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps(status))
            partial.replace(Path(self.folder, f"{name}.log"))
        except OSError as problem:  # as upstream, the job goes on
            say(f"cannot write HCCL's status file in {self.folder}: {problem.strerror}")
            self.folder = None
