"""One rank's ProcessGroupHCCL."""

from __future__ import annotations

import zlib
from collections.abc import Generator
from typing import Any, NamedTuple

from npu_async.device import stream_calls
from npu_async.device.device import Device
from npu_async.device.host import Steps, Wait
from npu_async.device.stream import Stream
from npu_async.errors import FORCE_STOP, ErrCode, Failure, dist_failure, force_stop_failure
from npu_async.events.base import Event
from npu_async.events.derived import CommCreated, Notice
from npu_async.events.inputs import Collective
from npu_async.hccl.backend import Backend
from npu_async.hccl.buffers import Buffers
from npu_async.hccl.comm import Comm, Connect, Method, position
from npu_async.hccl.connect import check_variables, connect, has_zero_copy, new_comm, take_buffers
from npu_async.hccl.fabric import DeleteKeys
from npu_async.hccl.flight_recorder import GroupRecord
from npu_async.hccl.lowering import lower
from npu_async.hccl.support import Checked, arguments_of
from npu_async.hccl.topology import Ranks
from npu_async.hccl.watchdog import Poke, SetStatus, Watchdog, WatchdogState
from npu_async.hccl.work import Work
from npu_async.hccl.work_memory import WorkMemory, copies_of
from npu_async.settings.environment import DEFAULT_GROUP_TIMEOUT, ErrorMode
from npu_async.settings.limits import MILLISECOND, SECOND

WORLD = "0"  # c10d's name for the default group
COLLECTIVE = "collective"
Connecting = Generator[Wait, None, Comm]
_MAX_COMM_NAME = 127
_MAX_CHECKED = 64


class _UsedStream(NamedTuple):
    device: Device
    stream: Stream


class Group:
    """Checks and queues a rank's collectives, and creates the communicators that they need."""

    def __init__(
        self,
        backend: Backend,
        all_groups: dict[str, Group],
        number: int,
        name: str,
        ranks: Ranks,
        timeout: int,
        store: str | None,
    ) -> None:
        index = position(ranks, backend.log.rank)
        assert index is not None
        self.backend = backend
        self._all_groups = all_groups
        self.name = name
        self.ranks = ranks
        self.index = index
        self.identity = store or (name, ranks)
        self.timeout = timeout
        self.record = GroupRecord(number, f"group_name_{name}", ranks)
        self.comms: dict[str, Comm] = {}
        self.destroyed = False
        self.watchdog = Watchdog(backend, name, index, self.record, self.comms.values())
        self.device: Device | None = None  # the first that it has used
        self.execution = backend.settings.execution
        self.buffer_size = backend.settings.hccl_buffer
        self.buffer_name: str | None = None
        self._streams: dict[str, _UsedStream] = {}  # by communicator key
        self._spread = backend.fabric.topology.spread(ranks)
        self._work_timeout = backend.settings.work_timeout(timeout)
        self._extension = 0  # of the work timeout
        self._extended: dict[Work, int] = {}  # the parts of it, by the first work that got each
        self._checked: dict[object, Checked] = {}
        self._own_comm_name: str | None = None
        self._key_counter = 0
        self._used_keys: list[str] = []

    def warn_of_short_timeout(self) -> None:
        """Log a notice if the group's timeout would end the process before HCCL's own."""
        settings = self.backend.settings
        is_custom = self.timeout != DEFAULT_GROUP_TIMEOUT * SECOND
        is_short = self.timeout <= (settings.exec_timeout or self.timeout)
        if settings.error_mode is ErrorMode.TEAR_DOWN and is_custom and is_short:
            text = (
                f"The watchdog timeout {self.timeout // MILLISECOND}ms is not above "
                "HCCL_EXEC_TIMEOUT, so the watchdog ends the process before HCCL reports a cause"
            )
            self.backend.log.emit(Notice(text, group=self.name))

    @property
    def comm_name(self) -> str:
        """Return the name that its communicators get."""
        if not self.backend.settings.comm_names_supported:  # then HCCL makes one up
            return f"hccl_{zlib.crc32(self.name.encode()):08x}"
        return self._own_comm_name or self.record.name

    def set_comm_name(self, name: str) -> None:
        if not 1 <= len(name) <= _MAX_COMM_NAME:
            text = f"The length of the name must be between 1 and {_MAX_COMM_NAME}"
            raise dist_failure(text, ErrCode.VALUE)
        if self._own_comm_name not in (None, name):
            text = f"The current ProcessGroup has already set the name {self._own_comm_name}"
            raise dist_failure(text, ErrCode.VALUE)
        self._own_comm_name = name

    @property
    def hang_timeout(self) -> int | None:
        """How long a work waits for a hung peer before it fails, or None if it waits for ever."""
        settings = self.backend.settings
        acts_on_timeout = settings.error_mode.is_fatal or settings.blocking_wait
        timers = (self._peer_timeout("all_reduce"), self._work_timeout if acts_on_timeout else None)
        return min((timer for timer in timers if timer is not None), default=None)

    def _peer_timeout(self, call_name: str) -> int | None:
        return self.execution.peer_timeout(self.backend.fabric.topology.chip.family, call_name)

    def set_timeout(self, timeout: int) -> None:
        self._work_timeout = timeout

    def extend_timeout(self, extension: int) -> None:
        """Lengthen the timeout of new works, until the first of them has completed."""
        self._extension += extension

    def ensure_connected(self, device: Device, cause: Event) -> Steps:
        """Create the communicator for its collectives on this device, unless there is one."""
        if (key := self._collective_key(device)) not in self.comms:
            yield from self._connect(device, key, self.ranks, cause)

    def _connect(self, device: Device, key: str, ranks: Ranks, cause: Event) -> Connecting:
        """Create a communicator by the method that the settings call for, and keep it under `key`.

        `key` is that of its collectives, or a pair's "low:high". If the communicator cannot be
        derived from a rank table or from the world's, root info is tried next.
        """
        backend, world = self.backend, self._all_groups.get(WORLD)
        check_variables(backend, cause)
        backend.recorder.groups[self.record.number] = self.record
        is_global = self is world and key == COLLECTIVE
        comm = None
        try:
            if world and backend.has_rank_table and not is_global:
                yield from world.ensure_connected(device, cause)
            derives = backend.settings.root_info_subcomm and key == COLLECTIVE and not is_global
            if world and (backend.has_rank_table or (derives and COLLECTIVE in world.comms)):
                method: Method = "createGlobalHcclComm" if is_global else "createSubHcclComm"
                comm = yield from self._create_comm(device, key, ranks, method, cause)
        except Failure as failure:
            text = f"falling back to root info: {failure.tail.strip('.').strip() or failure.text}"
            backend.log.emit(Notice(text, group=self.name), failure.cause or cause)
        if comm is None:
            comm = yield from self._create_comm(device, key, ranks, "create_config", cause)
        self.comms[key] = comm
        if ranks is self.ranks:  # their nodes are now known
            self._spread = backend.fabric.topology.spread(ranks)
        if is_global and has_zero_copy(backend, device):
            mates = backend.fabric.topology.server_mates(backend.log.rank, ranks)
            yield from self._create_comm(device, "node", mates, "create", cause)
        return comm

    def _create_comm(
        self, device: Device, key: str, ranks: Ranks, method: Method, cause: Event
    ) -> Connecting:
        """Connect to the other ranks by one method, and take the communicator's buffers."""
        backend = self.backend
        name = self.comm_name if key == COLLECTIVE else f"{self.comm_name} {key}"
        comm = new_comm(backend, device, self.name, name, ranks, self.execution)
        key = f"node {ranks[0]}" if key == "node" else key
        by_root_info = method in ("create", "create_config")
        store_key = self._take_store_key(key) if by_root_info else f"{method} {key}"
        request = Connect(comm, (self.identity, store_key), by_root_info)
        yield from connect(backend, device, request, self.index, self.timeout, cause)
        size = self.buffer_size if ranks is self.ranks else backend.settings.p2p_buffer
        take_buffers(comm, device, size, self.buffer_name, cause)
        backend.log.emit(CommCreated(name, method, len(ranks), group=self.name), cause)
        return comm

    def collective_stream(self, device: Device) -> Stream:
        return self._stream(device, self._collective_key(device))

    def _collective_key(self, device: Device) -> str:
        """Return the key for collectives on a device, since each gets a communicator of its own."""
        self.device = self.device or device
        return COLLECTIVE if device is self.device else f"{COLLECTIVE} {device.index}"

    def stream_if_used(self, peer: int | None) -> Stream | None:
        """Return the stream of its collectives, or of its messages with a peer, if it has one."""
        key = COLLECTIVE
        if peer is not None and self.backend.settings.p2p_communicators:
            key = self._pair_key(peer)
        used = self._streams.get(key)
        return used.stream if used else None

    def _pair_key(self, peer: int) -> str:
        low, high = sorted((self.index, peer))
        return f"{low}:{high}"

    def _stream(self, device: Device, key: str) -> Stream:
        """Return a communicator's stream. Groups that share a buffer name share that too."""
        if key not in self._streams:
            shared, name = self.backend.shared_streams, (self.buffer_name or "", device.index)
            stream = shared.get(name) or device.draw_stream("normal")
            self._streams[key] = _UsedStream(device, stream)
            if self.buffer_name:
                shared[name] = stream
        return self._streams[key].stream

    def _timeout_for(self, work: Work) -> int | None:
        """Return a new work's timeout, with the extensions that have not run out."""
        for first in tuple(self._extended):
            if first.state == "completed":
                self._extension -= self._extended.pop(first)
        if unowned := self._extension - sum(self._extended.values()):
            self._extended[work] = unowned
        return None if self._work_timeout is None else self._work_timeout + self._extension

    def connected_name(self) -> str:
        """Return the name of the communicator for its collectives, or "" if it has none yet."""
        return self.comms[COLLECTIVE].name if COLLECTIVE in self.comms else ""

    def _take_store_key(self, key: str) -> str:
        """Return the key under which a new communicator's root info is stored, and note its use."""
        if key.startswith(COLLECTIVE):
            key = str(self._key_counter)
            self._key_counter += 1
        self._used_keys.append(key)
        return key

    def prepare(self, call: Collective, device: Device, buffers: Buffers | None) -> Work:
        """Check a call's arguments, and return its work. A repeated call is not checked again."""
        key = arguments_of(call)
        if (checked := self._checked.get(key)) is None:
            if len(self._checked) >= _MAX_CHECKED:
                self._checked.clear()
            checked = self._checked[key] = self._check_arguments(call)
        return Work(device, call, checked, buffers, self.index, len(self.ranks))

    def _check_arguments(self, call: Collective) -> Checked:
        for rank in (*call.peers, call.root or 0):
            if not 0 <= rank < len(self.ranks):
                raise Failure(
                    f"ProcessGroupHCCL::{call.name}: invalid rank: {rank}", kind=ValueError
                )
        if self.index in call.peers and call.name != "batch_isend_irecv":
            text = f"rank {self.backend.log.rank} cannot be its own peer in {call.name}"
            raise Failure(text, kind=ValueError)
        plan = lower(call, len(self.ranks), self.index)
        copies = copies_of(call, plan, len(self.ranks), self.backend.settings)
        return Checked(plan, tuple(self.ranks[peer] for peer in call.peers), copies)

    def enqueue(self, work: Work, current: Stream, frames: list[dict[str, Any]]) -> Steps:
        """Number a work, connect if need be, and queue it behind what is on the current stream."""
        backend, call, record = self.backend, work.call, self.record
        device, copies = work.device, work.checked.copies
        # The async API keeps a work's tensors alive itself, until the work has ended.
        if (copies is not None or backend.host.threaded) and not work.is_replayed:
            self._take_memory(work, current)
        if call.name in ("send", "recv"):
            record.p2p_calls += 1
        else:
            record.collectives += 1
        work.seq = record.collectives
        key, ranks = self._communicator_key(work)
        work.comm = self.comms.get(key) or (yield from self._connect(device, key, ranks, call))
        work.created_ns = device.engine.now()
        work.timeout = self._timeout_for(work) if self._extension else self._work_timeout
        work.exec_timeout = self._peer_timeout(work.name)
        if backend.recorder.size and not work.is_replayed:
            backend.recorder.record(record, work, frames)
        self._check_limits(work)
        work.after = current.unfinished()
        stream = self._stream(device, key)
        if work.memory is not None and copies is not None:
            work.memory.widen(copies, stream)
        yield from stream_calls.enqueue(device, work, stream)
        if work.memory is not None and backend.host.threaded:
            work.memory.protect(call, stream, backend.settings.memory_reuse)
        is_watched = backend.settings.error_mode or call.name == "batch_isend_irecv"
        if is_watched and not work.is_replayed:  # torch_npu never hears of a replay's works.
            self._watch(work)

    def capture(self, work: Work, current: Stream) -> Generator[Wait, None, Stream]:
        """Prepare a work that a graph takes, and return the stream that it would be queued on."""
        memory = self._take_memory(work, current)
        key, ranks = self._communicator_key(work)
        device, call = work.device, work.call
        work.comm = self.comms.get(key) or (yield from self._connect(device, key, ranks, call))
        self._check_limits(work)
        if problem := work.launch_problem():
            raise dist_failure(problem, ErrCode.HCCL)
        stream = self._stream(device, key)
        memory.protect(call, stream, self.backend.settings.memory_reuse)
        return stream

    @staticmethod
    def _take_memory(work: Work, current: Stream) -> WorkMemory:
        work.memory = WorkMemory(work.device.allocator)
        if (copies := work.checked.copies) is not None:
            work.memory.take_flat_buffers(copies, current)
        return work.memory

    def _communicator_key(self, work: Work) -> tuple[str, Ranks]:
        """Return the key and the ranks of the communicator that a work needs."""
        key = self._collective_key(work.device)
        if work.name in ("send", "recv") and self.backend.settings.p2p_communicators:
            pair = tuple(sorted((self.backend.log.rank, *work.peers)))
            return self._pair_key(work.call.peers[0]), pair
        return key, self.ranks

    def _check_limits(self, work: Work) -> None:
        """Note on the work what HCCL itself would refuse it for, on these ranks' nodes."""
        if (checked := work.checked).spread is not self._spread:
            checked.check_against(work.call, self._spread, self.backend.fabric.topology.chip.family)
        work.hccl_limit = checked.hccl_limit

    def _watch(self, work: Work) -> None:
        """Hand a work to the watchdog, or raise the fault that a query of a work has swallowed."""
        noticed = self.backend.host.noticed
        stashed, noticed.stashed = noticed.stashed, None
        if stashed is not None:  # the collective is queued all the same
            if stashed.code is FORCE_STOP:
                raise force_stop_failure(stashed.event)
            text = f"{stashed.code.tag} happened with workEnqueue."
            raise Failure(text, ErrCode.ACL, cause=stashed.event)
        self.record.last_enqueued = work.seq
        self.watchdog.send(work)

    def poll(self) -> int:
        """Return the first asynchronous error code among its communicators, or 0."""
        errors = (comm.poll("host") for comm in self.comms.values())
        return next((error.code for error in errors if error), 0)

    def set_watchdog_status(self, status: WatchdogState, cause: Event) -> None:
        if status is WatchdogState.RUN:
            self.backend.host.noticed.stashed = None
        self.watchdog.send(SetStatus(status, cause))

    def resume_comms(self, cause: Event) -> None:
        """Resume its communicators on the device that `cause` names."""
        for comm in self.comms.values():
            if comm.device == cause.device:
                comm.resume(cause)
        self.watchdog.send(Poke())

    def delete_store_keys(self) -> None:
        """Delete the keys that it has used, and key "0" even if it never used that."""
        keys = tuple((self.identity, key) for key in ("0", *self._used_keys))
        log = self.backend.log
        self.backend.fabric.send(DeleteKeys(log.rank, keys, log.world))
        self._used_keys.clear()

    def abort_comms(self, cause: Event) -> None:
        """Destroy its communicators, so that the next call connects anew."""
        self._key_counter = 0
        for comm in self.comms.values():
            comm.destroy("reinit", cause)
        self.comms.clear()

    def destroy(self, cause: Event) -> Steps:
        """Wait for its streams, and then shut it down."""
        for device, stream in list(self._streams.values()):
            yield from stream_calls.synchronize_stream(device, stream)
        self.shut_down(cause)

    def shut_down(self, cause: Event | None) -> None:
        """End its watchdog and communicators and forget the group, unless that has been done."""
        if not self.destroyed:
            self.destroyed = True
            self.watchdog.close()
            for comm in self.comms.values():
                comm.destroy("shutdown", cause, forget_key=True)
            del self._all_groups[self.name]
