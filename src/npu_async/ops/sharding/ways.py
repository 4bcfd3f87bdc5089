"""What a sharding rule is."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from torch.distributed.tensor import Placement, Replicate


class Way(NamedTuple):
    """One way in which the ranks along one dimension of a mesh can share a call of an op.

    The arguments that it does not name are replicated, and so are the results after its last.
    A list of tensors has one placement for all.
    """

    arguments: Mapping[str, Placement]
    results: Sequence[Placement]

    def of_argument(self, name: str) -> Placement:
        return self.arguments.get(name, Replicate())

    def of_result(self, index: int) -> Placement:
        return self.results[index] if index < len(self.results) else Replicate()


REPLICATED = Way({}, ())

# A rule takes a call's arguments by name, and gives its ways. Of those that need the least
# communication, the first is taken. It may read a tensor's shape, mesh and placements.
Rule = Callable[..., Iterable[Way]]


def alike(placement: Placement, names: str, results: int = 1) -> Way:
    """Return the way in which the named arguments and the first results have one placement."""
    return Way(dict.fromkeys(names.split(), placement), [placement] * results)
