"""Moves the data of a matched call between processes: by the store if small, else by gloo."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from npu_async.dropin.job import post, wire
from npu_async.hccl import transfer
from npu_async.hccl.lowering import lower, numel
from npu_async.hccl.transfer import Buffers
from npu_async.hccl.work import Work

_RIDING_BYTES = 1 << 18  # over all of a group's ranks
_GIVEN_UP_SECONDS = 60  # its peer may have been stopped before it began
_TAGS = 1 << 30
_TENSORS_PER_TRANSFER = 1 << 12
_Errand = tuple[int, bool, int, torch.Tensor]  # the peer, whether to send, the tag, the bytes


def part_of(work: Work, source: int, size: int) -> wire.Part:
    buffers = work.buffers
    assert buffers is not None
    data = None
    if size * sum(tensor.nbytes for tensor in buffers.inputs) <= _RIDING_BYTES:
        data = [buffers.packed(n).numpy().tobytes() for n in range(len(buffers.inputs))]
    return wire.Part(source, work.call, work.group_rank, size, float(buffers.factor), data)


class Mover:
    """A pending gloo call cannot be aborted, so each transfer has a thread that can be left."""

    def __init__(
        self, address: post.Address, source: int, submit: Callable[[Callable[[], None]], None]
    ) -> None:
        self._address = address
        self._source = source
        self._submit = submit
        self._pairs: dict[int, Any] = {}  # by the peer's source
        self._locks: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
        self._threads: dict[threading.Thread, tuple[Work, float]] = {}  # with when each began

    def move(self, work: Work, order: wire.Move, on_done: Callable[[], None]) -> None:
        """`on_done` is never called if a peer dies part-way: the work then just goes on waiting."""
        own, parts, message = work.buffers, order.parts, order.message
        assert own is not None
        me = next(n for n, part in enumerate(parts) if part.source == self._source)
        ranks = [own if n == me else _stand_in(part) for n, part in enumerate(parts)]
        plans = [lower(part.call, part.size, part.index) for part in parts]
        errands: list[_Errand] = []
        for source, target, index in _flows(order, plans[0].primitives[0], me):
            data = parts[source].data
            if data is None:
                peer = parts[source if target == me else target].source
                tag = (order.transfer * _TENSORS_PER_TRANSFER + index) % _TAGS
                errands.append((peer, source == me, tag, ranks[source].packed(index)))
            elif target == me:
                memoryview(ranks[source].packed(index).numpy())[:] = data[index]  # type: ignore[arg-type]

        def finish() -> None:
            if work.done:
                return
            if message is None or me == len(parts) - 1:
                transfer.move(plans, ranks if len(ranks) > 1 or not message else ranks * 2, message)
            on_done()

        if not errands:
            finish()
            return
        self._threads = {each: what for each, what in self._threads.items() if each.is_alive()}
        thread = threading.Thread(target=self._run, args=(errands, finish), daemon=True)
        self._threads[thread] = (work, time.monotonic())
        thread.start()

    @property
    def is_moving(self) -> bool:
        """Whether a transfer may yet release a rank that looks blocked."""
        return any(
            thread.is_alive() and not work.done and time.monotonic() - began < _GIVEN_UP_SECONDS
            for thread, (work, began) in self._threads.items()
        )

    def close(self) -> None:
        """A timeout breaks a pair, which is the only way to release those who wait on it."""
        if any(thread.is_alive() for thread in self._threads):
            for peer, pair in tuple(self._pairs.items()):
                with contextlib.suppress(RuntimeError):
                    never = pair.recv([torch.empty(1, device="cpu")], self._side_of(peer), _TAGS)
                    never.wait(timedelta(milliseconds=1))
        for thread in self._threads:
            thread.join(1)

    def _run(self, errands: list[_Errand], finish: Callable[[], None]) -> None:
        try:
            # In one order everywhere, since making a pair waits for the other end.
            pairs = {peer: self._pair(peer) for peer in sorted({errand[0] for errand in errands})}
            calls = [
                (pairs[peer].send if sends else pairs[peer].recv)([data], self._side_of(peer), tag)
                for peer, sends, tag, data in errands
                if len(data)
            ]
            for call in calls:
                call.wait()
        except RuntimeError:
            return
        self._submit(finish)

    def _side_of(self, peer: int) -> int:
        return int(peer > self._source)

    def _pair(self, peer: int) -> Any:
        with self._locks[peer]:
            if peer not in self._pairs:
                gloo: Any = dist.ProcessGroupGloo
                options = gloo._Options()
                options._devices = [gloo.create_device(hostname=self._address.own_end())]
                options._timeout, options._threads = post.FOREVER, 1
                name = "gloo/{}/{}".format(*sorted((self._source, peer)))
                store = dist.PrefixStore(name, post.connect(self._address))
                self._pairs[peer] = gloo(store, 1 - self._side_of(peer), 2, options)
        return self._pairs[peer]


def _flows(order: wire.Move, primitive: Any, me: int) -> Iterator[tuple[int, int, int]]:
    """The source, the target and the input, of each flow that this rank is an end of."""
    for other in range(len(order.parts)):
        for source, target in ((me, other), (other, me)):
            if transfer.flows(primitive, source, target, order.message):
                inputs = range(len(order.parts[source].call.inputs))
                for index in order.message[:1] if order.message else inputs:
                    yield source, target, index


def _stand_in(part: wire.Part) -> Buffers:
    """Those of its inputs that do not flow here stay unwritten, and bear on no result."""
    inputs = [
        torch.empty(numel(meta), dtype=getattr(torch, meta.dtype)) for meta in part.call.inputs
    ]
    return Buffers(part.call.name, inputs, (), part.factor, is_here=False)
