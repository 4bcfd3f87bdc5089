"""Turns the native backend's calls into the core's collectives."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from npu_async.device.downloads import Downloads
from npu_async.device.formats import Format
from npu_async.dropin.native.load import native
from npu_async.dropin.process.bridge import Bridge
from npu_async.dropin.process.streams import Mark
from npu_async.errors import InputError, NotEmulatedError, loggable
from npu_async.events import inputs
from npu_async.events.base import TensorMeta
from npu_async.events.derived import Notice
from npu_async.hccl.flight_recorder import caller_frames
from npu_async.hccl.group import Group
from npu_async.hccl.rank_table import read_rank_table
from npu_async.hccl.transfer import Buffers
from npu_async.hccl.work import Work
from npu_async.runtime.describe import access_of, overwrites_inputs, reduction_of, tensor_meta
from npu_async.settings.environment import emulated_variables, read_settings
from npu_async.settings.limits import MILLISECOND

Tensors = Sequence[torch.Tensor]


@dataclass
class _Batch:
    sends: list[tuple[torch.Tensor, int]] = field(default_factory=list)
    receives: list[tuple[torch.Tensor, int]] = field(default_factory=list)
    works: list[int] = field(default_factory=list)  # the handles that were given out within it
    marks: list[Mark] = field(default_factory=list)


def _describe(tensor: torch.Tensor) -> TensorMeta:
    internal = native.internal_format_of(tensor)
    format = None if internal is None else Format(internal)
    return tensor_meta(tensor, native.block_of(tensor), format)


def _on_host(tensor: Any) -> Any:
    is_on_device = isinstance(tensor, torch.Tensor) and native.block_of(tensor) is not None
    return native.on_host(tensor) if is_on_device else tensor


def _own_thread() -> str | None:
    """The name of one that the program has started."""
    ident = threading.get_ident()
    if ident == threading.main_thread().ident:
        return None
    return next(
        (
            loggable(each.name)
            for each in threading.enumerate()
            if each.ident == ident and not each.name.startswith("Dummy-")
        ),
        None,
    )


class Groups:
    """The process's HCCL groups, by native handle. The program's threads call it."""

    def __init__(
        self,
        bridge: Bridge,
        marks: dict[int, list[Mark]],
        downloads: Downloads,
        be_rank: Callable[[int], None],
    ) -> None:
        self._bridge = bridge
        self._backend = bridge.process.backend
        self._marks = marks
        self._downloads = downloads
        self._be_rank = be_rank
        self._env = emulated_variables(os.environ)
        self._groups: dict[int, Group] = {}  # by the native backend's handle
        self._owners: dict[int, Any] = {}  # keeps each one's Python half alive
        self._batches: dict[int, _Batch] = {}

    def create(self, owner: Any, call: inputs.NewGroup, is_world: bool) -> None:
        bridge = self._bridge
        rank = call.ranks[owner.rank()]
        if self._groups and rank != bridge.process.log.rank:
            raise NotEmulatedError("a process that has different ranks in two worlds at once")
        self._be_rank(rank)
        if (env := emulated_variables(os.environ)) != self._env:
            read_settings(env)
            self._env = env
            bridge.call(inputs.SetEnvironment(env))
        call.rank_table = is_world and self._has_usable_rank_table(len(call.ranks))
        bridge.call(call)
        self._groups[owner._handle] = bridge.process.groups[call.group or ""]
        self._owners[owner._handle] = owner

    def find(self, handle: int) -> Group:
        if handle not in self._groups:
            raise RuntimeError("this HCCL process group has been destroyed")
        return self._groups[handle]

    def owner_of(self, wanted: Callable[[Group], bool]) -> Any:
        """The `ProcessGroupHCCL` of the first such group, or None."""
        return next((self._owners[h] for h, group in self._groups.items() if wanted(group)), None)

    def call(self, handle: int, call: inputs.Call) -> Any:
        call.group = self.find(handle).name
        return self._bridge.call(call)

    def collective(
        self,
        handle: int,
        work: int,
        name: str,
        sent: Tensors,
        received: Tensors,
        reduction: Any = None,
        rank: int | None = None,
        input_splits: Sequence[int] = (),
        output_splits: Sequence[int] = (),
    ) -> None:
        self.find(handle)
        self._owners[handle]._check_config()
        batch = self._batches.get(handle)
        is_message = name in ("send", "recv")
        if batch is not None and is_message:
            assert rank is not None
            (batch.sends if sent else batch.receives).append(((*sent, *received)[0], rank))
            batch.works.append(work)
            self._marks[work] = []
            return
        call = inputs.Collective(work, name, root=None if is_message else rank)
        call.peers = (rank,) if is_message and rank is not None else ()
        call.input_splits, call.output_splits = tuple(input_splits), tuple(output_splits)
        self._marks[work] = [self._issue(handle, call, sent, received, reduction)]
        if batch is not None:
            batch.marks += self._marks[work]

    def start_coalescing(self, handle: int) -> None:
        self._batches[handle] = _Batch()

    def end_coalescing(self, handle: int, work: int) -> None:
        batch = self._batches.pop(handle)
        if pairs := (*batch.sends, *batch.receives):
            call = inputs.Collective(work, "batch_isend_irecv", peers=tuple(p for _, p in pairs))
            sent, received = ([t for t, _ in side] for side in (batch.sends, batch.receives))
            batch.marks.append(self._issue(handle, call, sent, received, None))
        for each in (work, *batch.works):
            if each == work or each in self._marks:
                self._marks[each] = batch.marks

    def wait_work(self, work: int) -> None:
        for mark in self._marks[work]:
            stream = native.current_stream(mark.device)
            call = inputs.WaitWork(target=mark.id, device=mark.device, stream=stream)
            self._bridge.call(call, mark.op)
        self._downloads.deliver_arrived()

    def work_is_completed(self, work: int) -> bool:
        completed = all(
            self._bridge.call(inputs.QueryWork(target=mark.id, device=mark.device), mark.op)
            for mark in self._marks[work]
        )
        if completed:
            self._downloads.deliver_arrived()
        return completed

    def work_seq(self, work: int) -> int:
        return max((m.op.seq for m in self._marks[work] if isinstance(m.op, Work)), default=0)

    def group_seq(self, handle: int) -> int:
        return self.find(handle).record.collectives

    def set_group_timeout(self, handle: int, milliseconds: int) -> None:
        self.call(handle, inputs.SetGroupTimeout(milliseconds * MILLISECOND))

    def shut_down_group(self, handle: int) -> None:
        if handle in self._groups:
            self.call(handle, inputs.DestroyGroup())
            del self._groups[handle], self._owners[handle]

    def dump_trace(self, **options: bool) -> bytes:
        recorder, loop = self._backend.recorder, self._bridge.loop
        return self._bridge.do(lambda: recorder.dump(loop.now_ns, **options))

    def _issue(
        self, handle: int, call: inputs.Collective, sent: Tensors, received: Tensors, reduction: Any
    ) -> Mark:
        group, recorder = self.find(handle), self._backend.recorder
        devices = [each.device.index for each in (*sent, *received) if each.device.type == "npu"]
        call.spans_devices = len(set(devices)) > 1
        used = group.device.index if group.device else native.current_device()
        call.group, call.device = group.name, devices[0] if devices else used
        call.stream = native.current_stream(call.device)
        call.inputs, call.outputs = tuple(map(_describe, sent)), tuple(map(_describe, received))
        buffers = Buffers(call.name, list(map(_on_host, sent)), list(map(_on_host, received)))
        if reduction is not None:
            call.reduce_op, factor = reduction_of(reduction)
            buffers.factor = _on_host(factor)
        call.thread = _own_thread()
        frames = caller_frames() if recorder.size else []
        work = self._bridge.call(call, buffers, lambda: setattr(recorder, "frames", frames.copy))
        reads, writes = ((), sent) if overwrites_inputs(call, group.index) else (sent, received)
        native.note_work(call.op, call.name, call.source, reads, writes)
        if self._bridge.process.job.run.check_races:
            access = access_of(call, group.index, sent, received)
            access.is_checked = True
            self._bridge.call(access)
        return Mark(call.op, work, call.device)

    def _has_usable_rank_table(self, ranks: int) -> bool:
        path, process = self._backend.settings.rank_table_file, self._bridge.process
        if path is None:
            return False
        try:
            read_rank_table(Path(path), ranks, process.job.topology.visible)
        except InputError as error:
            notice = Notice(f"falling back to root info: {error}")
            self._bridge.do(lambda: process.log.emit(notice))
            return False
        return True
