"""The data plane for small tensors, whose bytes travel through the coordinator with the call."""

from npu_async.dropin.job import wire
from npu_async.hccl.plane import DataPlane, Transfer, buffers_of
from npu_async.hccl.work import Work


class InlinePlane(DataPlane[wire.Offer]):
    """Offers a copy of the inputs, and writes the results that `job/inline.py` has computed."""

    def offer(self, work: Work) -> wire.Inline:
        buffers = buffers_of(work)
        return wire.Inline(list(map(buffers.packed_bytes, range(len(buffers.inputs)))))

    def complete(self, transfer: Transfer[wire.Offer]) -> None:
        [work], [results] = transfer.sides, transfer.offers
        assert isinstance(work, Work)
        assert isinstance(results, wire.Results)
        for position, data in results.tensors.items():
            buffers_of(work).overwrite(position, data)
