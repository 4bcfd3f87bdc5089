"""The flight recorder's ring of recent calls, and the writer that dumps go to."""

import json
import os
import pickle
import traceback
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.distributed import DistBackendError

from npu_async.engine.queues import EMPTY
from npu_async.hccl.dtypes import scalar_type_name
from npu_async.hccl.topology import Ranks
from npu_async.hccl.work import Work
from npu_async.settings.limits import MILLISECOND

_VERSION = "2.4"
_OWN_CODE = str(Path(__file__).parents[1]) + os.sep


class DebugInfoWriter:
    """Writes a rank's dump to `<prefix><rank>`. Override `write` to send it elsewhere."""

    def __init__(self, prefix: str | os.PathLike[str] = "", rank: int = 0) -> None:
        self.target = f"{os.fspath(prefix)}{rank}"

    def write(self, trace: bytes) -> None:
        """Store one dump. Override this to send dumps elsewhere."""
        Path(self.target).write_bytes(trace)


def caller_frames() -> list[dict[str, Any]]:
    """Return the program's own frames on this thread, innermost first."""
    return [
        {"name": frame.f_code.co_name, "filename": frame.f_code.co_filename, "line": line}
        for frame, line in traceback.walk_stack(None)
        if not frame.f_code.co_filename.startswith(_OWN_CODE)
    ]


@dataclass(slots=True)
class GroupRecord:
    """Holds the counters of a group that a dump shows."""

    number: int
    name: str
    ranks: Ranks
    collectives: int = 0
    p2p_calls: int = 0
    last_enqueued: int = -1
    last_started: int = -1
    last_completed: int = -1


@dataclass(slots=True)
class _Entry:
    """Holds one recorded call, with its group's counters as they were then."""

    number: int
    group: GroupRecord
    collective_seq: int
    p2p_seq: int
    work: Work
    frames: list[dict[str, Any]]


class FlightRecorder:
    """Keeps a process's latest `size` calls, for a dump in the format that PyTorch analyses."""

    def __init__(self, size: int, prefix: str, rank: int) -> None:
        self.size = size
        self.groups: dict[int, GroupRecord] = {}  # those that have needed a communicator
        self._entries: deque[_Entry] = deque(maxlen=size) if size else EMPTY
        self._recorded = 0
        self._default_writer = (prefix, rank)
        self._writer: DebugInfoWriter | None = None

    def __len__(self) -> int:
        return len(self._entries)

    def record(self, group: GroupRecord, work: Work, frames: list[dict[str, Any]]) -> None:
        """Add a call to the ring, unless it is a coalesced one."""
        if not work.name.endswith("coalesced"):
            entry = _Entry(self._recorded, group, group.collectives, group.p2p_calls, work, frames)
            self._entries.append(entry)
            self._recorded += 1

    def register_writer(self, writer: DebugInfoWriter) -> None:
        if self._writer is not None:
            raise DistBackendError("debugInfoWriter already registered")
        self._writer = writer

    def writer(self) -> DebugInfoWriter:
        """Return the writer. The first use registers the default, and no other can follow."""
        if self._writer is None:
            self._writer = DebugInfoWriter(*self._default_writer)
        return self._writer

    def dump(
        self,
        now: int,
        *,
        as_json: bool = False,
        include_collectives: bool = True,
        include_stack_traces: bool = True,
        only_active: bool = False,
    ) -> bytes:
        """Return the groups and the recorded calls, pickled or as JSON."""
        counter = str if as_json else int
        trace: dict[str, Any] = {
            "version": _VERSION,
            "pg_config": {
                group.name: {"name": group.name, "desc": "", "ranks": str(list(group.ranks))}
                for group in self.groups.values()
            },
            "pg_status": {
                str(group.number): {
                    "last_enqueued_collective": counter(group.last_enqueued),
                    "last_started_collective": counter(group.last_started),
                    "last_completed_collective": counter(group.last_completed),
                }
                for group in self.groups.values()
            },
        }
        entries = [
            _dumped_entry(entry, now, as_json, include_stack_traces and not as_json)
            for entry in self._entries
            if not (only_active and entry.work.state == "completed")
        ]
        if include_collectives and (entries or not as_json):
            trace["entries"] = entries
        return json.dumps(trace).encode() if as_json else pickle.dumps(trace, protocol=2)


def _dumped_entry(entry: _Entry, now: int, as_json: bool, with_frames: bool) -> dict[str, Any]:
    """Return the fields that a dump has for one call."""
    work = entry.work
    inputs, outputs = work.tensors()
    completed = work.state == "completed"
    never = 0 if as_json else None
    fields = {
        "record_id": entry.number,
        "pg_id": entry.group.number,
        "process_group": (entry.group.name, ""),
        "collective_seq_id": entry.collective_seq,
        "p2p_seq_id": entry.p2p_seq,
        "op_id": work.seq,
        # torch_npu leaves this empty, which PyTorch's analyser cannot read.
        "profiling_name": f"hccl:{work.plan.profiling_name}",
        "input_sizes": [list(tensor.shape) for tensor in inputs],
        "output_sizes": [list(tensor.shape) for tensor in outputs],
        "input_dtypes": [scalar_type_name(tensor.dtype) for tensor in inputs],
        "output_dtypes": [scalar_type_name(tensor.dtype) for tensor in outputs],
        "state": "completed" if completed else "scheduled",
        "time_created_ns": work.created_ns,
        "timeout_ms": (work.timeout or 0) // MILLISECOND,
        "time_discovered_started_ns": never,
        "time_discovered_completed_ns": (work.retired_ns or now) if completed else never,
        "retired": work.retired_ns is not None,
        "is_p2p": work.name in ("send", "recv"),
    }
    if work.name in ("all_gather", "reduce_scatter") and not work.plan.primitives[0].shares:
        # The backend records the flat buffers that it copies a list to or from.
        share = work.plan.primitives[0].numel
        flat, own = ("output", "input") if work.name == "all_gather" else ("input", "output")
        fields[f"{flat}_sizes"] = [[len(entry.group.ranks), share]]
        fields[f"{flat}_dtypes"] = fields[f"{own}_dtypes"]
        fields[f"{own}_sizes"] = [[share]]
    return {**fields, "frames": entry.frames} if with_frames else fields
