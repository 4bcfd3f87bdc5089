"""The data plane of a job that runs by shapes. It moves only small tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_async.dropin.job import wire
from npu_async.dropin.native.load import native
from npu_async.dropin.process.planes.inline import InlinePlane
from npu_async.dropin.shapes.storages import computing, is_large, mark, values_of
from npu_async.hccl.buffers import Buffers, dtype_of, tensor_over
from npu_async.hccl.lowering import Plan, numel
from npu_async.hccl.plane import DataPlane, RemoteWork, Transfer, buffers_of
from npu_async.hccl.transfer import flows, move
from npu_async.hccl.work import Work
from npu_async.ops.values import Values


class ShapesPlane(DataPlane[wire.Offer]):
    """Sends all bytes through the coordinator, and with them what is known of their values."""

    def __init__(self) -> None:
        self._inline = InlinePlane()

    def offer(self, work: Work) -> wire.Inline | wire.PartlyKnown:
        buffers = buffers_of(work)
        values = _values_of_inputs(buffers, is_a_batch=bool(work.peers))
        with computing():
            inputs = [
                b"" if known is Values.ABSENT else buffers.packed_bytes(position)
                for position, known in enumerate(values)
            ]
        if any(values) or any(map(values_of, buffers.outputs)):
            return wire.PartlyKnown(inputs, list(values))
        return wire.Inline(inputs)

    def complete(self, transfer: Transfer[wire.Offer]) -> None:
        if isinstance(transfer.offers[0], wire.Results):
            return self._complete_inline(transfer)
        if transfer.message is not None:
            return _complete_message(transfer)
        return _complete_collective(transfer)

    def _complete_inline(self, transfer: Transfer[wire.Offer]) -> None:
        [work], [results] = transfer.sides, transfer.offers
        assert isinstance(work, Work)
        assert isinstance(results, wire.Results)
        for position in results.tensors:
            mark(buffers_of(work).tensor_at(position), Values.KNOWN)
        with computing():
            self._inline.complete(transfer)


def _values_of_inputs(buffers: Buffers, is_a_batch: bool) -> list[Values]:
    """Return what is known of each input. One that is too large to send counts as absent."""
    if not is_a_batch and (_are_large(buffers.inputs) or _are_large(buffers.outputs)):
        return [Values.ABSENT] * len(buffers.inputs)
    return [Values.ABSENT if _are_large([item]) else values_of(item) for item in buffers.inputs]


def _are_large(tensors: Sequence[Tensor]) -> bool:
    return bool(tensors) and is_large(sum(tensor.nbytes for tensor in tensors), tensors[0].dtype)


def _as_offered(offer: wire.Offer) -> wire.PartlyKnown:
    if isinstance(offer, wire.Inline):
        return wire.PartlyKnown(offer.inputs, [Values.KNOWN] * len(offer.inputs))
    assert isinstance(offer, wire.PartlyKnown)
    return offer


def _complete_message(transfer: Transfer[wire.Offer]) -> None:
    assert transfer.message is not None
    (sent, received), receiver = transfer.message, transfer.sides[1]
    if not isinstance(receiver, Work):
        return
    offer, buffers = _as_offered(transfer.offers[0]), buffers_of(receiver)
    values = Values(offer.values[sent])
    if values is Values.ABSENT:
        native.make_unknown(buffers.tensor_at(received))
        return
    mark(buffers.tensor_at(received), values)
    with computing():
        buffers.overwrite(received, bytearray(offer.inputs[sent]))


def _complete_collective(transfer: Transfer[wire.Offer]) -> None:
    [(own, work)] = [pair for pair in enumerate(transfer.sides) if isinstance(pair[1], Work)]
    assert isinstance(work, Work)
    offers, buffers = list(map(_as_offered, transfer.offers)), buffers_of(work)
    sources = _sources_of(work.plan, own, len(offers))
    if not sources:
        return
    values = Values(max((known for rank in sources for known in offers[rank].values), default=0))
    written = buffers.outputs or buffers.inputs
    if values is Values.ABSENT or _are_large(written):
        for tensor in written:
            native.make_unknown(tensor)
        return
    for tensor in written:
        mark(tensor, values)
    with computing():
        ranks = [
            buffers if isinstance(side, Work) else _copy_of(side, offer)
            for side, offer in zip(transfer.sides, offers, strict=True)
        ]
        move(transfer.plans(), ranks, None)


def _sources_of(plan: Plan, own: int, ranks: int) -> list[int]:
    """Return the ranks from whose inputs this one's results come, or none if it gets no results."""
    primitive = plan.primitives[0]
    others = [source for source in range(ranks) if flows(primitive, source, own)]
    if primitive.kind == "broadcast" or (primitive.kind == "scatter" and others):
        return others
    gets_nothing = primitive.kind in ("reduce", "gather") and own != (primitive.root or 0)
    return [] if gets_nothing else [own, *others]


def _copy_of(side: RemoteWork, offer: wire.PartlyKnown) -> Buffers:
    """Return another rank's inputs. One that it has not sent bears on no result here."""
    inputs = [
        tensor_over(bytearray(data), dtype_of(meta))
        if data
        else torch.empty(numel(meta), dtype=dtype_of(meta))
        for meta, data in zip(side.call.inputs, offer.inputs, strict=True)
    ]
    return side.stand_in(inputs)
