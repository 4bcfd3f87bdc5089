"""Passes the marks of damage on through ops and collectives, and clears them on an overwrite."""

import contextlib
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from npu_async.checks.contents import Contents
from npu_async.checks.damage import op_rules, ways
from npu_async.checks.damage.fresh import FreshTensors
from npu_async.checks.damage.marks import Marked, Marks, has_bytes, memory_of, span_of
from npu_async.checks.damage.messages import CallMarks, Carried
from npu_async.checks.damage.moves import Arguments
from npu_async.checks.damage.op_rules import Effect
from npu_async.checks.damage.ranges import NOTHING, Ranges
from npu_async.checks.damage.stamps import Stamps
from npu_async.events.checks import Hop, Way
from npu_async.hccl.buffers import Buffers
from npu_async.ops.calls import tensors_of
from npu_async.ops.launch_key import without_rules

# A nameless tensor that has held damage for so many steps running is state, and no leftover.
_STEPS_OF_STATE = 3


class Site(NamedTuple):
    """Says where an op writes its results."""

    rank: int | None  # None if it is the rank that the damage is already on
    is_on_host: bool


class DamageFlow:
    """Keeps the marks of all the ranks that share a process. Any thread may call it.

    Its tensors are in host memory: a script's device tensors come as aliases of their bytes.
    """

    def __init__(self, contents: Contents | None = None) -> None:
        self.contents = contents or Contents()
        self.marks = Marks(self._note_freed, self.contents)
        self.stamps = Stamps(self.contents)
        self.fresh = FreshTensors()
        self.on_first_mark: list[Callable[[], None]] = []
        self.step = 0
        # A program's state often dies with its main function, so what is freed counts for a while:
        # by rank until its next op, or if it has lasted over steps until the next step.
        self._just_freed: defaultdict[int, list[Marked]] = defaultdict(list)
        self._freed_in_step: list[Marked] = []
        self._lock = threading.RLock()
        self._thread = threading.local()

    @property
    def is_active(self) -> bool:
        """Return whether there is any damage, also in a freed tensor that still counts."""
        return bool(self.marks.by_storage or self._just_freed or self._freed_in_step)

    @property
    def is_paused(self) -> bool:
        return bool(vars(self._thread).get("is_paused"))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Take this thread's ops for the emulator's own meanwhile, and hold the marks still."""
        was_paused, self._thread.is_paused = self.is_paused, True
        try:
            with self._lock, _without_the_programs_modes(), self.contents.computing():
                yield
        finally:
            self._thread.is_paused = was_paused

    def after_fork(self) -> None:
        """Make a new lock, since the thread that may have held the old one is not in the child."""
        self._lock = threading.RLock()

    def strike(self, damaged: Tensor, fault: Hop, is_shared: bool) -> None:
        """Mark the bytes that a fault has hit."""
        with self.paused():
            elements = Ranges.between(0, damaged.numel())
            if marked := self.put(damaged, elements, (fault,), is_exposed=is_shared):
                marked.step, marked.name = self.step, fault.tensor

    def put(self, tensor: Tensor, elements: Ranges, way: Way, is_exposed: bool) -> Marked | None:
        """Mark just these elements. Exposed memory may change with no op."""
        marked = self.marks.write(tensor, elements, way)
        if marked is not None and is_exposed:
            self.marks.expose(marked, tensor)
        while marked is not None and self.on_first_mark:
            self.on_first_mark.pop()()
        return marked

    def before_op(
        self, op: OpOverload, arguments: Arguments, site: Site
    ) -> Callable[[object], None] | None:
        """Return what to call with the op's results, or None if it touches no damage."""
        rule = op_rules.rule_for(op)
        if rule is None or self.is_paused:
            return None
        if site.rank is not None and not site.is_on_host:
            self._just_freed.pop(site.rank, None)
        stamp_results = _both(
            self.stamps.before_op(op, arguments), self.fresh.before_op(op, arguments)
        )
        if not self.marks.by_storage:
            return stamp_results
        tensors = [tensor for value in arguments.values() for tensor in tensors_of(value)]
        if not any(map(self.marks.find, tensors)):
            return stamp_results
        with self.paused():
            before = {id(tensor): self.marks.read(tensor) for tensor in tensors}
            updated = set(op_rules.written_by(rule, arguments)) & set(rule.reads)
            checksums = {
                id(tensor): self._checksum(tensor)
                for name in updated
                for tensor in tensors_of(arguments[name])
                if has_bytes(tensor) and not before[id(tensor)].is_all_of(tensor.numel())
            }

        def marks_before(tensor: Tensor) -> Ranges:
            return before.get(id(tensor), NOTHING)

        def after_op(results: object) -> None:
            if stamp_results is not None:
                stamp_results(results)
            with self.paused(), torch.no_grad():
                hop = op.overloadpacket.__name__.removeprefix("_foreach_")
                call = op_rules.OpCall(op, rule, arguments, marks_before, self.contents)
                for effect in list(op_rules.effects_of(call, results)):
                    former = checksums.get(id(effect.result))
                    if former is not None and former == self._checksum(effect.result):
                        # The op changed nothing, as when a step has a learning rate of zero.
                        effect = effect._replace(
                            elements=effect.elements & marks_before(effect.result)
                        )
                    self._apply(effect, hop, site)

        return after_op

    def carried_by(self, buffers: Buffers) -> CallMarks:
        """Return the marks of a call's tensors."""
        found: CallMarks = {}
        if self.marks.by_storage:
            with self.paused():
                for position, tensor in enumerate(buffers.as_moved()):
                    if (marked := self.marks.find(tensor)) and (part := self.marks.read(tensor)):
                        found[position] = Carried(part.edges.tolist(), marked.way)
        return found

    def deliver(self, buffers: Buffers, marks: CallMarks, rank: int) -> None:
        """Give a call's tensors the marks that its transfer leaves them with."""
        with self.paused():
            tensors, hop = buffers.as_moved(), Hop(rank, buffers.call, is_a_move=True)
            for position, carried in marks.items():
                tensor, way = tensors[position], ways.continued(carried.way, hop)
                own = self.marks.find(tensor)
                if own is not None:
                    own.last_seen = None
                    is_an_input = position < len(buffers.inputs)
                    if is_an_input and self._keeps_its_way(own, tensor, carried, buffers):
                        way = own.way
                if marked := self.put(tensor, Ranges.of(carried.edges), way, is_exposed=False):
                    marked.is_in_use, marked.elements = True, tensor.numel()

    def way_to(self, tensor: Tensor) -> Way | None:
        """Return how damage came into the tensor, or None if it has none."""
        with self.paused():
            marked = self.marks.find(tensor)
            return marked.way if marked is not None and self.marks.read(tensor) else None

    def name(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Give damaged tensors the names that the program has for them."""
        with self.paused():
            for name, tensor in tensors:
                if marked := self.marks.find(tensor):
                    marked.name = name  # also of a flat buffer whose damage lies beside the tensor
                    if marked.way[-1].tensor is None and self.marks.read(tensor):
                        marked.way = ways.ending_in(marked.way, name)

    def begin_step(self, step: int) -> None:
        """Note that the job has reached a step, and forget what was freed in the last."""
        if step > self.step:
            self.step, self._freed_in_step = step, []

    def restart(self, rank: int) -> None:
        """Count none of a rank's damaged tensors as in use, until an op touches it again."""
        for marked in self._of_rank(rank):
            marked.is_in_use = False

    def nameless_state(self, rank: int, has_a_model: bool) -> list[Way]:
        """Return the ways to damaged state that is in no module or optimizer, as an EMA may be."""
        is_state = self._outlasts_steps if has_a_model else _is_kept
        nameless = (marked for marked in self._of_rank(rank) if marked.name is None)
        return [marked.way for marked in nameless if marked.bytes and is_state(marked)]

    def _checksum(self, tensor: Tensor) -> int | None:
        """Return a checksum of the bytes that the tensor spans, or None if they tell nothing."""
        if not self.contents.is_known(tensor):
            return None
        start, end = span_of(tensor)
        return zlib.crc32(memory_of(tensor)[start:end].data)

    def _of_rank(self, rank: int) -> list[Marked]:
        """Return a rank's damaged storages, with the freed ones that still count."""
        everything = (*self.marks.by_storage.values(), *self._freed_in_step)
        own = [marked for marked in everything if marked.way[-1].rank == rank]
        return own + self._just_freed.get(rank, [])

    def _note_freed(self, marked: Marked) -> None:
        """Keep a freed storage's marks for a while, if it may have been state."""
        marked.last_seen = None
        if self._outlasts_steps(marked):
            self._freed_in_step.append(marked)
        elif _is_kept(marked):
            self._just_freed[marked.way[-1].rank].append(marked)

    def _outlasts_steps(self, marked: Marked) -> bool:
        """Return whether it carries damage from step to step, and is no scalar statistic."""
        is_carried = marked.steps_carried >= _STEPS_OF_STATE and marked.step >= self.step - 1
        return marked.elements > 1 and (is_carried or marked.is_accumulated)

    def _keeps_its_way(
        self, own: Marked, tensor: Tensor, carried: Carried, buffers: Buffers
    ) -> bool:
        """Return whether a call only read an input, or is a hop of its damage's way already."""
        if any(hop.op == buffers.call and hop.rank == own.way[-1].rank for hop in own.way):
            return True
        is_the_same = self.marks.read(tensor).edges.tolist() == carried.edges
        return is_the_same and not buffers.call.startswith("all_reduce")

    def _apply(self, effect: Effect, op: str, site: Site) -> None:
        """Mark or clear one result of an op, and extend the way that its damage took."""
        own = self.marks.find(effect.result)
        sources = list(filter(None, map(self.marks.find, effect.sources)))
        for source in sources:
            source.is_in_use = True
        if not effect.elements or not sources:
            self.put(effect.result, NOTHING, (), is_exposed=False)
            return
        is_update = own is not None and own in sources
        way = own.way if own and is_update else ways.shortest(source.way for source in sources)
        if not is_update:
            rank = way[-1].rank if site.rank is None else site.rank
            is_a_move = site.is_on_host != way[-1].is_on_host
            way = ways.continued(way, Hop(rank, op, None, site.is_on_host, is_a_move))
        steps_carried = max(map(self._steps_carried_on, sources))
        if marked := self.put(effect.result, effect.elements, way, is_exposed=site.is_on_host):
            marked.is_accumulated |= is_update and marked.step < self.step
            marked.step, marked.steps_carried = self.step, steps_carried
            marked.is_in_use, marked.elements = True, effect.result.numel()

    def _steps_carried_on(self, source: Marked) -> int:
        """Return for how many steps running nameless tensors have carried this damage."""
        if source.name is not None or source.elements == 1 or source.step < self.step - 1:
            return 0
        return source.steps_carried + self.step - source.step


@contextlib.contextmanager
def _without_the_programs_modes() -> Iterator[None]:
    """Turn the program's modes and transforms off, so that none meets the emulator's ops."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        without_rules(),
    ):
        yield


def _both(
    first: Callable[[object], None] | None, second: Callable[[object], None] | None
) -> Callable[[object], None] | None:
    """Return a function that gives an op's results to each of these that there is."""
    if first is None or second is None:
        return first or second

    def call_both(results: object) -> None:
        first(results)
        second(results)

    return call_both


def _is_kept(marked: Marked) -> bool:
    """Return whether it is a device tensor in use, which may be state where there is no model."""
    return marked.is_in_use and not marked.way[-1].is_on_host
