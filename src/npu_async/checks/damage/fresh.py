"""Follows which tensors a recovery has made from nothing, as a new model's weights are.

A missing stamp proves nothing, since many ways lose it. But weights that were drawn at random, and
since then written only from tensors that were also made from nothing, cannot have been restored.
"""

import enum
import weakref
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload

from npu_async.checks.damage import op_rules
from npu_async.checks.damage.marks import has_bytes
from npu_async.checks.damage.moves import Arguments
from npu_async.hccl.buffers import Buffers
from npu_async.hccl.lowering import Primitive


class Source(enum.IntEnum):
    """Says what a storage was made from. One that was made from several has the greatest."""

    CONSTANTS = 0  # which prove nothing, since native code often reads a file into zeros
    RANDOM = 1
    ANYTHING = 2


class FreshTensors:
    """Keeps the source of each storage, from a restart until the first step after it."""

    def __init__(self) -> None:
        self.is_active = False
        self.on_begin: Callable[[], None] = lambda: None
        self._sources = weakref.WeakKeyDictionary[UntypedStorage, Source]()
        self._exposed = weakref.WeakSet[UntypedStorage]()

    def begin(self) -> None:
        """Begin anew. What exists already may have come from anywhere."""
        self._sources.clear()
        self.is_active = True
        self.on_begin()

    def end(self) -> None:
        self.is_active = False
        self._sources.clear()

    def is_random(self, tensor: Tensor) -> bool:
        """Return whether the tensor was made from random numbers, and from nothing older."""
        return self._source_of(tensor) is Source.RANDOM

    def note_exposed(self, tensors: Iterable[Tensor]) -> None:
        """Note that the tensors may be written with no op, now or at any later time."""
        self._exposed.update(tensor.untyped_storage() for tensor in filter(has_bytes, tensors))

    def sent_by(self, buffers: Buffers) -> Source:
        """Return the source of a call's inputs."""
        return self._joined(buffers.inputs) if self.is_active else Source.ANYTHING

    def note_collective(
        self, buffers: Buffers, primitive: Primitive, group_rank: int, sent: Sequence[int]
    ) -> None:
        """Note what a collective writes. `sent` has what `sent_by` gave on each rank."""
        if primitive.kind != "broadcast":
            self.note_written(buffers.outputs or buffers.inputs, Source(max(sent)))
        elif primitive.root != group_rank:
            self.note_written(buffers.inputs, Source(sent[primitive.root or 0]))

    def note_written(self, tensors: Iterable[Tensor], source: Source) -> None:
        """Note a write. The rest of a storage that is written in part keeps its source."""
        if self.is_active:
            for tensor in filter(has_bytes, tensors):
                rest = Source.CONSTANTS if _fills_its_storage(tensor) else self._source_of(tensor)
                self._sources[tensor.untyped_storage()] = max(source, rest)

    def before_op(self, op: OpOverload, arguments: Arguments) -> Callable[[object], None] | None:
        """Note what an op writes in place. Return what to call with its results, if they're new."""
        rule = op_rules.rule_for(op) if self.is_active else None
        if rule is None:
            return None

        def source_for(target: str, position: int) -> Source:
            read = op_rules.sources_of(rule, arguments, target, position)
            if op.namespace == "aten" and torch.Tag.nondeterministic_seeded in op.tags:
                return max(Source.RANDOM, self._joined(read))
            # Another op that reads no tensor may read a file, or leave its result unwritten.
            is_constant = rule.row.overwrites or rule.row.op_name == "arange"
            return self._joined(read) if read or is_constant else Source.ANYTHING

        def note_all(target: str, value: object) -> None:
            for position, tensor in enumerate(op_rules.tensors_within(value)):
                self.note_written([tensor], source_for(target, position))

        for name in rule.writes:
            note_all(name, arguments[name])
        return None if rule.writes else lambda results: note_all("", results)

    def _joined(self, tensors: Iterable[Tensor]) -> Source:
        """Return the source of what is computed from the tensors. A number counts as a constant."""
        sources = (self._source_of(tensor) for tensor in tensors if not _is_a_number(tensor))
        return max(sources, default=Source.CONSTANTS)

    def _source_of(self, tensor: Tensor) -> Source:
        if not has_bytes(tensor) or tensor.untyped_storage() in self._exposed:
            return Source.ANYTHING
        return self._sources.get(tensor.untyped_storage(), Source.ANYTHING)


def _is_a_number(tensor: Tensor) -> bool:
    return tensor.numel() <= 1


def _fills_its_storage(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()
