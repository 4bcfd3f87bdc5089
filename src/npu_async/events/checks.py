"""What the checks of a job's state have found, as the log holds it."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from npu_async.errors import InputError
from npu_async.events.base import Event

PartKind = Literal["weights", "buffers", "optimizer", "lr", "schedule", "scaler", "random"]
_OPTIONAL_CHECKS = ("optimizer", "lr", "buffers", "scaler", "damage")


def check_of(kind: PartKind) -> str:
    """Return the name by which a job leaves that part unchecked."""
    return "lr" if kind == "schedule" else kind


def known_checks(names: Iterable[str]) -> tuple[str, ...]:
    """Return the names of the checks that a job turns off, and refuse unknown ones.

    A single text has commas between the names.
    """
    checks = tuple(dict.fromkeys(names.split(",") if isinstance(names, str) else names))
    if unknown := [name for name in checks if name not in _OPTIONAL_CHECKS]:
        choices = ", ".join(_OPTIONAL_CHECKS)
        raise InputError(f"{unknown[0]!r} cannot be left unchecked; choose from {choices}")
    return checks


class Hop(Struct, frozen=True, omit_defaults=True):
    """One step on the way that damage took. A way's first hop is the fault itself."""

    rank: int
    op: str
    tensor: str | None = None  # the program's name for what the op wrote
    is_on_host: bool = False
    is_a_move: bool = False  # between ranks, or between host and device


Way = tuple[Hop, ...]


class Damaged(Struct, frozen=True, omit_defaults=True):
    """Damage that is in a rank's state, or in a file that the rank has written."""

    rank: int
    t_ns: int
    tensor: str | None
    way: Way
    others: int = 0  # how many more tensors have it
    file: str | None = None
    source: str | None = None
    is_compared: bool = False  # a comparison with a fault-free run covers the tensor
    is_by_shapes: bool = False  # it was only a mark, which the program could not see


class Lost(Struct, frozen=True, omit_defaults=True):
    """A part of the state that a rank went on with, which was not that of the step it resumed."""

    kind: PartKind
    label: str
    is_from_step: int | None = None  # None if the job never had its value
    is_from_rank: int | None = None  # if only another rank had it
    is_excused: bool = False  # it is reported, and fails only a comparison


class Resume(Struct, frozen=True, omit_defaults=True):
    """A rank went on training after a restart or a rollback."""

    rank: int
    t_ns: int
    step: int | None  # how many steps its state had behind it; None if that is not known
    lost: tuple[Lost, ...] = ()
    unknown: tuple[str, ...] = ()  # the labels of parts that could not be judged
    apart_from: tuple[int, ...] = ()  # ranks that resumed from another point of the job
    recovery: int = 0  # the same for the ranks that recovered together
    # The labels of the parts whose values were unknown: those that were copied from tensors which
    # that step had made, and the others.
    traced: tuple[str, ...] = ()
    untraced: tuple[str, ...] = ()


class Checks(Struct, frozen=True, omit_defaults=True):
    """The outcome of the checks in a job that had faults."""

    ranks: int  # how many had a final state to check
    damaged: tuple[Damaged, ...] = ()
    resumes: tuple[Resume, ...] = ()  # those that the final state descends from
    unfollowed: tuple[str, ...] = ()  # source lines where damage left torch
    unchecked: tuple[str, ...] = ()  # what the job has said that it loses on purpose


class Compared(Event, tag="run.compared"):
    """The final state was compared with a fault-free run's. It follows `run.end`."""

    differences: tuple[str, ...]
    included: tuple[str, ...] = ()  # what was compared beside the modules and optimizers
    left_out: tuple[str, ...] = ()  # the program's other device tensors
    unread: tuple[str, ...] = ()  # the parts whose values were unknown, in a run by shapes
    downloads: int = 0  # how many were compared, in a job that does not train
    has_no_state: bool = False  # No process of the fault-free run told of its final state.
