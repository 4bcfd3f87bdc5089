"""Moves the large tensors of a collective between the processes of one machine.

Each rank copies its inputs to a stage, a file with no name that the others map. The system frees
it however its processes end, and no one ever blocks on it, so a stop has nothing to release.
"""

import itertools
import os
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from npu_async.dropin.job import wire
from npu_async.dropin.native.load import native
from npu_async.dropin.process.shared_memory import new_file, opened_file
from npu_async.engine.paced_loop import clock_identity
from npu_async.errors import Failure
from npu_async.events.derived import Notice
from npu_async.hccl import transfer
from npu_async.hccl.comm import Comm
from npu_async.hccl.lowering import Plan, lower, numel
from npu_async.hccl.transfer import Buffers
from npu_async.hccl.work import Work

_ALIGNMENT = 64
_VECTOR_ELEMENTS = 256  # torch's loop over a shorter rest treats -0.0 and NaN in another way
_SLICED_BYTES = 1 << 20  # above this, an all-reduce gains more than a second meeting costs


def machine_identity() -> str:
    """The same for processes that can open each other's files through /proc."""
    if os.stat("/proc/self/fd").st_uid != os.getuid():  # it is not dumpable, so no other can
        return os.urandom(8).hex()
    return f"{clock_identity()} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"


def _mapped(file: int, nbytes: int) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(native.map_bytes(file, 0, nbytes))


def _offsets(lengths: list[int]) -> list[int]:
    """Of each input, and last the end."""
    return [0, *itertools.accumulate(-(-each // _ALIGNMENT) * _ALIGNMENT for each in lengths)]


class _Stage:
    def __init__(self, nbytes: int) -> None:
        self.token, self.file = new_file()
        weakref.finalize(self, os.close, self.file).atexit = False
        os.ftruncate(self.file, nbytes)
        self.bytes = _mapped(self.file, nbytes)


@dataclass
class _Stages:
    """One communicator's. A rank may fill its next stage while others still read its last.

    It needs no third, as a collective completes only once all ranks have finished the one before.
    """

    own: list[_Stage | None] = field(default_factory=lambda: [None, None])
    last: Work | None = None
    others: dict[tuple[int, int], tuple[bytes, torch.Tensor]] = field(default_factory=dict)
    turn: int = 0


class MemoryTransport:
    """On the core's thread."""

    def __init__(self, process_id: int, send: Callable[[wire.Arrived], None]) -> None:
        self._process_id = process_id
        self._send = send
        self._stages: defaultdict[Comm, _Stages] = defaultdict(_Stages)
        self._after_meeting: dict[int, Callable[[], None]] = {}  # by op

    def stage(self, work: Work) -> wire.Stage | None:
        """None if no other rank reads its inputs."""
        assert work.buffers is not None
        pairs = itertools.product(work.plan.primitives, range(work.group_size))
        if not any(transfer.flows(each, work.group_rank, target) for each, target in pairs):
            return None
        stages = self._stages[work.comm]
        if stages.last is not None and stages.last.state != "completed":
            stages.own = [None, None]  # then nothing says that the others are done with them
        stages.last, stages.turn = work, 1 - stages.turn
        inputs = list(map(work.buffers.packed, range(len(work.buffers.inputs))))
        *starts, end = _offsets(list(map(len, inputs)))
        stage = stages.own[stages.turn]
        if is_new := stage is None or len(stage.bytes) < end:
            stage = stages.own[stages.turn] = _Stage(max(end, _ALIGNMENT))
        assert stage is not None
        if _is_worth_slicing(work.plan, work.group_size):
            elements = work.buffers.read()
            staged = stage.bytes[: elements.nbytes].view(elements.dtype)
            own = _slices(len(elements), work.group_size)[work.group_rank]
            for part in (slice(own.start), slice(own.stop, None)):  # its own is read in place
                staged[part].copy_(elements[part])
        else:
            for start, data in zip(starts, inputs, strict=True):
                stage.bytes[start : start + len(data)].copy_(data)
        place = stage.token, os.getpid(), stage.file, len(stage.bytes)
        return wire.Stage(*place, stages.turn, is_new)

    def move(self, work: Work, order: wire.Combine, on_done: Callable[[], None]) -> None:
        """`on_done` is never called if a peer has died: the work then just goes on waiting."""
        own, parts = work.buffers, order.parts
        assert own is not None
        try:
            staged = [self._stand_in(work.comm, *each) for each in parts.items()]
        except Failure as failure:
            why = failure.tail.strip() or failure.text
            text = f"{work.name} waits on, as a rank's memory is out of reach: {why}"
            work.log.emit(Notice(text, group=work.call.group), work.started)
            return
        me = list(parts).index(self._process_id)
        ranks = [own if n == me else each for n, each in enumerate(staged)]
        if is_sliced := _is_worth_slicing(work.plan, len(ranks)):
            finish = _reduce_own_slice(work.plan, ranks, staged, me)
        else:
            plans = [lower(part.call, part.size, part.index) for part in parts.values()]
            transfer.move(plans, ranks, None)

        def go_on() -> None:
            if is_sliced:
                finish()
            on_done()

        # A new stage has to last until all have mapped it, even if its process is about to exit.
        if is_sliced or any(part.stage and part.stage.is_new for part in parts.values()):
            self._after_meeting[work.call.op] = go_on
            self._send(wire.Arrived(order.transfer, len(parts), work.call.op))
        else:
            on_done()

    def all_have_arrived(self, op: int) -> None:
        self._after_meeting.pop(op)()

    def forget(self, op: int) -> None:
        self._after_meeting.pop(op, None)

    def release(self, comm: Comm) -> None:
        self._stages.pop(comm, None)

    def _stand_in(self, comm: Comm, process_id: int, part: wire.Part) -> Buffers:
        metas = part.call.inputs
        dtypes = [getattr(torch, meta.dtype) for meta in metas]
        if part.stage is None:
            inputs = list(map(transfer.over, map(bytearray, part.data or ()), dtypes))
        else:
            data = self._bytes_of(comm, process_id, part.stage)
            lengths = [
                numel(meta) * dtype.itemsize for meta, dtype in zip(metas, dtypes, strict=True)
            ]
            places = zip(_offsets(lengths), lengths, dtypes, strict=False)
            inputs = [data[start : start + length].view(dtype) for start, length, dtype in places]
        return Buffers(part.call.name, inputs, (), part.factor, is_here=False)

    def _bytes_of(self, comm: Comm, process_id: int, stage: wire.Stage) -> torch.Tensor:
        others, key = self._stages[comm].others, (process_id, stage.turn)
        if key not in others or others[key][0] != stage.token:
            with opened_file(stage.token, stage.pid, stage.file) as file:
                others[key] = stage.token, _mapped(file, stage.nbytes)
        return others[key][1]


def _is_worth_slicing(plan: Plan, ranks: int) -> bool:
    """The same on every rank of the call. An int32 one may have uint8 on some of them."""
    [primitive, *others] = plan.primitives
    if primitive.kind != "allreduce" or others or primitive.dtype == "int32":
        return False
    nbytes: int = primitive.numel * getattr(torch, primitive.dtype).itemsize
    return nbytes * (ranks - 1) > _SLICED_BYTES


def _slices(length: int, ranks: int) -> list[slice]:
    starts = [length * n // ranks // _VECTOR_ELEMENTS * _VECTOR_ELEMENTS for n in range(ranks)]
    return list(itertools.starmap(slice, itertools.pairwise([*starts, length])))


def _reduce_own_slice(
    plan: Plan, ranks: list[Buffers], staged: list[Buffers], me: int
) -> Callable[[], None]:
    """Into its stage, where no one else reads that slice. Returns what gathers all the slices."""
    result = ranks[me].read()
    parts = _slices(len(result), len(ranks))
    slices = [each.inputs[0][part] for each, part in zip(staged, parts, strict=True)]
    transfer.reduced(plan.primitives[0], ranks, part=parts[me], out=slices[me])

    def gather() -> None:
        with torch.inference_mode():
            torch._foreach_copy_([result[part] for part in parts], slices)

    return gather
