"""The memory that ProcessGroupHCCL takes from the allocator, or keeps from it, for one work."""

from collections.abc import Sequence
from typing import NamedTuple

from npu_async.device.allocator import Allocator
from npu_async.device.stream import Stream
from npu_async.events.base import TensorMeta
from npu_async.events.inputs import Collective
from npu_async.hccl.dtypes import HCCL_TYPES
from npu_async.hccl.lowering import Plan, numel
from npu_async.settings.environment import MemoryReuse, Settings

LABEL = "hccl"  # of the allocations that a work makes
_WIDENED = ("all_reduce", "all_reduce_coalesced", "reduce")
_WIDE_ITEMSIZE = HCCL_TYPES["int32"].itemsize


class Copies(NamedTuple):
    """The sizes in bytes of the tensors that a call makes, in their order."""

    flat: tuple[int, ...]  # on the current stream, and until the work is waited for
    widened: tuple[int, ...]  # on the work's stream, and only during the call


def copies_of(call: Collective, plan: Plan, group_size: int, settings: Settings) -> Copies | None:
    """Return the copies that a checked call makes of its tensors, if it makes any."""
    flat: list[int] = []
    widened: list[int] = []
    if call.name in _WIDENED:
        narrow = (tensor for tensor in call.inputs if tensor.dtype in ("bool", "uint8"))
        widened = [numel(tensor) * _WIDE_ITEMSIZE for tensor in narrow]
    elif call.name == "all_gather":
        flat = _gathered(call, plan.primitives[0].numel)
    elif call.name == "reduce_scatter":
        flat = [_nbytes(call.inputs)]
    elif call.name == "scatter" and settings.flattens_lists:
        share = _nbytes(call.outputs)
        # A rank that is not the root makes up a list, in order to flatten that.
        flat = [share] * (0 if call.inputs else group_size) + [share * group_size]
    elif call.name == "all_to_all" and settings.flattens_lists:
        flat = [_nbytes(call.inputs), _nbytes(call.outputs)]
    if not flat and not widened:
        return None
    return Copies(tuple(filter(None, flat)), tuple(filter(None, widened)))


def _gathered(call: Collective, padded_numel: int) -> list[int]:
    """Return the copies of an all-gather, which pads its tensors if their shapes are equal."""
    if not padded_numel:
        return [_nbytes(call.outputs)]
    share = padded_numel * _itemsize(call.inputs[0])
    unaligned = [tensor for tensor in (*call.inputs, *call.outputs) if numel(tensor) < padded_numel]
    return [share] * len(unaligned) + [share * len(call.outputs)]


def _itemsize(tensor: TensorMeta) -> int:
    """Return the size of an element. A type that HCCL lacks is refused later in any case."""
    known = HCCL_TYPES.get(tensor.dtype)
    return known.itemsize if known else 1


def _nbytes(tensors: Sequence[TensorMeta]) -> int:
    return sum(numel(tensor) * _itemsize(tensor) for tensor in tensors)


class WorkMemory:
    """Holds a work's flat buffers, and keeps its tensors' blocks from being reused too soon."""

    __slots__ = ("_allocator", "_erased", "_flat", "_is_thorough", "_stashed", "_stream")

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._flat: list[int] = []
        self._stashed: Sequence[int] = ()
        self._erased: Sequence[int] = ()  # whose records a wait takes back
        self._is_thorough = False  # then also those of blocks that have been freed
        self._stream: Stream | None = None

    @property
    def holds_blocks(self) -> bool:
        """Whether any block stays allocated until `release`."""
        return bool(self._flat or self._stashed)

    def take_flat_buffers(self, copies: Copies, current: Stream) -> None:
        """Allocate the flat buffers, or raise if the device is out of memory."""
        for nbytes in copies.flat:
            self._flat.append(self._allocator.allocate_for_library(nbytes, current.id, LABEL))

    def widen(self, copies: Copies, stream: Stream) -> None:
        """Allocate and free the int32 copies, or raise if the device is out of memory."""
        made = []
        try:
            for nbytes in copies.widened:
                made.append(self._allocator.allocate_for_library(nbytes, stream.id, LABEL))
        finally:
            for block in made:
                self._allocator.free(block)

    def protect(self, call: Collective, stream: Stream, reuse: MemoryReuse) -> None:
        """Record the call's tensors on the work's stream, or keep them alive, as `reuse` says."""
        allocator = self._allocator
        inputs = [tensor.block for tensor in call.inputs if tensor.block]
        outputs = [tensor.block for tensor in call.outputs if tensor.block]
        is_message = call.name in ("send", "recv")
        if reuse is MemoryReuse.STASH and not is_message:
            self._stashed = inputs + outputs
            allocator.stash(self._stashed)
            return
        blocks = inputs + outputs + self._flat
        for block in blocks:
            allocator.record_stream(block, stream)
        self._stream, self._is_thorough = stream, reuse is MemoryReuse.ERASE_FREED_INPUTS
        if reuse is not MemoryReuse.RECORD:
            self._erased = inputs if self._is_thorough and not call.peers else blocks

    def after_wait(self) -> None:
        """Take back the records, since the waiting stream is now behind the work, and release."""
        erased, self._erased = self._erased, ()
        for block in erased:
            assert self._stream is not None
            self._allocator.erase_stream(block, self._stream, even_if_freed=self._is_thorough)
        self.release()

    def release(self) -> None:
        """Free the flat buffers and let go of the stashed tensors, unless that has been done."""
        if self._stashed:
            self._allocator.unstash(self._stashed)
            self._stashed = ()
        while self._flat:
            self._allocator.free(self._flat.pop())
