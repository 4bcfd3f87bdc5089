"""Checks that the real ranks of one kind make the same calls, as their played ones are taken to."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from npu_async.events import inputs
from npu_async.events.base import Event
from npu_async.settings.fold import Fold

# A group's ranks, counted from its first. Ranks of one kind have groups of the same pattern.
_Pattern = tuple[int, ...]
# These have other sizes on each rank if routing is uneven, without being any less alike.
_UNEVEN = ("all_to_all", "all_to_all_single")
_ALIKE_IN_OUTPUTS = ("all_gather", "scatter")


@dataclass(frozen=True)
class _Calls:
    """Sums up the collectives that a rank has made on the groups of one pattern."""

    group: tuple[int, ...] = field(compare=False)
    digest: int


@dataclass(frozen=True)
class Difference:
    """Says that two ranks of one kind have made other collectives on these groups of theirs."""

    model: int
    rank: int
    groups: tuple[tuple[int, ...], ...]


_Period = dict[_Pattern, _Calls]  # until an optimizer's step, or until the program's end


class Likeness:
    """Compares each real rank with the first of its kind, from one optimizer step to the next.

    A communicator finds a mismatch only among its real members, and two ranks may share no group.
    """

    def __init__(self, fold: Fold) -> None:
        self._fold = fold
        self._groups: dict[tuple[int, str | None], tuple[_Pattern, tuple[int, ...]]] = {}
        self._open: dict[int, _Period] = {rank: {} for rank in fold.real}
        self._closed: dict[int, list[_Period]] = {rank: [] for rank in fold.real}

    def see(self, event: Event) -> Iterator[Difference]:
        """Take a process's event, and yield the differences that it brings to light."""
        rank = event.rank
        if rank not in self._open or event.attempt:
            return
        match event:
            case inputs.NewGroup(ranks):
                pattern = tuple(member - ranks[0] for member in ranks)
                self._groups[rank, event.group] = pattern, ranks
            case inputs.Collective() if not event.peers and event.thread is None:
                pattern, group = self._groups[rank, event.group]
                before = self._open[rank].get(pattern, _Calls(group, 0))
                self._open[rank][pattern] = _Calls(group, hash((before.digest, _signature(event))))
            case inputs.LaunchCall(name=inputs.STEP) | inputs.ProgramEnd(error=None):
                self._closed[rank].append(self._open[rank])
                self._open[rank] = {}
                yield from self._compare(rank)

    def _compare(self, rank: int) -> Iterator[Difference]:
        """Compare a rank's latest period with that of each rank of its kind that has had it too."""
        number, model = len(self._closed[rank]) - 1, self._fold.kind_of(rank)
        alike = [other for other in self._fold.real if self._fold.kind_of(other) == model]
        for other in alike[1:] if rank == model else [rank]:
            if min(len(self._closed[model]), len(self._closed[other])) <= number:
                continue
            periods = self._closed[model][number], self._closed[other][number]
            groups = tuple(
                calls.group
                for own, theirs in (periods, periods[::-1])
                for pattern, calls in own.items()
                if theirs.get(pattern) != calls and len(pattern) > 1
            )
            if groups:
                yield Difference(model, other, groups)


def _signature(call: inputs.Collective) -> object:
    """Return what has to be the same in the calls of ranks that are alike.

    The sizes of integers are left out, since objects and lists of lengths differ with the data.
    """
    tensors = call.outputs if call.name.startswith(_ALIKE_IN_OUTPUTS) else call.inputs
    has_size = call.name not in _UNEVEN and not any(tensor.is_integer for tensor in tensors)
    sizes = tuple(tensor.shape for tensor in tensors) if has_size else ()
    return call.name, call.reduce_op, call.root, tensors[0].dtype if tensors else None, sizes
