"""One rank's ProcessGroupHCCL."""

from __future__ import annotations

import zlib
from collections.abc import Generator
from typing import Any

from npu_async.device import stream_calls
from npu_async.device.device import Device
from npu_async.device.host import Steps, Wait
from npu_async.device.stream import Stream
from npu_async.errors import FORCE_STOP, ErrCode, Failure, dist_failure, force_stop_failure
from npu_async.events.base import Event
from npu_async.events.derived import CommCreated, Notice
from npu_async.events.inputs import Collective
from npu_async.hccl.backend import Backend
from npu_async.hccl.comm import Comm, Connect, Method, position
from npu_async.hccl.connect import connect, take_buffers
from npu_async.hccl.fabric import DeleteKeys
from npu_async.hccl.flight_recorder import GroupRecord
from npu_async.hccl.lowering import lower
from npu_async.hccl.support import Checked, arguments_of
from npu_async.hccl.topology import Ranks
from npu_async.hccl.transfer import Buffers
from npu_async.hccl.watchdog import Poke, SetStatus, Status, Watchdog
from npu_async.hccl.work import Work
from npu_async.settings.environment import DEFAULT_GROUP_TIMEOUT, ErrorMode
from npu_async.settings.limits import MILLISECOND, SECOND

WORLD = "0"  # c10d's name for the default group
COLLECTIVE = "collective"
Connecting = Generator[Wait, None, Comm]
_MAX_COMM_NAME = 127
_MAX_CHECKED = 64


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
        self.exec_timeout = backend.settings.exec_timeout
        self.buffer_size = backend.settings.hccl_buffer
        self.buffer_name: str | None = None
        self._streams: dict[str, tuple[Device, Stream]] = {}  # by communicator key
        self._spread = backend.fabric.topology.spread(ranks)
        self._work_timeout = backend.settings.work_timeout(timeout)
        self._extension = 0  # of the work timeout
        self._extended: list[tuple[Work, int]] = []  # the first work that got each part of it
        self._checked: dict[object, Checked] = {}
        self._own_comm_name: str | None = None
        self._key_counter = 0
        self._used_keys: list[str] = []

    def warn_of_short_timeout(self) -> None:
        settings = self.backend.settings
        custom = self.timeout != DEFAULT_GROUP_TIMEOUT * SECOND
        short = self.timeout <= (settings.exec_timeout or self.timeout)
        if settings.error_mode is ErrorMode.TEAR_DOWN and custom and short:
            text = (
                f"The watchdog timeout {self.timeout // MILLISECOND}ms is not above "
                "HCCL_EXEC_TIMEOUT, so the watchdog ends the process before HCCL reports a cause"
            )
            self.backend.log.emit(Notice(text, group=self.name))

    @property
    def comm_name(self) -> str:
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

    def set_timeout(self, timeout: int) -> None:
        self._work_timeout = timeout

    def extend_timeout(self, extension: int) -> None:
        self._extension += extension

    def ensure_connected(self, device: Device, cause: Event) -> Steps:
        if (key := self._collective_key(device)) not in self.comms:
            yield from self._connect(device, key, self.ranks, cause)

    def _connect(self, device: Device, key: str, ranks: Ranks, cause: Event) -> Connecting:
        """In one of four ways. `key` is COLLECTIVE, or a pair's "low:high"."""
        backend, world = self.backend, self._all_groups.get(WORLD)
        backend.recorder.groups[self.record.number] = self.record
        is_global = self is world and key == COLLECTIVE
        comm = None
        try:
            if world and backend.has_rank_table and not is_global:
                yield from world.ensure_connected(device, cause)
            derives = backend.settings.root_info_subcomm and key == COLLECTIVE and not is_global
            if world and (backend.has_rank_table or (derives and COLLECTIVE in world.comms)):
                method: Method = "createGlobalHcclComm" if is_global else "createSubHcclComm"
                comm = yield from self._meet(device, key, ranks, method, cause)
        except Failure as failure:
            text = f"falling back to root info: {failure.tail.strip('.').strip() or failure.text}"
            backend.log.emit(Notice(text, group=self.name), failure.cause or cause)
        comm = comm or (yield from self._meet(device, key, ranks, "create_config", cause))
        self.comms[key] = comm
        if ranks is self.ranks:  # their nodes are now known
            self._spread = backend.fabric.topology.spread(ranks)
        if is_global and backend.settings.zero_copy:
            mates = backend.fabric.topology.server_mates(backend.log.rank, ranks)
            yield from self._meet(device, "node", mates, "create", cause)
        return comm

    def _meet(
        self, device: Device, key: str, ranks: Ranks, method: Method, cause: Event
    ) -> Connecting:
        backend = self.backend
        name = self.comm_name if key == COLLECTIVE else f"{self.comm_name} {key}"
        comm = Comm(backend.fabric, backend.log, self.name, name, ranks)
        key = f"node {ranks[0]}" if key == "node" else key
        by_root_info = method in ("create", "create_config")
        store_key = self._store_key(key) if by_root_info else f"{method} {key}"
        request = Connect(comm, (self.identity, store_key), by_root_info)
        yield from connect(backend, device, request, self.index, self.timeout, cause)
        size = self.buffer_size if ranks is self.ranks else backend.settings.p2p_buffer
        take_buffers(comm, device, size, self.buffer_name, cause)
        backend.log.emit(CommCreated(name, method, len(ranks), group=self.name), cause)
        return comm

    def collective_stream(self, device: Device) -> Stream:
        return self._stream(device, self._collective_key(device))

    def _collective_key(self, device: Device) -> str:
        """Each device that a process uses gets a communicator of its own."""
        self.device = self.device or device
        return COLLECTIVE if device is self.device else f"{COLLECTIVE} {device.index}"

    def stream_if_used(self, peer: int | None) -> Stream | None:
        """That of its collectives, or of its messages to and from a peer."""
        is_pair = peer is not None and self.backend.settings.p2p_communicators
        used = self._streams.get(self._pair_key(peer or 0) if is_pair else COLLECTIVE)
        return used[1] if used else None

    def _pair_key(self, peer: int) -> str:
        return "{}:{}".format(*sorted((self.index, peer)))

    def _stream(self, device: Device, key: str) -> Stream:
        if key not in self._streams:
            shared, name = self.backend.shared_streams, (self.buffer_name or "", device.index)
            self._streams[key] = device, shared.get(name) or device.draw_stream("normal")
            if self.buffer_name:
                shared[name] = self._streams[key][1]
        return self._streams[key][1]

    def _timeout_for(self, work: Work) -> int | None:
        for first, part in tuple(self._extended):
            if first.state == "completed":
                self._extension -= part
                self._extended.remove((first, part))
        if unowned := self._extension - sum(part for _, part in self._extended):
            self._extended.append((work, unowned))
        return None if self._work_timeout is None else self._work_timeout + self._extension

    def connected_name(self) -> str:
        return self.comms[COLLECTIVE].name if COLLECTIVE in self.comms else ""

    def _store_key(self, key: str) -> str:
        if key.startswith(COLLECTIVE):
            key = str(self._key_counter)
            self._key_counter += 1
        self._used_keys.append(key)
        return key

    def prepare(self, call: Collective, device: Device, buffers: Buffers | None) -> Work:
        """The argument checks, which raise at the call. A call that is repeated has passed them."""
        key = arguments_of(call)
        if (checked := self._checked.get(key)) is None:
            if len(self._checked) >= _MAX_CHECKED:
                self._checked.clear()
            checked = self._checked[key] = self._check(call)
        work = Work(self.backend.log, call, checked.plan, buffers, self.index)
        work.checked, work.peers = checked, checked.peers
        work.device, work.group_size = device, len(self.ranks)
        return work

    def _check(self, call: Collective) -> Checked:
        for rank in (*call.peers, call.root or 0):
            if not 0 <= rank < len(self.ranks):
                raise Failure(
                    f"ProcessGroupHCCL::{call.name}: invalid rank: {rank}", kind=ValueError
                )
        if self.index in call.peers and call.name != "batch_isend_irecv":
            text = f"rank {self.backend.log.rank} cannot be its own peer in {call.name}"
            raise Failure(text, kind=ValueError)
        plan = lower(call, len(self.ranks), self.index)
        return Checked(plan, tuple(self.ranks[peer] for peer in call.peers))

    def enqueue(self, work: Work, current: Stream, frames: list[dict[str, Any]]) -> Steps:
        backend, call, record = self.backend, work.call, self.record
        device = work.device
        key, ranks = self._collective_key(device), self.ranks
        if call.name in ("send", "recv"):
            record.p2p_calls += 1
            if backend.settings.p2p_communicators:
                key = self._pair_key(call.peers[0])
                ranks = tuple(sorted((backend.log.rank, *work.peers)))
        else:
            record.collectives += 1
        work.seq = record.collectives
        work.comm = self.comms.get(key) or (yield from self._connect(device, key, ranks, call))
        work.created_ns = device.engine.now()
        work.timeout = self._timeout_for(work) if self._extension else self._work_timeout
        work.exec_timeout = self.exec_timeout
        if backend.recorder.size:
            backend.recorder.record(record, work, frames)
        if (checked := work.checked).spread is not self._spread:
            checked.check_against(call, self._spread, backend.fabric.topology.chip.family)
        work.hccl_limit = checked.hccl_limit
        work.after = current.unfinished()
        yield from stream_calls.enqueue(device, work, self._stream(device, key))
        if backend.settings.error_mode or call.name == "batch_isend_irecv":
            self._watch(work)

    def _watch(self, work: Work) -> None:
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
        errors = (comm.poll("host") for comm in self.comms.values())
        return next((error.code for error in errors if error), 0)

    def set_watchdog_status(self, status: Status, cause: Event) -> None:
        if status is Status.RUN:
            self.backend.host.noticed.stashed = None
        self.watchdog.send(SetStatus(status, cause))

    def resume_comms(self, cause: Event) -> None:
        for comm in self.comms.values():
            if comm.device == cause.device:
                comm.resume(cause)
        self.watchdog.send(Poke())

    def delete_store_keys(self) -> None:
        """Key "0" is deleted even by a rank that never used it."""
        keys = tuple((self.identity, key) for key in ("0", *self._used_keys))
        self.backend.fabric.send(DeleteKeys(self.backend.log.rank, keys))
        self._used_keys.clear()

    def abort_comms(self, cause: Event) -> None:
        """The next call reconnects."""
        self._key_counter = 0
        for comm in self.comms.values():
            comm.destroy("reinit", cause)
        self.comms.clear()

    def destroy(self, cause: Event) -> Steps:
        for device, stream in list(self._streams.values()):
            yield from stream_calls.synchronize_stream(device, stream)
        self.shut_down(cause)

    def shut_down(self, cause: Event | None) -> None:
        """Idempotent."""
        if not self.destroyed:
            self.destroyed = True
            self.watchdog.close()
            for comm in self.comms.values():
                comm.destroy("shutdown", cause, forget_key=True)
            del self._all_groups[self.name]
