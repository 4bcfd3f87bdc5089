"""A gloo group with played ranks, over a true gloo group of its real ones.

Every collective is one all-to-all of bytes among the real ranks, so its timeouts and lost
connections are gloo's own. Of a large tensor only its state travels. gloo then cannot see that
ranks make different calls, so each header says what its sender has called.
"""

import threading
import zlib
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from npu_async.dropin import folding
from npu_async.dropin.job import wire
from npu_async.dropin.process.planes.shapes import prepare_results, state_of_input
from npu_async.dropin.shapes.stand_ins import is_integer
from npu_async.dropin.shapes.storages import computing, is_large
from npu_async.hccl.played import played_inputs
from npu_async.ops.values import Values
from npu_async.settings.fold import Fold, Messages

_HEADER_BYTES = 16  # The state has the first two, and the values after it have to stay aligned.
_LABEL = slice(8, 16)  # of a header: a collective's digest, or the bytes of a message
_NO_TIMEOUT = timedelta(0)


class Piece(NamedTuple):
    """Holds what one rank has given to another."""

    state: wire.InputState
    values: Tensor | None = None  # flat, or None if they are absent


class PlayedWork(dist.Work):
    """Writes a call's results once gloo has moved its bytes, on the thread that asks for them."""

    # c10d holds only the native half of a work, which is of no use without this one.
    _unfinished: list["PlayedWork"] = []  # noqa: RUF012

    def __init__(self, moves: Sequence[dist.Work], write: Callable[[], None], results: Any) -> None:
        super().__init__()
        self.source: Callable[[], int] = lambda: -1
        self._moves, self._results = moves, results
        self._write: Callable[[], None] | None = write
        self._lock = threading.Lock()
        self._unfinished.append(self)

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        try:
            if self._write is not None:
                for move in self._moves:
                    move.wait(timeout)
                self._finish()
        finally:
            self._let_go()
        return True

    def is_completed(self) -> bool:
        is_completed = self._write is None or all(move.is_completed() for move in self._moves)
        if is_completed:
            self._finish()
        return is_completed

    def is_success(self) -> bool:
        return self.is_completed()

    def result(self) -> Any:
        self.wait()
        return self._results

    def get_future(self) -> Any:
        self._let_go()
        moved = torch.futures.collect_all([move.get_future() for move in self._moves])

        def finish(_: object) -> Any:
            moved.value()  # It raises gloo's error. A wait on gloo's own thread would never end.
            self._finish()
            return self._results

        return moved.then(finish)

    def _source_rank(self) -> int:
        return self.source()

    def _finish(self) -> None:
        with self._lock:
            if self._write is not None:
                self._write()
                self._write = None

    def _let_go(self) -> None:
        with self._lock:
            if self in self._unfinished:
                self._unfinished.remove(self)


class Exchange(NamedTuple):
    """Describes one rank's part in a collective. Ranks are given by their places in the group."""

    sent: Mapping[int, Tensor]
    expected: Mapping[int, Tensor]  # a tensor of the size and type of what each one sends here
    write: Callable[[list[Piece]], None]  # takes the pieces, in the order of `expected`


class PlayedGroup:
    """Carries out the calls of one real rank. `gloo` has only the group's real ranks."""

    def __init__(self, fold: Fold, ranks: Sequence[int], place: int, gloo: Any) -> None:
        self.ranks, self.place, self.gloo = ranks, place, gloo
        self.real = fold.real_in(ranks)
        self._fold = fold
        self._places = [ranks.index(rank) for rank in self.real]  # of the real ranks

    def to_all(self, tensor: Tensor) -> dict[int, Tensor]:
        """Return the same tensor for each place."""
        return dict.fromkeys(range(len(self.ranks)), tensor)

    def need_root(self, root: int, written: Tensor) -> None:
        """Return only if the root is real, or if stand-ins will do for its values."""
        if not (written.is_floating_point() or written.is_complex()):
            folding.need_integers_from(self.ranks[root], self.ranks[self.place])

    def exchange(
        self, call: str, exchanges: Sequence[Exchange], timeout: int, results: Any
    ) -> PlayedWork:
        """Start a collective, which `call` names with its root, alike on every rank.

        A `timeout` is in milliseconds, and the group's own if negative.
        """
        started = [self._start(call, exchange, timeout) for exchange in exchanges]

        def write() -> None:
            for exchange, (_, received) in zip(exchanges, started, strict=True):
                self._check_match(call, exchange.expected, received)
                exchange.write(self._pieces(exchange.expected, received))

        return PlayedWork([move for move, _ in started], write, results)

    def send(self, tensor: Tensor, target: int, tag: int) -> PlayedWork:
        peer = self.ranks[target]
        folding.need_peers(Messages(self.ranks, self.ranks[self.place], [peer], (), ()))
        moves = []
        if target in self._places:
            data = _packed(tensor, tensor.nbytes)
            moves.append(self.gloo.send([data], self._places.index(target), tag))
        return PlayedWork(moves, lambda: None, [tensor])

    def receive(self, tensor: Tensor, source: int | None, tag: int) -> PlayedWork:
        """Start a receive. One from any source is only ever answered by a real rank."""
        if source is not None:
            peers = [self.ranks[source]]
            of_integers = [] if tensor.is_floating_point() or tensor.is_complex() else peers
            folding.need_peers(Messages(self.ranks, self.ranks[self.place], (), peers, of_integers))
            if source not in self._places:
                return PlayedWork([], lambda: overwrite(tensor, [_unknown(tensor)]), [tensor])
        with computing():
            data = torch.zeros(_packed_size(tensor), dtype=torch.uint8)
        if source is None:
            move = self.gloo.recv_anysource([data], tag)
        else:
            move = self.gloo.recv([data], self._places.index(source), tag)
        work = PlayedWork([move], lambda: _deliver(data, tensor), [tensor])
        work.source = lambda: self._places[move._source_rank()]
        return work

    def _start(
        self, call: str, exchange: Exchange, timeout: int
    ) -> tuple[dist.Work, dict[int, Tensor]]:
        """Start to move the bytes. Return gloo's work, and where each real rank's will be."""
        sent, expected = exchange.sent, exchange.expected
        sizes = [_packed_size(expected.get(place)) for place in self._places]
        tensors = [sent.get(place) for place in self._places]
        parts = [_packed(tensor, _digest(call, tensor)) for tensor in tensors]
        options: Any = dist.AllToAllOptions()
        options.timeout = timedelta(milliseconds=timeout)
        with computing():
            output, given = torch.empty(sum(sizes), dtype=torch.uint8), torch.cat(parts)
            received = dict(zip(self._places, output.split(sizes), strict=True))
            move = self.gloo.alltoall_base(output, given, sizes, list(map(len, parts)), options)
        return move, received

    def _check_match(
        self, call: str, expected: Mapping[int, Tensor], received: dict[int, Tensor]
    ) -> None:
        """Raise if a real rank has made another call, or has given another size or type."""
        for place, data in received.items():
            tensor = expected.get(place)
            if _label_of(data) != _digest(call, tensor):
                raise RuntimeError(
                    f"ProcessGroupGloo: rank {self.ranks[place]} has made a call that does not "
                    f"match the {_described(call, tensor)} on rank {self.ranks[self.place]}"
                )

    def _pieces(self, expected: Mapping[int, Tensor], received: dict[int, Tensor]) -> list[Piece]:
        """Return a piece for each expected one. A played rank's is its model's, if that fits."""
        real = {
            self.ranks[place]: _unpacked(data, expected[place])
            for place, data in received.items()
            if place in expected
        }
        sizes = {self.ranks[place]: expected[place].numel() for place in expected}
        values = {rank: piece.values for rank, piece in real.items() if piece.values is not None}
        inputs = None
        if len(values) == len(received):
            with computing():
                inputs = played_inputs(self._fold, self.ranks, values)
        models, pieces = self._fold.models_in(self.ranks), []
        for place, tensor in expected.items():
            if sizes.get(models[place]) != tensor.numel():
                pieces.append(_unknown(tensor))
            elif inputs is None:
                pieces.append(real[models[place]])
            else:
                pieces.append(Piece(real[models[place]].state, inputs[place]))
        return pieces


def overwrite(
    tensor: Tensor, pieces: Sequence[Piece], combine: Callable[[list[Tensor]], Tensor] = torch.cat
) -> None:
    """Give a tensor what `combine` makes of the pieces, or no values if one of them has none."""
    if prepare_results([tensor], [piece.state for piece in pieces]):
        with computing(), torch.no_grad():
            values = [piece.values for piece in pieces if piece.values is not None]
            tensor.data.copy_(combine(values).view(tensor.shape))


def _deliver(data: Tensor, buffer: Tensor) -> None:
    """Write a message to its buffer. As gloo does, refuse one that is longer."""
    if (nbytes := _label_of(data)) > buffer.nbytes:
        raise RuntimeError(
            f"ProcessGroupGloo: a message of {nbytes} bytes came for a buffer of {buffer.nbytes}"
        )
    overwrite(buffer, [_unpacked(data, buffer)])


def _described(call: str, tensor: Tensor | None) -> str:
    return call if tensor is None else f"{call} of {tensor.numel()} elements of {tensor.dtype}"


def _digest(call: str, tensor: Tensor | None) -> int:
    """Return a number for a call and the tensor that it moves from one rank to another."""
    return zlib.crc32(_described(call, tensor).encode())


def _label_of(data: Tensor) -> int:
    with computing():
        return int(data[_LABEL].view(torch.int64))


def _unknown(tensor: Tensor) -> Piece:
    return Piece(wire.InputState(Values.ABSENT, is_zero=is_integer(tensor.dtype)))


def _packed_size(tensor: Tensor | None) -> int:
    """Return how many bytes travel for a tensor, which both ends know from its size and type."""
    if tensor is None or is_large(tensor.nbytes, tensor.dtype):
        return _HEADER_BYTES
    return _HEADER_BYTES + -(-tensor.nbytes // _HEADER_BYTES) * _HEADER_BYTES


def _packed(tensor: Tensor | None, label: int) -> Tensor:
    with computing():
        data = torch.zeros(_packed_size(tensor), dtype=torch.uint8)
        data[_LABEL].view(torch.int64).fill_(label)
    if tensor is not None:
        state = state_of_input(tensor, is_large(tensor.nbytes, tensor.dtype))
        with computing():
            data[0], data[1] = int(state.values), int(state.is_zero)
            if state.values != Values.ABSENT:
                _values_in(data, tensor).view(tensor.shape).copy_(tensor.detach())
    return data


def _unpacked(data: Tensor, like: Tensor) -> Piece:
    with computing():
        state = wire.InputState(Values(int(data[0])), is_zero=bool(data[1]))
        if state.values == Values.ABSENT:
            return Piece(state)
        if is_large(like.nbytes, like.dtype):  # gloo lets a short message fill a long buffer
            return _unknown(like)
        return Piece(state, _values_in(data, like))


def _values_in(data: Tensor, like: Tensor) -> Tensor:
    return data[_HEADER_BYTES:].view(like.dtype)[: like.numel()]
