"""Tells from a rank's collectives which ranks share its batch, and which sum its gradients."""

import math
from collections import Counter

from npu_async.events.base import TensorMeta
from npu_async.events.inputs import Collective
from npu_async.events.training import GradientSum, Ranks
from npu_async.runtime.stepping.batches import Entry

_SUMS = ("all_reduce", "reduce")  # The second is also how a reduce-scatter's name begins.
_MOST_STATISTICS = 1 << 14  # elements in one dimension, as of a norm's means or a router's counts


class TrafficWatch:
    """Is told of each call on a group of several ranks, with the part of the step that made it."""

    def __init__(self) -> None:
        self.shared_by: Ranks = ()  # the first group to sum partial results for this rank's batch
        self.split_over: Ranks = ()  # the first to sum any activations, also on a later stage
        self.stage_peers: set[int] = set()
        self.gathered: Counter[Ranks] = Counter()  # elements of floats, after a step
        self._exchanges: set[Ranks] = set()
        self._received: set[int | None] = set()  # the blocks of messages between passes
        self._summed_rows: set[tuple[Ranks, int]] = set()  # of activations
        self._gradients: Counter[tuple[Ranks, bool]] = Counter()

    @property
    def exchanges_activations(self) -> bool:
        """Whether activations travel in a group that is not known to split the model's layers."""
        return bool(self._exchanges - {self.shared_by})

    def gradient_sums(self) -> tuple[GradientSum, ...]:
        return tuple(
            GradientSum(ranks, elements, is_scattered)
            for (ranks, is_scattered), elements in self._gradients.items()
        )

    def has_received(self, block: int | None) -> bool:
        return block is not None and block in self._received

    def begin_backward(self) -> None:
        """Forget the earlier sums, since a job may reduce all gradients for each micro-batch."""
        self._gradients.clear()

    def note_stage_message(self, call: Collective, ranks: Ranks) -> None:
        """Note a send or a receive outside any module, as between a pipeline's stages."""
        self.stage_peers.update(ranks[peer] for peer in call.peers)
        self._received.update(tensor.block for tensor in call.outputs)

    def note_in_forward(
        self, call: Collective, ranks: Ranks, entry: Entry | None, has_activations: bool
    ) -> None:
        """Note a call of a forward pass. Without `has_activations`, a gather is one of weights."""
        tensors = [tensor for tensor in _floats(call) if not _is_statistics(tensor)]
        if not tensors or (
            call.name.startswith(("all_gather", "broadcast")) and not has_activations
        ):
            return
        self._exchanges.add(ranks)
        if call.name.startswith(_SUMS):
            self.split_over = self.split_over or ranks
            self._summed_rows.add((ranks, _rows(tensors[0])))
            if entry is not None and _is_for_whole_batch(tensors[0], entry):
                self.shared_by = self.shared_by or ranks

    def note_in_backward(self, call: Collective, ranks: Ranks, entry: Entry | None) -> None:
        """Note a call of a backward pass, which may sum the gradients of activations too."""
        if not call.name.startswith(_SUMS) or not (tensors := _floats(call)):
            return
        shape = tensors[0].shape
        if len(shape) > 1 and (ranks, _rows(tensors[0])) in self._summed_rows:
            return
        is_as_embedded = entry is not None and entry.tokens and shape[-1:] == (entry.width,)
        if entry is not None and is_as_embedded and sorted(shape[:-1]) == sorted(entry.indices):
            self.shared_by = self.shared_by or ranks
            self.split_over = self.split_over or ranks
        else:
            self._note_gradients(call, ranks)

    def note_between_passes(self, call: Collective, ranks: Ranks, has_stepped: bool) -> None:
        """Note a call that comes after a backward pass, and before the next forward pass."""
        if call.name.startswith(_SUMS):
            self._note_gradients(call, ranks)
        elif has_stepped and call.name.startswith(("all_gather", "broadcast")):
            self.gathered[ranks] += _elements(call.outputs or call.inputs)

    def _note_gradients(self, call: Collective, ranks: Ranks) -> None:
        if elements := _elements(call.inputs):
            self._gradients[ranks, call.name.startswith("reduce_scatter")] += elements


def _floats(call: Collective) -> list[TensorMeta]:
    return [tensor for tensor in call.inputs or call.outputs if not tensor.is_integer]


def _elements(tensors: tuple[TensorMeta, ...]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors if not tensor.is_integer)


def _rows(tensor: TensorMeta) -> int:
    return math.prod(tensor.shape[:-1])


def _is_statistics(tensor: TensorMeta) -> bool:
    longer = [length for length in tensor.shape if length > 1]
    return len(tensor.shape) < 3 and len(longer) < 2 and math.prod(longer) <= _MOST_STATISTICS


def _is_for_whole_batch(summed: TensorMeta, entry: Entry) -> bool:
    """Return whether a summed tensor has a row for each token or sample of this rank, and no more.

    Ranks that have gathered each other's tokens, as for experts, sum more rows than their own.
    """
    if not entry.tokens:
        return len(summed.shape) > 1 and summed.shape[0] == entry.samples
    if len(summed.shape) == 1:
        return summed.shape[0] == entry.tokens * entry.width
    return _rows(summed) == entry.tokens and summed.shape[-1] >= entry.width
