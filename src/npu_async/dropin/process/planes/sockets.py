"""The data plane for large tensors between machines, and for those of a send anywhere."""

import contextlib
import functools
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from npu_async.dropin.clock.library import keep_real_time
from npu_async.dropin.job import wire
from npu_async.dropin.job.connection import Address, ask_job
from npu_async.dropin.native.load import native
from npu_async.dropin.process.own_threads import own_thread
from npu_async.dropin.process.planes.link import JobLink
from npu_async.engine.actor import Signal
from npu_async.errors import InputError
from npu_async.events.base import TensorMeta
from npu_async.events.derived import Notice
from npu_async.hccl.buffers import dtype_of
from npu_async.hccl.lowering import numel
from npu_async.hccl.plane import DataPlane, RemoteWork, Transfer, buffers_of
from npu_async.hccl.transfer import flows, move
from npu_async.hccl.work import Work
from npu_async.hccl.work_update import Positions
from npu_async.settings.real_time import LIMITS

_FOREVER = timedelta(days=20)  # as long as fits poll's milliseconds
_SPARE_BYTES = 1 << 27
_TAGS = 1 << 30
_TENSORS_PER_TRANSFER = 1 << 12


class _Piece(NamedTuple):
    """One tensor's bytes, to be sent to another process or received from it."""

    process_id: int
    is_sent: bool
    tag: int
    data: Tensor


@dataclass
class _Exchange:
    """A thread that sends and receives the pieces of one transfer."""

    work: Work
    thread: threading.Thread
    began: float
    is_given_up: bool = False


class SocketPlane(DataPlane[wire.Offer]):
    """Exchanges the inputs by gloo, once the works have been matched.

    A pending gloo call cannot be aborted, so each transfer has a thread that can be left behind.
    """

    def __init__(self, link: JobLink) -> None:
        self._link = link
        self._pairs = _Pairs(link)
        self._exchanges: list[_Exchange] = []
        self._spare: list[Tensor] = []  # fresh pages cost as much as the transfer

    def offer(self, work: Work) -> None:
        """Offer nothing, since the inputs are read where they lie."""

    def complete(self, transfer: Transfer[wire.Offer]) -> Signal | None:
        if transfer.message is None:
            return self._complete_collective(transfer)
        return self._complete_message(transfer, transfer.message)

    def is_moving(self) -> bool:
        for exchange in self._exchanges:
            if exchange.thread.is_alive() and not (exchange.work.done or exchange.is_given_up):
                if time.monotonic() - exchange.began < LIMITS.transfer:
                    return True
                exchange.is_given_up = True
                decided = f"the data of {exchange.work.name} was given up on"
                self._link.send(wire.Reached("transfer", decided))
        return False

    def close(self) -> None:
        if any(exchange.thread.is_alive() for exchange in self._exchanges):
            self._pairs.break_all()
        for exchange in self._exchanges:
            exchange.thread.join(1)

    def _complete_collective(self, transfer: Transfer[wire.Offer]) -> Signal | None:
        sides = transfer.sides
        [work] = (side for side in sides if isinstance(side, Work))
        own, primitive = sides.index(work), work.plan.primitives[0]
        # The inputs that do not flow here stay blank, and bear on no result.
        ranks = [
            buffers_of(side)
            if isinstance(side, Work)
            else side.stand_in(list(map(self._blank, side.call.inputs)))
            for side in sides
        ]
        pieces = [
            _Piece(
                side.process_id, source == own, _tag(transfer, index), ranks[source].packed(index)
            )
            for other, side in enumerate(sides)
            if isinstance(side, RemoteWork)
            for source, target in ((own, other), (other, own))
            if flows(primitive, source, target)
            for index in range(len(ranks[source].inputs))
        ]

        def write() -> None:
            move(transfer.plans(), ranks, None)
            copies = [tensor for rank in ranks if not rank.is_here for tensor in rank.inputs]
            if pieces and sum(tensor.nbytes for tensor in copies) <= _SPARE_BYTES:
                self._spare = copies

        return self._exchange(work, pieces, write)

    def _complete_message(
        self, transfer: Transfer[wire.Offer], message: Positions
    ) -> Signal | None:
        tag = _tag(transfer, 0)
        match transfer.sides:
            case [Work() as sender, RemoteWork() as receiver]:
                data = buffers_of(sender).packed(message.sent)
                piece = _Piece(receiver.process_id, is_sent=True, tag=tag, data=data)
                return self._exchange(sender, [piece], write=lambda: None)
            case [RemoteWork() as sender, Work() as receiver]:
                own = buffers_of(receiver)
                target = own.tensor_at(message.received)
                copy = sender.stand_in([target.new_empty(target.numel())])
                piece = _Piece(sender.process_id, is_sent=False, tag=tag, data=copy.packed(0))
                from_copy = Positions(0, message.received)
                return self._exchange(receiver, [piece], lambda: move([], [copy, own], from_copy))
            case [Work() as batch, _]:  # it sends to itself
                move([], [buffers_of(batch), buffers_of(batch)], message)
        return None

    def _blank(self, meta: TensorMeta) -> Tensor:
        """Return flat memory for another rank's input, from the last transfer if that fits."""
        length, dtype = numel(meta), dtype_of(meta)
        if self._spare and (len(self._spare[0]), self._spare[0].dtype) == (length, dtype):
            return self._spare.pop(0)
        return torch.empty(length, dtype=dtype)

    def _exchange(
        self, work: Work, pieces: list[_Piece], write: Callable[[], None]
    ) -> Signal | None:
        """Send and receive the pieces on a new thread, and then call `write` on the core's."""
        if not pieces:
            write()
            return None
        written = Signal()

        def finish() -> None:
            if not work.done:
                write()
                written.set()

        def run() -> None:
            keep_real_time()
            try:
                self._pairs.exchange(pieces)
            except (RuntimeError, OSError, InputError) as error:
                self._link.submit(functools.partial(_note_failure, work, str(error)))
            else:
                self._link.submit(finish)

        thread = own_thread("transfer", run)
        self._exchanges = [exchange for exchange in self._exchanges if exchange.thread.is_alive()]
        self._exchanges.append(_Exchange(work, thread, time.monotonic()))
        thread.start()
        return written


class _Pairs:
    """Holds a gloo group of two for each process that this one has exchanged bytes with."""

    def __init__(self, link: JobLink) -> None:
        self._store = _JobStore(link.connection.address)
        self._host = link.connection.own_host
        self._process_id = link.process_id
        self._groups: dict[int, Any] = {}  # by the peer's process id
        self._locks: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)

    def exchange(self, pieces: list[_Piece]) -> None:
        """Send and receive the pieces, and block until all are done."""
        # Every process connects in the same order, since making a group waits for the other end.
        peers = sorted({piece.process_id for piece in pieces})
        groups = {peer: self._group_with(peer) for peer in peers}
        calls = []
        for piece in pieces:
            if len(piece.data):
                group = groups[piece.process_id]
                start = group.send if piece.is_sent else group.recv
                calls.append(start([piece.data], self._gloo_rank_of(piece.process_id), piece.tag))
        for call in calls:
            call.wait()

    def break_all(self) -> None:
        """Break each group by a timeout, which is the only way to release those who wait on it."""
        for peer, group in tuple(self._groups.items()):
            with contextlib.suppress(RuntimeError):
                never = group.recv([torch.empty(1, device="cpu")], self._gloo_rank_of(peer), _TAGS)
                never.wait(timedelta(milliseconds=1))

    def _gloo_rank_of(self, peer: int) -> int:
        return 1 if peer > self._process_id else 0

    def _group_with(self, peer: int) -> Any:
        with self._locks[peer]:
            if peer not in self._groups:
                native.mute_this_thread()
                gloo: Any = dist.ProcessGroupGloo
                options = gloo._Options()
                options._devices = [gloo.create_device(hostname=self._host)]
                options._timeout = _FOREVER
                options._threads = 1
                low, high = sorted((self._process_id, peer))
                store = dist.PrefixStore(f"gloo/{low}/{high}", self._store)
                self._groups[peer] = gloo(store, 1 - self._gloo_rank_of(peer), 2, options)
        return self._groups[peer]


class _JobStore(dist.Store):
    """Keeps the addresses of gloo's two ends in the coordinator.

    c10d's own store would ask DNS for a name.
    """

    def __init__(self, address: Address) -> None:
        super().__init__()
        self._address = address

    def set(self, key: str, value: Any) -> None:
        ask_job(wire.Put(key, value), None, self._address)

    def get(self, key: str) -> Any:
        return ask_job(wire.Get(key), bytes, self._address)

    def wait(self, keys: list[str], *_: object) -> None:
        """Return at once, since `get` waits for its key."""


def _note_failure(work: Work, error: str) -> None:
    """Log why a work's bytes will never come. The work itself goes on waiting."""
    if not work.done:
        text = f"{work.name} waits on, as gloo failed: {error}".partition("\n")[0]
        work.log.emit(Notice(text, group=work.call.group), work.started)


def _tag(transfer: Transfer[wire.Offer], index: int) -> int:
    """Return the number by which both ends know one tensor of a transfer."""
    return (transfer.number * _TENSORS_PER_TRANSFER + index) % _TAGS
