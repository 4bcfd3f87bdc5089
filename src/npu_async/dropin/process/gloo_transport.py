"""Moves large tensors between machines, and those of a send anywhere."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from npu_async.dropin.clock.library import keep_real_time
from npu_async.dropin.job import wire
from npu_async.dropin.job.connection import Address, Connection, ask_job
from npu_async.dropin.native.load import native
from npu_async.errors import InputError
from npu_async.events.derived import Notice
from npu_async.hccl import transfer
from npu_async.hccl.lowering import lower, numel
from npu_async.hccl.transfer import Buffers
from npu_async.hccl.work import Work
from npu_async.settings.real_time import LIMITS

_FOREVER = timedelta(days=20)  # as long as fits poll's milliseconds
_SPARE_BYTES = 1 << 27
_TAGS = 1 << 30
_TENSORS_PER_TRANSFER = 1 << 12
_Piece = tuple[int, bool, int, torch.Tensor]  # the peer, whether to send, the tag, the bytes


class _JobStore(dist.Store):
    """Where gloo's two ends leave their addresses. c10d's own store would ask DNS for a name."""

    def __init__(self, address: Address) -> None:
        super().__init__()
        self._address = address

    def set(self, key: str, value: Any) -> None:
        ask_job(wire.Put(key, value), None, self._address)

    def get(self, key: str) -> Any:
        return ask_job(wire.Get(key), bytes, self._address)

    def wait(self, keys: list[str], *_: object) -> None:
        """Returns at once, since `get` waits for its key."""


class GlooTransport:
    """A pending gloo call cannot be aborted, so each transfer has a thread that can be left."""

    def __init__(
        self,
        connection: Connection,
        process_id: int,
        submit: Callable[[Callable[[], object]], None],
        send: Callable[[wire.FromProcess], None],
    ) -> None:
        self._send = send
        self._given_up: set[Work] = set()
        self._store = _JobStore(connection.address)
        self._host = connection.own_host
        self._process_id = process_id
        self._submit = submit
        self._pairs: dict[int, Any] = {}  # by the peer's process id
        self._locks: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
        self._threads: dict[threading.Thread, tuple[Work, float]] = {}  # with when each began
        self._spare: list[torch.Tensor] = []  # fresh pages cost as much as the transfer

    def move(
        self, work: Work, order: wire.Combine | wire.Deliver, on_done: Callable[[], None]
    ) -> None:
        """`on_done` is never called if a peer dies part-way: the work then just goes on waiting."""
        assert work.buffers is not None
        if isinstance(order, wire.Combine):
            pieces, write = self._combine(work.buffers, order)
        else:
            pieces, write = self._deliver(work.buffers, order)

        def finish() -> None:
            if not work.done:
                write()
                on_done()

        if not pieces:
            finish()
            return
        self._threads = {each: what for each, what in self._threads.items() if each.is_alive()}
        thread = threading.Thread(
            target=self._run, name="npu_async transfer", args=(work, pieces, finish), daemon=True
        )
        self._threads[thread] = (work, time.monotonic())
        thread.start()

    @property
    def is_moving(self) -> bool:
        """Whether a transfer may yet release a rank that looks blocked."""
        for thread, (work, began) in self._threads.items():
            if thread.is_alive() and not work.done and work not in self._given_up:
                if time.monotonic() - began < LIMITS.transfer:
                    return True
                self._given_up.add(work)
                self._send(wire.Reached("transfer", f"the data of {work.name} was given up on"))
        return False

    def close(self) -> None:
        """A timeout breaks a pair, which is the only way to release those who wait on it."""
        if any(thread.is_alive() for thread in self._threads):
            for peer, pair in tuple(self._pairs.items()):
                with contextlib.suppress(RuntimeError):
                    never = pair.recv([torch.empty(1, device="cpu")], self._side_of(peer), _TAGS)
                    never.wait(timedelta(milliseconds=1))
        for thread in self._threads:
            thread.join(1)

    def _combine(
        self, own: Buffers, order: wire.Combine
    ) -> tuple[list[_Piece], Callable[[], None]]:
        ids, parts = list(order.parts), order.parts.values()
        me = ids.index(self._process_id)
        ranks = [own if n == me else self._stand_in(part) for n, part in enumerate(parts)]
        plans = [lower(part.call, part.size, part.index) for part in parts]
        pieces: list[_Piece] = [
            (peer, source == me, _tag(order.transfer, index), ranks[source].packed(index))
            for other, peer in enumerate(ids)
            for source, target in ((me, other), (other, me))
            if transfer.flows(plans[0].primitives[0], source, target)
            for index in range(len(ranks[source].inputs))
        ]

        def write() -> None:
            transfer.move(plans, ranks, None)
            copies = [tensor for rank in ranks if rank is not own for tensor in rank.inputs]
            if pieces and sum(tensor.nbytes for tensor in copies) <= _SPARE_BYTES:
                self._spare = copies

        return pieces, write

    def _stand_in(self, part: wire.Part) -> Buffers:
        """Those of its inputs that do not flow here stay unwritten, and bear on no result."""
        inputs = [self._blank(numel(meta), getattr(torch, meta.dtype)) for meta in part.call.inputs]
        return Buffers(part.call.name, inputs, (), part.factor, is_here=False)

    def _blank(self, length: int, dtype: torch.dtype) -> torch.Tensor:
        if self._spare and (len(self._spare[0]), self._spare[0].dtype) == (length, dtype):
            return self._spare.pop(0)
        return torch.empty(length, dtype=dtype)

    def _deliver(
        self, own: Buffers, order: wire.Deliver
    ) -> tuple[list[_Piece], Callable[[], None]]:
        tag, message = _tag(order.transfer, 0), (order.sent, order.received)
        if order.receiver != self._process_id:
            return [(order.receiver, True, tag, own.packed(order.sent))], lambda: None
        if order.sender == self._process_id:
            return [], lambda: transfer.move([], [own, own], message)
        like = own.nth_tensor(order.received)
        sender = Buffers("send", [like.new_empty(like.numel())], (), is_here=False)
        receives = [(order.sender, False, tag, sender.packed(0))]
        return receives, lambda: transfer.move([], [sender, own], (0, order.received))

    def _run(self, work: Work, pieces: list[_Piece], finish: Callable[[], None]) -> None:
        keep_real_time()
        try:
            # In one order everywhere, since making a pair waits for the other end.
            pairs = {peer: self._pair(peer) for peer in sorted({piece[0] for piece in pieces})}
            calls = [
                (pairs[peer].send if sends else pairs[peer].recv)([data], self._side_of(peer), tag)
                for peer, sends, tag, data in pieces
                if len(data)
            ]
            for call in calls:
                call.wait()
        except (RuntimeError, OSError, InputError) as error:
            text = f"{work.name} waits on, as gloo failed: {error}".partition("\n")[0]
            notice = Notice(text, group=work.call.group)
            self._submit(lambda: None if work.done else work.log.emit(notice, work.started))
        else:
            self._submit(finish)

    def _side_of(self, peer: int) -> int:
        return int(peer > self._process_id)

    def _pair(self, peer: int) -> Any:
        with self._locks[peer]:
            if peer not in self._pairs:
                native.mute_this_thread()
                gloo: Any = dist.ProcessGroupGloo
                options = gloo._Options()
                options._devices = [gloo.create_device(hostname=self._host)]
                options._timeout, options._threads = _FOREVER, 1
                name = "gloo/{}/{}".format(*sorted((self._process_id, peer)))
                store = dist.PrefixStore(name, self._store)
                self._pairs[peer] = gloo(store, 1 - self._side_of(peer), 2, options)
        return self._pairs[peer]


def _tag(transfer_number: int, index: int) -> int:
    return (transfer_number * _TENSORS_PER_TRANSFER + index) % _TAGS
