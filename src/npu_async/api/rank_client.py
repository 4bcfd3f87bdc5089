"""A program's way into its process: makes its calls, and knows which tensors are on the device."""

import asyncio
import contextvars
import gc
import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from npu_async.api import resizes
from npu_async.api.garbage import GarbagePacer
from npu_async.api.race_watch import RaceWatch
from npu_async.api.tasks import RankTasks
from npu_async.device.allocator import Allocation
from npu_async.device.formats import Descriptor
from npu_async.device.host import Pending
from npu_async.errors import StuckError, reason_of
from npu_async.events.base import TensorMeta
from npu_async.events.inputs import (
    Abandon,
    Allocate,
    Call,
    ControlCall,
    Free,
    Label,
    LaunchCall,
    Note,
)
from npu_async.events.program_warnings import warn_the_program
from npu_async.events.source import calling_line
from npu_async.ops import overruns
from npu_async.runtime.describe import tensor_meta
from npu_async.runtime.holdings.origins import Origin, Origins, least_traced
from npu_async.runtime.holdings.sorting import ModuleNames, explain_refusals
from npu_async.runtime.process import Process

_MAX_POLLS = 50_000
# Each task's latest call that is being held back. On hardware its thread would still be in it.
_HELD: contextvars.ContextVar[dict["RankClient", Pending]] = contextvars.ContextVar(
    "npu_async held"
)


@dataclass(slots=True)
class Exported:
    """The bytes of a shared storage, which outlive it while they are in limbo."""

    memory: torch.UntypedStorage | None


@dataclass(slots=True)
class StorageRecord:
    """Says whose device a CPU storage stands on, in which block and in which format."""

    client: "RankClient"
    block: int
    storage: weakref.ref[torch.UntypedStorage]
    descriptor: Descriptor
    exported: Exported | None = None
    described: TensorMeta | None = None


class RankClient:
    """Makes the calls of one rank's public objects.

    It refuses those from outside the event loop.
    """

    def __init__(
        self,
        process: Process,
        tasks: RankTasks,
        storage_records: dict[int, StorageRecord],  # the whole cluster's, by storage
        pacer: GarbagePacer,
    ) -> None:
        self.checks_races = process.job.run.check_races
        self.process = process
        self.race_watch = RaceWatch(process)
        self.tasks = tasks
        self.next_id = itertools.count(1).__next__
        self._loop, self._thread = process.job.engine.loop, threading.get_ident()
        self._storage_records = storage_records
        self._pacer = pacer
        self._origins: Origins | None = None  # until it has a block that is worth tracing
        self._polls = 0
        self._freed: list[int] = []
        self._warned: tuple[str, ...] = ()
        resizes.watch()

    def warn_once(self, text: str) -> None:
        """Warn the program, unless this rank has had the same warning."""
        if text not in self._warned:
            self._warned += (text,)
            warn_the_program(text)

    def note_once(self, text: str) -> None:
        """Put a note in the log, unless this rank has had the same one."""
        if text not in self._warned:
            self._warned += (text,)
            self.call_from_kernel(Note(text))

    def check_reachable(self) -> None:
        """Raise if the rank is dead, or the caller is another thread or a launched function."""
        if self.process.ended is not None:
            raise (
                self.tasks.cancellation() if self.tasks.is_current() else self.process.death_error()
            )
        if threading.get_ident() != self._thread or not self._loop.is_running():
            raise RuntimeError("call the runtime from its own event loop, not from another thread")
        if self.process.job.running is not None:
            raise RuntimeError(
                "a launched function runs on the device and cannot call the runtime; "
                "pass it tensors, and return the new ones"
            )

    def call(self, call: Call, payload: Any = None) -> Any:
        """Pass a call of the program to the core, and return its result without waiting."""
        self.check_reachable()
        self._pacer.count()
        if self._freed:
            self.report_frees()
        if call.has_source and call.source is None:
            call.source = calling_line()
        host = self.process.host
        held = host.last_held
        try:
            result = self.process.call(call, payload)
        except RuntimeError as error:
            self._explain_if_out_of_memory(error)
            raise
        self.race_watch.note(call, payload, result)
        if host.last_held is not held and host.last_held is not None:
            others = {
                client: pending for client, pending in _HELD.get({}).items() if not pending.done
            }
            _HELD.set({**others, self: host.last_held})
        return result

    def shares_a_server_with(self, other: "RankClient") -> bool:
        servers, ranks = self.process.job.topology.placement.servers, (self, other)
        same_job = other.process.job is self.process.job
        return same_job and len({servers[client.process.log.rank] for client in ranks}) == 1

    def poll(self, call: Call, payload: Any = None) -> Any:
        """Make a query, and raise if the program spins on queries.

        The device shares the program's thread, so it cannot move meanwhile.
        """
        if not self._polls:
            self._loop.call_soon(self._forget_polls)
        self._polls += 1
        if self._polls > _MAX_POLLS:
            raise StuckError(
                f"rank {self.process.log.rank} has polled {_MAX_POLLS:,} times with no await in "
                "between, so no time can pass; await the work, or sleep in the loop"
            )
        return self.call(call, payload)

    def _forget_polls(self) -> None:
        self._polls = 0

    async def wait(self, call: Call, payload: Any = None) -> Any:
        """Make a call that blocks, and return its result. Cancelling this abandons the call."""
        pending = self.call(call, payload)
        try:
            await pending.finished(self._loop)
        except asyncio.CancelledError:
            if self.process.ended is None:
                self.process.call(Abandon(call.seq), pending)
            raise
        if pending.error is not None:
            self._explain_if_out_of_memory(pending.error)
        return pending.result()

    async def control(self, call: ControlCall) -> Any:
        """Make a recovery call.

        It goes ahead of blocked calls, unless this very task has one held back.
        """
        held = _HELD.get({}).get(self)
        call.in_turn = held is not None and not held.done
        return await self.wait(call)

    def call_from_kernel(self, call: Call, payload: Any = None) -> Any:
        """Make a call for the emulator's own bookkeeping, which may happen within a launch too."""
        if (kernel := self.process.running) is not None:
            assert isinstance(kernel.request, LaunchCall)
            call.inside = kernel.request.op
        result = self.process.call(call, payload)
        if self.race_watch.is_checking:
            self.race_watch.note(call, payload, result)
        return result

    def report_frees(self) -> None:
        """Tell the allocator of the storages that have died since the program's last call."""
        freed = sorted(self._freed)
        del self._freed[: len(freed)]
        if self.process.ended is None:
            for block in freed:
                self.call_from_kernel(Free(block))

    def storage_record(self, tensor: torch.Tensor) -> StorageRecord | None:
        """Return the record of a tensor that is on any rank's device, or else None."""
        if tensor.layout is not torch.strided:
            return None
        return self._storage_records.get(id(tensor.untyped_storage()))

    def block_of(self, tensor: torch.Tensor) -> int | None:
        """Return a tensor's block on this rank's device, or None if it is in host memory."""
        return self._own_block(self.storage_record(tensor))

    def own_storage_record(self, storage: torch.UntypedStorage) -> StorageRecord | None:
        """Return a storage's record, or None on the host. Raise if it is another rank's."""
        record = self._storage_records.get(id(storage))
        self._own_block(record)
        return record

    def block_of_storage(self, storage: torch.UntypedStorage) -> int | None:
        return self._own_block(self._storage_records.get(id(storage)))

    def _own_block(self, record: StorageRecord | None) -> int | None:
        """Return a record's block, or raise if it is on another rank's device."""
        if record is None or record.client is self:
            return record.block if record else None
        log, owner = self.process.log, record.client.process.log
        earlier = " before it was respawned" if owner.rank == log.rank else ""
        raise RuntimeError(
            f"rank {log.rank} was given a tensor on the device of rank {owner.rank}{earlier}; "
            "ranks are separate processes, so each needs its own tensors and its own model"
        )

    def describe(self, tensor: torch.Tensor) -> TensorMeta:
        """Return what the log says of a tensor: its dtype, shape, block and format."""
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
        record = self.storage_record(tensor)
        format = record.descriptor.format if record else None
        internal = format if format is not None and format.is_internal else None
        meta = tensor_meta(tensor, self._own_block(record), internal)
        if record is not None:  # the watchdog keeps a second's calls, so let them share it
            if record.described is not None and record.described == meta:
                return record.described
            record.described = meta
        return meta

    def refuse_overrun(self, call: str, value: object) -> None:
        """Raise if the value is a tensor that the host cannot read, as it overruns its storage."""
        if isinstance(value, torch.Tensor) and overruns.overruns(value):
            raise self.process.host.to_exception(overruns.refusal(call, value))

    def allocate(
        self,
        nbytes: int,
        itemsize: int,
        stream: int,
        make: Callable[[], torch.Tensor],
        written_by: str | None = None,
        padding: int = 0,
    ) -> torch.Tensor:
        """Allocate a block, and return the tensor that `make` builds once there is room."""
        self._pacer.count(nbytes)
        self.report_frees()
        if not self.process.device.allocator.fits(nbytes, stream):
            gc.collect()  # Python's own collector would probably have run by now
            self.report_frees()
        request = Allocate(
            self.next_id(), nbytes, itemsize, written_by, False, padding, stream=stream
        )
        try:
            allocation: Allocation = self.call_from_kernel(request)
        except RuntimeError as error:
            self._explain_if_out_of_memory(error)
            raise
        if nbytes >= least_traced(allocator := self.process.device.allocator):
            origins = self._origins = self._origins or Origins()
            origins.keep(allocation.id, self._origin_here(origins), [allocator])
        try:
            tensor = make()
        except BaseException:
            self._freed.append(allocation.id)
            raise
        allocation.storage = self.settle(tensor, allocation.id).storage
        return tensor

    def _origin_here(self, origins: Origins) -> Origin:
        """Return where the program is. A launched op has no frame of it, but its launch's line."""
        origin, kernel = origins.here(sys._getframe()), self.process.running
        if origin.source is None and kernel is not None and isinstance(kernel.request, Call):
            origin.source = kernel.request.source
        return origin

    def _explain_if_out_of_memory(self, error: BaseException) -> None:
        """Log who held the device's memory, if a call has failed for want of it."""
        if reason_of(error) != "out-of-memory" or self.process.ended is not None:
            return
        origins = self._origins or Origins()
        request, allocators = self._origin_here(origins), [self.process.device.allocator]
        for event in explain_refusals(allocators, origins, request, ModuleNames(())):
            event.source = calling_line() or request.source
            self.call_from_kernel(event)

    def settle(self, tensor: torch.Tensor, block: int) -> StorageRecord:
        """Record that the tensor's storage is that block, which is to be freed with it."""
        storage = tensor.untyped_storage()
        key, storage_records, freed = id(storage), self._storage_records, self._freed

        def on_free(_: object) -> None:
            freed.append(storage_records.pop(key).block)

        reference = weakref.ref(storage, on_free)
        storage_records[key] = StorageRecord(self, block, reference, Descriptor.of(tensor))
        return storage_records[key]

    def adopt(self, tensor: torch.Tensor, stream: int, label: str | None = None) -> None:
        """Put an existing tensor's storage on the device, if it is not there."""
        if tensor.layout is not torch.strided:
            return
        if self.block_of(tensor) is None:
            nbytes = tensor.untyped_storage().nbytes()
            self.allocate(nbytes, tensor.element_size(), stream, lambda: tensor)
        allocation = self.process.allocation(self.block_of(tensor))
        if label is not None and allocation is not None and allocation.label is None:
            self.call_from_kernel(Label(allocation.id, label))
