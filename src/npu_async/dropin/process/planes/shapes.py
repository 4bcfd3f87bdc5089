"""The data plane of a job that runs by shapes. It moves only small tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_async.dropin.job import wire
from npu_async.dropin.native.load import native
from npu_async.dropin.process.planes.inline import InlinePlane
from npu_async.dropin.shapes.stand_ins import is_integer
from npu_async.dropin.shapes.storages import LIMITS, computing, is_too_large, mark, values_of
from npu_async.hccl.buffers import Buffers, dtype_of, tensor_over
from npu_async.hccl.lowering import Plan, numel
from npu_async.hccl.plane import DataPlane, RemoteWork, Transfer, buffers_of
from npu_async.hccl.transfer import flows, move
from npu_async.hccl.work import Work
from npu_async.ops.values import Values

_KNOWN = wire.InputState()


class ShapesPlane(DataPlane[wire.Offer]):
    """Sends all bytes through the coordinator, and with them what is known of their values."""

    def __init__(self) -> None:
        self._inline = InlinePlane()

    def offer(self, work: Work) -> wire.Inline | wire.PartlyKnown:
        buffers = buffers_of(work)
        is_too_much = not work.peers and buffers.nbytes >= LIMITS.integers
        states = [state_of_input(tensor, is_too_much) for tensor in buffers.inputs]
        is_plain = buffers.nbytes < LIMITS.floats and all(state == _KNOWN for state in states)
        is_read = is_plain or not _only_receives(work)
        with computing():
            inputs = [
                buffers.packed_bytes(position) if is_read and state.values != Values.ABSENT else b""
                for position, state in enumerate(states)
            ]
        return wire.Inline(inputs) if is_plain else wire.PartlyKnown(inputs, states)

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


def _only_receives(work: Work) -> bool:
    """Return whether it is a broadcast from another rank, so that no one reads its input."""
    primitives = () if work.peers else work.plan.primitives
    return any(part.kind == "broadcast" and part.root != work.group_rank for part in primitives)


def state_of_input(tensor: Tensor, is_too_much: bool) -> wire.InputState:
    """Return what is known of an input. One that is too large to send counts as absent."""
    values = values_of(tensor)
    if values is Values.ABSENT:
        return wire.InputState(values, is_zero=native.stands_for_zero(tensor))
    if is_too_much or is_too_large(tensor):
        return wire.InputState(Values.ABSENT, is_zero=is_integer(tensor.dtype))
    return wire.InputState(values, is_from_integers=native.is_from_integers(tensor))


def prepare_results(written: Sequence[Tensor], sources: Sequence[wire.InputState]) -> bool:
    """Give tensors the state that follows from their sources'. Return whether they get bytes."""
    values = max((source.values for source in sources), default=Values.KNOWN)
    is_from_integers = all(source.is_from_integers for source in sources)
    zeros = [source.is_zero for source in sources if source.values == Values.ABSENT]
    if zeros or any(native.is_large_tensor(tensor, is_from_integers) for tensor in written):
        for tensor in written:
            native.make_unknown(tensor, all(zeros) if zeros else is_integer(tensor.dtype))
        return False
    for tensor in written:
        native.note_written(tensor, values, is_from_integers)
    return True


def _as_offered(offer: wire.Offer) -> wire.PartlyKnown:
    if isinstance(offer, wire.Inline):
        return wire.PartlyKnown(offer.inputs, [_KNOWN] * len(offer.inputs))
    assert isinstance(offer, wire.PartlyKnown)
    return offer


def _complete_message(transfer: Transfer[wire.Offer]) -> None:
    assert transfer.message is not None
    (sent, received), receiver = transfer.message, transfer.sides[1]
    if not isinstance(receiver, Work):
        return
    offer, buffers = _as_offered(transfer.offers[0]), buffers_of(receiver)
    if prepare_results([buffers.tensor_at(received)], [offer.states[sent]]):
        with computing():
            buffers.overwrite(received, bytearray(offer.inputs[sent]))


def _complete_collective(transfer: Transfer[wire.Offer]) -> None:
    [(own, work)] = [pair for pair in enumerate(transfer.sides) if isinstance(pair[1], Work)]
    assert isinstance(work, Work)
    offers, buffers = transfer.offers, buffers_of(work)
    sources = _sources_of(work.plan, own, len(offers))
    distinct = {id(offers[source]): offers[source] for source in sources}  # Played ranks share one.
    states = [state for offer in distinct.values() for state in _as_offered(offer).states]
    if not sources or not prepare_results(buffers.outputs or buffers.inputs, states):
        return
    with computing():
        copies: dict[int, Buffers] = {}
        ranks = []
        for side, offer in zip(transfer.sides, offers, strict=True):
            if isinstance(side, RemoteWork) and id(offer) not in copies:
                copies[id(offer)] = _copy_of(side, _as_offered(offer))
            ranks.append(buffers if isinstance(side, Work) else copies[id(offer)])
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
