"""What a process tells the rest of its job of damage. Reading it needs no torch."""

from msgspec import Struct

from npu_async.events.checks import Damaged, Way


class Carried(Struct, array_like=True):
    """Holds the marks of one tensor of a call."""

    edges: list[int]  # of its damaged elements, in the order that the call moves them
    way: Way


CallMarks = dict[int, Carried]  # by the tensor's position among the inputs and then the outputs


class DamageLeft(Struct, array_like=True, frozen=True, tag=True):
    """Names the files that damage has reached, and the source lines where it has left torch."""

    files: list[Damaged]
    unfollowed: list[str]
