"""The data plane for the large tensors of a collective between the processes of one machine.

Each rank copies its inputs to a stage, a file with no name that the others map. The system frees
it however its processes end, and no one ever blocks on it, so a stop has nothing to release.
"""

import itertools
import os
import weakref
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from npu_async.dropin.files.private import VIEW
from npu_async.dropin.job import wire
from npu_async.dropin.native.load import native
from npu_async.dropin.process.planes.link import JobLink
from npu_async.dropin.process.shared_memory import new_file, opened_file
from npu_async.engine.actor import Signal
from npu_async.engine.paced_loop import clock_identity
from npu_async.errors import Failure
from npu_async.events.derived import Notice
from npu_async.events.inputs import Collective
from npu_async.hccl.buffers import Buffers, dtype_of, tensor_over
from npu_async.hccl.comm import Comm
from npu_async.hccl.lowering import numel
from npu_async.hccl.plane import DataPlane, Transfer, buffers_of
from npu_async.hccl.transfer import flows, move, reduced
from npu_async.hccl.work import Work

_ALIGNMENT = 64
_VECTOR_ELEMENTS = 256  # torch's loop over a shorter rest treats -0.0 and NaN in another way
_SLICED_BYTES = 1 << 20  # above this, an all-reduce gains more than a second meeting costs


def machine_identity() -> str:
    """Return a text that is the same for processes that can open each other's files in /proc."""
    if os.stat("/proc/self/fd").st_uid != os.getuid():  # it is not dumpable, so no other can
        return os.urandom(8).hex()
    view = os.environ.get(VIEW, "")  # Landlock keeps apart the processes of different views.
    return f"{clock_identity()} {os.readlink('/proc/self/ns/pid')} {os.getuid()} {view}"


class MemoryPlane(DataPlane[wire.Offer]):
    """Offers a work's inputs on a stage, and computes its results from the other ranks' stages."""

    def __init__(self, link: JobLink) -> None:
        self._link = link
        self._stages: defaultdict[Comm, _Stages] = defaultdict(_Stages)

    def offer(self, work: Work) -> wire.Staged | None:
        if not _is_read_by_others(work):
            return None
        buffers = buffers_of(work)
        inputs = list(map(buffers.packed, range(len(buffers.inputs))))
        *starts, end = _offsets(map(len, inputs))
        stage, offer = self._stages[work.comm].take_next(work, end)
        if _is_worth_slicing(work):
            elements = buffers.read()
            staged = stage[: elements.nbytes].view(elements.dtype)
            own = _slices(len(elements), work.group_size)[work.group_rank]
            for part in (slice(own.start), slice(own.stop, None)):  # its own is read in place
                staged[part].copy_(elements[part])
        else:
            for start, data in zip(starts, inputs, strict=True):
                stage[start : start + len(data)].copy_(data)
        return offer

    def complete(self, transfer: Transfer[wire.Offer]) -> Signal | None:
        [work] = (side for side in transfer.sides if isinstance(side, Work))
        try:
            offered = [
                self._offered_inputs(work.comm, side.call, offer)
                for side, offer in zip(transfer.sides, transfer.offers, strict=True)
            ]
        except Failure as failure:
            why = failure.tail.strip() or failure.text
            text = f"{work.name} waits on, as a rank's memory is out of reach: {why}"
            work.log.emit(Notice(text, group=work.call.group), work.started)
            return Signal()  # which is never set
        ranks = [
            buffers_of(side) if isinstance(side, Work) else side.stand_in(inputs)
            for side, inputs in zip(transfer.sides, offered, strict=True)
        ]
        if _is_worth_slicing(work):
            return self._all_reduce_by_slices(work, transfer, ranks, offered)
        move(transfer.plans(), ranks, None)
        if not any(isinstance(offer, wire.Staged) and offer.is_new for offer in transfer.offers):
            return None
        # A new stage has to last until all have mapped it, even if its process is about to exit.
        all_have_mapped = Signal()
        self._link.meet_again(work, transfer, all_have_mapped.set)
        return all_have_mapped

    def release(self, comm: Comm) -> None:
        self._stages.pop(comm, None)

    def _offered_inputs(self, comm: Comm, call: Collective, offer: wire.Offer) -> list[Tensor]:
        """Return a rank's inputs as flat tensors over what it has offered, if it has."""
        dtypes = list(map(dtype_of, call.inputs))
        if isinstance(offer, wire.Inline):
            return list(map(tensor_over, map(bytearray, offer.inputs), dtypes))
        if not isinstance(offer, wire.Staged):
            return []
        stage = self._stages[comm].mapped(offer)
        lengths = [numel(meta) * dtype_of(meta).itemsize for meta in call.inputs]
        places = zip(_offsets(lengths), lengths, dtypes, strict=False)
        return [stage[start : start + length].view(dtype) for start, length, dtype in places]

    def _all_reduce_by_slices(
        self,
        work: Work,
        transfer: Transfer[wire.Offer],
        ranks: list[Buffers],
        offered: list[list[Tensor]],
    ) -> Signal:
        """Reduce this rank's slice into its stage, and gather all the slices once they are there.

        No other rank reads that slice of its stage before then.
        """
        result, own = buffers_of(work).read(), transfer.sides.index(work)
        parts = _slices(len(result), len(ranks))
        slices = [inputs[0][part] for inputs, part in zip(offered, parts, strict=True)]
        reduced(work.plan.primitives[0], ranks, part=parts[own], out=slices[own])
        gathered = Signal()

        def gather() -> None:
            with torch.inference_mode():
                torch._foreach_copy_([result[part] for part in parts], slices)
            gathered.set()

        self._link.meet_again(work, transfer, gather)
        return gathered


class _Stage:
    """Owns one file with no name, and its mapping."""

    def __init__(self, nbytes: int) -> None:
        self.token, self.file = new_file()
        weakref.finalize(self, os.close, self.file).atexit = False
        os.ftruncate(self.file, nbytes)
        self.bytes = _map_file(self.file, nbytes)


class _Stages:
    """Holds a rank's two stages for one communicator, and its mappings of the others' stages.

    It has two, as it may fill the next while others still read the last. It needs no third, as a
    collective completes only once all ranks have finished the one before.
    """

    def __init__(self) -> None:
        self._own: dict[int, _Stage] = {}  # by turn
        self._turn = 0
        self._last: Work | None = None
        self._mappings: dict[tuple[int, int], tuple[bytes, Tensor]] = {}  # by pid and turn

    def take_next(self, work: Work, nbytes: int) -> tuple[Tensor, wire.Staged]:
        """Return a stage of at least `nbytes` that no rank reads now, and the offer of it."""
        if self._last is not None and self._last.state != "completed":
            self._own.clear()  # since nothing says that the others are done with them
        self._last = work
        self._turn = turn = 1 - self._turn
        is_new = turn not in self._own or len(self._own[turn].bytes) < nbytes
        if is_new:
            self._own[turn] = _Stage(max(nbytes, _ALIGNMENT))
        stage = self._own[turn]
        offer = wire.Staged(stage.token, os.getpid(), stage.file, len(stage.bytes), turn, is_new)
        return stage.bytes, offer

    def mapped(self, offer: wire.Staged) -> Tensor:
        """Return the bytes of an offered stage, which is mapped only the first time."""
        key = (offer.pid, offer.turn)
        if key in self._mappings:
            token, stage = self._mappings[key]
            if token == offer.token:
                return stage
        with opened_file(offer.token, offer.pid, offer.file) as file:
            stage = _map_file(file, offer.nbytes)
        self._mappings[key] = offer.token, stage
        return stage


def _map_file(file: int, nbytes: int) -> Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(native.map_bytes(file, 0, nbytes))


def _offsets(lengths: Iterable[int]) -> list[int]:
    """Return where each input starts on a stage, and last of all where they end."""
    aligned = (-(-length // _ALIGNMENT) * _ALIGNMENT for length in lengths)
    return list(itertools.accumulate(aligned, initial=0))


def _is_read_by_others(work: Work) -> bool:
    return any(
        flows(primitive, work.group_rank, target)
        for primitive in work.plan.primitives
        for target in range(work.group_size)
    )


def _is_worth_slicing(work: Work) -> bool:
    """Return whether it is an all-reduce so large that each rank should reduce only one slice.

    All ranks of the call must agree. That rules out int32, since some of them may have uint8.
    """
    [primitive, *others] = work.plan.primitives
    if primitive.kind != "allreduce" or others or primitive.dtype == "int32":
        return False
    nbytes: int = primitive.numel * getattr(torch, primitive.dtype).itemsize
    return nbytes * (work.group_size - 1) > _SLICED_BYTES


def _slices(length: int, ranks: int) -> list[slice]:
    """Return the part of an all-reduce that each rank reduces."""
    starts = [
        length * rank // ranks // _VECTOR_ELEMENTS * _VECTOR_ELEMENTS for rank in range(ranks)
    ]
    return [slice(start, end) for start, end in itertools.pairwise([*starts, length])]
