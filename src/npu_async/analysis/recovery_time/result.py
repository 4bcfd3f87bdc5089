"""The predicted times of a recovery, and what each part of them rests on."""

from collections import Counter
from typing import Literal, NamedTuple

# The job's own timers and waits; what a play predicts; what nobody has measured for this job; and
# what takes a time that is not known.
Basis = Literal["job", "predicted", "constant", "unknown"]


class StagePart(NamedTuple):
    """Names something that takes time."""

    basis: Basis
    what: str


Time = Counter[StagePart]  # in nanoseconds


class Stage(NamedTuple):
    """A stage of a recovery. It has no time if the job never reached it."""

    name: str
    time: Time | None  # since the fault, until the last rank has reached it


class RecoveryTime(NamedTuple):
    fault: str
    stages: tuple[Stage, ...]  # The first is the detection.
