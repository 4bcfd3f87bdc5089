"""The coordinator's half of the inline data plane: it computes what small transfers give.

That spares each rank the inputs of all the others.
"""

from collections.abc import Sequence

from npu_async.dropin.job import wire
from npu_async.hccl import transfer
from npu_async.hccl.buffers import Buffers, dtype_of, tensor_over
from npu_async.hccl.lowering import Plan, numel
from npu_async.hccl.work_update import Positions


def inline_results(
    sides: Sequence[wire.Joining], plans: Sequence[Plan], message: Positions | None
) -> dict[int, wire.Results] | None:
    """Return the results by the index of their side, or None if an input has not come inline."""
    if message is not None:
        sent = sides[0].offer
        if not isinstance(sent, wire.Inline):
            return None
        return {1: wire.Results({message.received: bytearray(sent.inputs[message.sent])})}
    offers = [side.offer for side in sides if isinstance(side.offer, wire.Inline)]
    if len(offers) < len(sides):
        return None
    copies = [_Copy(side.part, offer) for side, offer in zip(sides, offers, strict=True)]
    transfer.move(plans, [copy.buffers for copy in copies], None)
    return {index: copy.changes() for index, copy in enumerate(copies)}


class _Copy:
    """Holds a copy of one rank's inputs, and blank memory for its outputs."""

    def __init__(self, part: wire.Part, offer: wire.Inline) -> None:
        call = part.call
        self._inputs = offer.inputs
        self._memory = list(map(bytearray, offer.inputs))
        self._memory += [bytearray(numel(meta) * dtype_of(meta).itemsize) for meta in call.outputs]
        dtypes = map(dtype_of, (*call.inputs, *call.outputs))
        tensors = list(map(tensor_over, self._memory, dtypes))
        count = len(call.inputs)
        self.buffers = Buffers(call.name, tensors[:count], tensors[count:], part.factor)

    def changes(self) -> wire.Results:
        """Return the outputs, and those inputs that the arithmetic has changed."""
        tensors = dict(enumerate(self._memory))
        for position, offered in enumerate(self._inputs):
            if tensors[position] == offered:
                del tensors[position]
        return wire.Results(tensors)
