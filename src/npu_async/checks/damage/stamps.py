"""Follows which optimizer step has made a tensor whose values are unknown.

With no bytes to fingerprint, this is what tells restored weights from fresh ones. A step stamps its
tensors' storages, copies pass the stamp on, and any other write removes it. A tensor with no stamp
may still be right, so here only the stamp of a wrong step counts against a program.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor, UntypedStorage
from torch._ops import OpOverload

from npu_async.checks.contents import Contents
from npu_async.checks.damage import moves, op_rules
from npu_async.checks.damage.marks import has_bytes
from npu_async.checks.damage.moves import Arguments
from npu_async.checks.damage.op_rules import Rule
from npu_async.hccl.buffers import Buffers
from npu_async.hccl.lowering import Primitive
from npu_async.ops.calls import tensors_of

# Stamps are positive. These take their place after any other write.
OVERWRITTEN = -1
UPDATED = -2  # by an op that also read it


class Stamps:
    """Keeps one stamp for each storage: that of the last write. Its tensors are in host memory."""

    def __init__(self, contents: Contents) -> None:
        self.is_active = False
        self.on_first_stamp: Callable[[], None] = lambda: None
        self._contents = contents
        self._has_stepped = False  # since the last restart
        self._stamps = weakref.WeakKeyDictionary[UntypedStorage, int]()
        # The host may have gone past a step that the device has yet to run.
        self._promised = weakref.WeakKeyDictionary[UntypedStorage, int]()

    def of(self, tensor: Tensor) -> int | None:
        """Return the tensor's stamp, if it has one."""
        last = self.last_write(tensor)
        return last if last > 0 else None

    def last_write(self, tensor: Tensor) -> int:
        """Return a stamp, `OVERWRITTEN` or `UPDATED`, or 0 if no write has been seen."""
        return self._stamps.get(tensor.untyped_storage(), 0) if has_bytes(tensor) else 0

    def promised_to(self, tensor: Tensor) -> int | None:
        """Return the stamp of the last step that was issued for the tensor, run or not."""
        return self._promised.get(tensor.untyped_storage())

    def promise(self, tensors: Iterable[Tensor], stamp: int) -> None:
        """Note that a step has been issued which will give the tensors this stamp."""
        self._has_stepped = True
        for tensor in tensors:
            self._promised[tensor.untyped_storage()] = stamp

    def restart(self) -> None:
        """Forget the steps that were issued, since a stop may have dropped them."""
        self._promised.clear()
        self._has_stepped = False

    def put(self, tensors: Iterable[Tensor], stamp: int) -> None:
        for tensor in tensors:
            self._stamps[tensor.untyped_storage()] = stamp
        if not self.is_active:
            self.is_active = True
            self.on_first_stamp()

    def note_written(self, tensors: Iterable[Tensor], how: int = OVERWRITTEN) -> None:
        """Note that the tensors now hold what no step is known to have made."""
        if self.is_active:
            for tensor in filter(has_bytes, tensors):
                storage = tensor.untyped_storage()
                if storage in self._stamps or not self._contents.is_known(tensor):
                    self._stamps[storage] = how

    def sent_by(self, buffers: Buffers) -> int:
        """Return the stamp of a call's inputs, or 0 if they have none or several."""
        return _agreed(map(self.last_write, buffers.inputs)) if self.is_active else 0

    def note_collective(
        self, buffers: Buffers, primitive: Primitive, group_rank: int, sent: Sequence[int]
    ) -> None:
        """Stamp what a collective writes. `sent` has what `sent_by` gave on each rank."""
        if primitive.kind == "broadcast":
            if primitive.root != group_rank:
                self.note_received(buffers.inputs, sent[primitive.root or 0])
        elif primitive.kind in ("allreduce", "reduce", "reduce_scatter"):
            self.note_written(buffers.outputs or buffers.inputs)
        else:
            self.note_received(buffers.outputs, _agreed(sent))

    def note_received(self, tensors: Sequence[Tensor], stamp: int) -> None:
        """Give tensors the stamp of their senders, but only during a recovery.

        Ranks that train at their own pace give the same stamp to different steps.
        """
        if stamp and not self._has_stepped:
            self.put(filter(has_bytes, tensors), stamp)
        else:
            self.note_written(tensors)

    def before_op(self, op: OpOverload, arguments: Arguments) -> Callable[[object], None] | None:
        """Stamp what an op writes in place. Return what to call with the results of a new copy."""
        rule = op_rules.rule_for(op) if self.is_active else None
        if rule is None:
            return None
        if rule.row.copies is None and rule.row.op_name not in moves.PLACINGS:
            for name in rule.writes:
                how = UPDATED if name in rule.reads else OVERWRITTEN
                self.note_written(tensors_of(arguments[name]), how)
            return None
        for name in rule.writes:
            self._pass_on(rule, arguments, name, arguments[name])
        if rule.writes:
            return None
        return lambda results: self._pass_on(rule, arguments, "", results)

    def _pass_on(self, rule: Rule, arguments: Arguments, target: str, copies: object) -> None:
        """Give each copy the stamp of its sources, if those that have one agree."""
        for position, copy in enumerate(op_rules.tensors_within(copies)):
            if not has_bytes(copy):
                continue
            sources = op_rules.sources_of(rule, arguments, target, position)
            self._promised.pop(copy.untyped_storage(), None)
            if stamp := _agreed(map(self.last_write, sources)):
                self.put([copy], stamp)
            elif target:
                self.note_written([copy])


def _agreed(writes: Iterable[int]) -> int:
    """Return the one stamp among these last writes, or 0 if there is none or there are several."""
    stamps = {write for write in writes if write > 0}
    return stamps.pop() if len(stamps) == 1 else 0
