"""What a rank tells of its state. Reading it needs no torch."""

from typing import Literal

from msgspec import Struct

from npu_async.events.checks import Damaged, PartKind

# "step" is just before an optimizer's step, and "stepped" just after it. In a program with no
# optimizer, "backward" stands for both. "restart" is before anything has been repaired. "inference"
# is before a step of a program that does not train, and tells only of damage.
Moment = Literal["inference", "forward", "step", "stepped", "backward", "saved", "restart", "end"]

# By shapes a part's "values" may be unknown. So an optimizer's step "counts" are read by themselves
# too, and so are the "stamps" that say which step has made its weights and its state.
Aspect = Literal["values", "counts", "stamps"]
Key = tuple[str, int, Aspect]


class Reading(Struct, array_like=True, frozen=True):
    """Describes one part of the state, such as an optimizer's tensors or a model's buffers."""

    kind: PartKind
    shapes: int  # a digest of them, by which the part is known in other processes too
    holder: int  # tells a model from its copies, within the process
    value: int | None  # a digest; None if the part is damaged
    label: str
    is_needed: bool  # or else it is a copy that the program only keeps
    aspect: Aspect = "values"
    unknown: int = 0  # how many of the part's tensors the digest says nothing of
    is_updated: bool = False  # one of those was last computed from itself, and so is no copy
    is_stamped: bool = False  # all of those are what a step has made, or copies of that
    bytes: int | None = None  # by shapes, a digest of its tensors' bytes with the stand-ins
    # By shapes, positions among an optimizer's weights: those that steps have changed and that
    # still have a stamp, and those that a recovery has drawn at random.
    trained: tuple[int, ...] = ()
    fresh: tuple[int, ...] = ()

    @property
    def key(self) -> Key:
        """Return what identifies the reading in every process and at every step."""
        return self.kind, self.shapes, self.aspect

    @property
    def part(self) -> tuple[str, int]:
        """Return what identifies the part, which all of its aspects share."""
        return self.kind, self.shapes


class Progress(Struct, array_like=True, frozen=True):
    """Says how far a process has come since its last restart."""

    collectives: dict[str, int]  # by group
    has_messages: bool
    seed: int  # of torch, which is the same after a restart only in a program that sets it


class Observation(Struct, array_like=True, frozen=True, tag=True):
    """Holds the readings that a rank has made at one moment."""

    moment: Moment
    t_ns: int
    readings: list[Reading]
    progress: Progress
    stepping: int | None = None  # the `shapes` of the optimizer that is about to step
    damaged: Damaged | None = None  # in the state, were the job to end now
