"""Notes the collectives whose results on hardware may differ from the emulator's."""

from npu_async.device.allocator import Allocator
from npu_async.events.base import TensorMeta
from npu_async.events.derived import Notice
from npu_async.events.inputs import Collective
from npu_async.hccl.lowering import numel
from npu_async.runtime.process import Process

_MOVING_BYTES_AS_THEY_LIE = ("all_reduce", "all_reduce_coalesced", "broadcast", "reduce")


def note_gaps(process: Process, call: Collective, allocator: Allocator) -> None:
    """Log a notice for each thing in a collective that is not emulated, once in a process."""
    for tensor in (*call.inputs, *call.outputs):
        if tensor.format is not None and not _is_exact(call, tensor, allocator):
            text = (
                f"{call.name} uses a tensor in {tensor.format}, whose order of bytes is not "
                "emulated; hardware may scramble the values, or take memory for a copy"
            )
            _note_once(process, call, text)
        if tensor.block in process.sharing.received and call.name == "all_reduce":
            text = (
                "all_reduce uses a tensor that another process has shared; if that one passes it "
                "too, they race on hardware, and the result here has no meaning"
            )
            _note_once(process, call, text)


def _is_exact(call: Collective, tensor: TensorMeta, allocator: Allocator) -> bool:
    """Return whether a call moves a whole storage as it lies, so that its order does not matter."""
    if call.name not in _MOVING_BYTES_AS_THEY_LIE:
        return False
    held = allocator.allocation(tensor.block)
    return held is None or numel(tensor) * held.itemsize >= held.nbytes - held.padding


def _note_once(process: Process, call: Collective, text: str) -> None:
    if text not in process.noted_gaps:
        process.noted_gaps += (text,)
        process.log.emit(Notice(text), call)
