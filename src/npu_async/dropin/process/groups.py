"""Turns the native backend's calls into the core's collectives."""

import copy
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from npu_async.device.downloads import Downloads
from npu_async.device.formats import Format
from npu_async.dropin.folding import CallWatch
from npu_async.dropin.native.load import native
from npu_async.dropin.notes import note
from npu_async.dropin.process.bridge import Bridge, thread_name
from npu_async.dropin.process.streams import Awaited, takes_tasks, wait_on_stream
from npu_async.errors import InputError, NotEmulatedError
from npu_async.events import graphs, inputs
from npu_async.events.base import Placement, TensorMeta
from npu_async.events.derived import Notice
from npu_async.events.source import calling_line, second_line
from npu_async.hccl.buffers import Buffers
from npu_async.hccl.flight_recorder import caller_frames
from npu_async.hccl.group import Group
from npu_async.hccl.rank_table import read_rank_table
from npu_async.hccl.work import Work
from npu_async.runtime.describe import access_of, overwrites_inputs, reduction_of, tensor_meta
from npu_async.settings.limits import MILLISECOND
from npu_async.settings.variables.reading import emulated_variables, notes_on

Tensors = Sequence[torch.Tensor]


class _Message(NamedTuple):
    """A send or a receive that waits for the end of its batch."""

    tensor: torch.Tensor
    peer: int


@dataclass
class _Batch:
    """What a group has been given while it coalesces, or within one of HCCL's own groups."""

    sends: list[_Message] = field(default_factory=list)
    receives: list[_Message] = field(default_factory=list)
    works: list[int] = field(default_factory=list)  # the handles that were given out within it
    awaited: list[Awaited] = field(default_factory=list)
    depth: int = 0  # of HCCL's own groups
    is_coalescing: bool = False


class CapturedWork(NamedTuple):
    """What a graph keeps of a collective's tensors: their bytes, but not their blocks."""

    buffers: Buffers
    sent: list["native.WeakTensor"]
    received: list["native.WeakTensor"]


def _describe(tensor: torch.Tensor) -> TensorMeta:
    """Return all that the core needs to know of a tensor."""
    internal = native.internal_format_of(tensor)
    format = None if internal is None else Format(internal)
    return tensor_meta(tensor, native.block_of(tensor), format)


def _on_host(tensor: Any) -> Any:
    """Return a CPU tensor over a device tensor's bytes, and any other value as it is."""
    is_on_device = isinstance(tensor, torch.Tensor) and native.block_of(tensor) is not None
    return native.on_host(tensor) if is_on_device else tensor


class Groups:
    """Implements `GroupHooks` for the process's HCCL groups. The program's threads call it."""

    def __init__(
        self,
        bridge: Bridge,
        awaited: dict[int, list[Awaited]],
        downloads: Downloads,
        be_rank: Callable[[int, str], None],
        note_call: Callable[[inputs.Collective, Group], None],
    ) -> None:
        self._bridge = bridge
        self._backend = bridge.process.backend
        self._awaited = awaited
        self._downloads = downloads
        self._be_rank, self._note_call = be_rank, note_call
        self._env = emulated_variables(os.environ)
        self._groups: dict[int, Group] = {}  # by the native backend's handle
        self._owners: dict[int, Any] = {}  # keeps each one's Python half alive
        self._batches: dict[int, _Batch] = {}
        fold = bridge.process.job.run.fold
        self.fold_watch = None if fold is None else CallWatch(fold)

    def create(self, owner: Any, call: inputs.NewGroup, is_world: bool, store: str) -> None:
        """Make the core's group for a new `ProcessGroupHCCL`, and take its rank and world."""
        bridge = self._bridge
        rank = call.ranks[owner.rank()]
        if self._groups and rank != bridge.process.log.rank:
            raise NotEmulatedError("a process that has different ranks in two worlds at once")
        if not self._groups:
            self._be_rank(rank, store)
        if (env := emulated_variables(os.environ)) != self._env:
            self._env = env
            bridge.call(inputs.SetEnvironment(env))
        for text in notes_on(env):
            note(text)
        if is_world and (table := self._usable_rank_table(len(call.ranks))):
            call.rank_table, call.has_host_ips = True, table.has_host_ips
            if len(set(table.servers)) > 1:
                note("the rank table does not place ranks here; each run or torchrun is a server")
        bridge.call(call)
        self._groups[owner._handle] = bridge.process.groups[call.group or ""]
        self._owners[owner._handle] = owner

    def find(self, handle: int) -> Group:
        """Return the core's group for a native backend's handle."""
        if handle not in self._groups:
            raise RuntimeError("this HCCL process group has been destroyed")
        return self._groups[handle]

    def owner_of(self, wanted: Callable[[Group], bool]) -> Any:
        """Return the `ProcessGroupHCCL` of the first group that is wanted, or None."""
        for handle, group in self._groups.items():
            if wanted(group):
                return self._owners[handle]
        return None

    def call(self, handle: int, call: inputs.Call) -> Any:
        """Make a call on the group with this handle."""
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
        """Issue a collective, or add a send or a receive to the open batch.

        `rank` is a collective's root, or a message's peer.
        """
        self.find(handle)
        self._owners[handle]._check_config()
        batch = self._batches.get(handle)
        is_message = name in ("send", "recv")
        if batch is not None and is_message:
            assert rank is not None
            if sent:
                batch.sends.append(_Message(sent[0], rank))
            else:
                batch.receives.append(_Message(received[0], rank))
            batch.works.append(work)
            self._awaited[work] = []
            return
        call = inputs.Collective(work, name, root=None if is_message else rank)
        call.peers = (rank,) if is_message and rank is not None else ()
        call.input_splits, call.output_splits = tuple(input_splits), tuple(output_splits)
        self._awaited[work] = [self._issue(handle, call, sent, received, reduction)]
        if batch is not None:
            batch.awaited += self._awaited[work]

    def start_coalescing(self, handle: int) -> None:
        """Begin a batch, or join HCCL's open group. An error may have left a batch open."""
        if handle not in self._batches or not self._batches[handle].depth:
            self._batches[handle] = _Batch()
        self._batches[handle].is_coalescing = True

    def start_hccl_group(self, handle: int) -> None:
        """Begin one of HCCL's own groups of calls. They can be nested."""
        self._batches.setdefault(handle, _Batch()).depth += 1

    def end_hccl_group(self, handle: int) -> None:
        """End such a group. The end of the outermost one waits for all its calls, as HCCL does."""
        batch = self._batches.get(handle)
        if batch is None or not batch.depth:
            raise RuntimeError("hcclGroupEnd has no hcclGroupStart before it")
        batch.depth -= 1
        if not (batch.depth or batch.is_coalescing):
            self.end_coalescing(handle, work := native.new_handle())
            for target in self._awaited.pop(work):
                if isinstance(target.op, Work):  # or else a graph has captured it
                    stream = native.current_stream(target.device)
                    wait = inputs.WaitWork(
                        True, target=target.id, device=target.device, stream=stream
                    )
                    self._bridge.call(wait, target.op)

    def end_coalescing(self, handle: int, work: int) -> None:
        """Issue the batch's messages as one work, and make its handles stand for the whole."""
        batch = self._batches[handle]
        if batch.depth:  # The end of HCCL's group around it issues them.
            batch.is_coalescing = False
            batch.works.append(work)
            self._awaited[work] = []
            return
        del self._batches[handle]
        if peers := tuple(message.peer for message in (*batch.sends, *batch.receives)):
            call = inputs.Collective(work, "batch_isend_irecv", peers=peers)
            sent = [message.tensor for message in batch.sends]
            received = [message.tensor for message in batch.receives]
            batch.awaited.append(self._issue(handle, call, sent, received, None))
        self._awaited[work] = batch.awaited
        for inner_work in batch.works:
            if inner_work in self._awaited:  # or else the program has dropped it
                self._awaited[inner_work] = batch.awaited

    def wait_work(self, work: int) -> None:
        """Make the current stream wait for a work."""
        for target in self._awaited[work]:
            stream = native.current_stream(target.device)
            wait_on_stream(self._bridge, inputs.WaitWork, target, target.device, stream)
        self._downloads.deliver_arrived()

    def work_is_completed(self, work: int) -> bool:
        completed = all(
            self._bridge.call(inputs.QueryWork(target=target.id, device=target.device), target.op)
            for target in self._awaited[work]
        )
        if completed:
            self._downloads.deliver_arrived()
        return completed

    def work_seq(self, work: int) -> int:
        """Return a work's sequence number within its group."""
        ops = (target.op for target in self._awaited[work])
        return max((op.seq for op in ops if isinstance(op, Work)), default=0)

    def group_seq(self, handle: int) -> int:
        """Return how many collectives the group has issued."""
        return self.find(handle).record.collectives

    def set_group_timeout(self, handle: int, milliseconds: int) -> None:
        self.call(handle, inputs.SetGroupTimeout(milliseconds * MILLISECOND))

    def shut_down_group(self, handle: int) -> None:
        if handle in self._groups:
            self.call(handle, inputs.DestroyGroup())
            del self._groups[handle], self._owners[handle]

    def dump_trace(self, **options: bool) -> bytes:
        """Return the flight recorder's dump."""
        recorder, loop = self._backend.recorder, self._bridge.loop
        return self._bridge.do(lambda: recorder.dump(loop.now_ns, **options))

    def _issue(
        self, handle: int, call: inputs.Collective, sent: Tensors, received: Tensors, reduction: Any
    ) -> Awaited:
        """Describe the tensors in the call, and hand it to the core or to the stream's graph."""
        group, recorder = self.find(handle), self._backend.recorder
        tensors = *sent, *received
        devices = [tensor.device.index for tensor in tensors if tensor.device.type == "npu"]
        call.spans_devices = len(set(devices)) > 1
        used = group.device.index if group.device else native.current_device()
        call.group, call.device = group.name, devices[0] if devices else used
        call.stream = native.current_stream(call.device)
        call.inputs, call.outputs = tuple(map(_describe, sent)), tuple(map(_describe, received))
        buffers = Buffers(call.name, list(map(_on_host, sent)), list(map(_on_host, received)))
        if reduction is not None:
            call.reduce_op, factor = reduction_of(reduction)
            buffers.factor = _on_host(factor)
        call.thread, call.called_from = thread_name(), second_line()
        buffers.frames = caller_frames() if recorder.size else []
        if not takes_tasks(self._bridge.process, call.device, call.stream):
            return self._start(call, buffers, sent, received)
        call.source = calling_line()
        blocks = tuple(meta.block for meta in (*call.inputs, *call.outputs) if meta.block)
        captured = graphs.CaptureCollective(call.name, blocks, call.op, call, source=call.source)
        captured.device, captured.stream = call.device, call.stream
        weak = (list(map(native.WeakTensor, tensors)) for tensors in (sent, received))
        place = self._bridge.call(captured, CapturedWork(buffers, *weak))
        return Awaited(call.op, place, call.device)

    def replay(self, call: inputs.Collective, work: CapturedWork) -> Awaited:
        """Issue a collective that a graph has captured."""

        def still_allocated(tensors: list["native.WeakTensor"]) -> Tensors:
            found = (weak.get() for weak in tensors)
            return [tensor for tensor in found if tensor is not None]

        sent, received = still_allocated(work.sent), still_allocated(work.received)
        return self._start(call, copy.copy(work.buffers), sent, received)

    def _start(
        self, call: inputs.Collective, buffers: Buffers, sent: Tensors, received: Tensors
    ) -> Awaited:
        """Hand a described call to the core, and check it for races."""
        group = self._bridge.process.group(call)
        if self.fold_watch is not None:
            self.fold_watch.before_call(call, group.ranks, group.ranks[group.index])
        work = self._bridge.call(call, buffers)
        reads, writes = ((), sent) if overwrites_inputs(call, group.index) else (sent, received)
        native.note_work(call.op, call.name, call.source, reads, writes)
        self._note_call(call, group)
        if self._bridge.process.job.run.check_races:
            access = access_of(call, group.index, sent, received)
            access.is_checked = True
            self._bridge.call(access)
        return Awaited(call.op, work, call.device or 0)

    def _usable_rank_table(self, ranks: int) -> Placement | None:
        """Return the rank table if one is set and valid, and log why if it is not valid."""
        path, process = self._backend.settings.rank_table_file, self._bridge.process
        if path is None:
            return None
        try:
            return read_rank_table(Path(path), ranks, process.job.topology.visible)
        except InputError as error:
            notice = Notice(f"falling back to root info: {error}")
            self._bridge.do(lambda: process.log.emit(notice))
            return None
