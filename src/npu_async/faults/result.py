"""A run's final state as digests, and how it differs from a fault-free run's."""

from msgspec import Struct

from npu_async.faults import digest

VERSION = "v2-"
VERSIONS = (digest.VERSION, VERSION)
_AFTER_PLACE = "="
_BY_SHAPES = VERSION + "shapes."


def placed(place: int, value: str) -> str:
    """Return the digest of a part that is compared only where both runs have one in that place.

    Such a part is in no module or optimizer, and a run that resumed late may never have made it.
    """
    return f"{place:08x}{_AFTER_PLACE}{value}"


def _place_of(whole: str) -> str | None:
    place, separator, _ = whole.partition(_AFTER_PLACE)
    return place if separator else None


def _digests_in(expected: str) -> set[str]:
    return set(expected.removeprefix(_BY_SHAPES).removeprefix(VERSION).split("."))


class FinalPart(Struct, array_like=True, frozen=True):
    """The digest of one part of a rank's final state, such as its optimizer's."""

    rank: int | None
    digest: str
    label: str
    is_needed: bool  # or else another run may well end without it, as with a spare copy
    # For a module's or an optimizer's tensors in a run by shapes, how many have unknown values.
    unknown: int | None = None
    role: str | None = None


class Opening(Struct, array_like=True, frozen=True):
    """A digest of a rank's weights at one of its first steps."""

    rank: int
    step: int  # tells the rank's openings apart
    t_ns: int
    digest: int
    role: str | None = None

    @property
    def place(self) -> tuple[str | None, int, int]:
        """What it has in common with the same opening of another run."""
        return self.role, self.rank, self.step


class Result(Struct, frozen=True):
    """What a run ended with, for comparing it with another."""

    parts: tuple[FinalPart, ...] = ()
    first_version: str | None = None  # what a scenario file of version 1 expects
    openings: tuple[Opening, ...] = ()
    error: str | None = None  # the exception that ended a program which had no coordinator

    @property
    def expected(self) -> str | None:
        """What a run with faults has to end with, in the form that a scenario file has."""
        needed = sorted({part.digest for part in self.parts if part.is_needed})
        prefix = _BY_SHAPES if self._is_by_shapes else VERSION
        return prefix + ".".join(needed) if needed else None

    @property
    def _is_by_shapes(self) -> bool:
        return any(part.unknown is not None for part in self.parts)

    def is_comparable_with(self, expected: str) -> bool:
        """Return whether both runs had real values, or both went by shapes."""
        return not self.parts or self._is_by_shapes == expected.startswith(_BY_SHAPES)

    def differences(self, expected: str) -> list[FinalPart]:
        """Return the parts that are not the expected ones. Extra parts are allowed."""
        if expected.startswith(digest.VERSION):
            is_right = expected == self.first_version
            return [] if is_right else [FinalPart(None, "", "the result", is_needed=True)]
        places = {None, *(_place_of(part.digest) for part in self.parts)}
        wanted = {whole for whole in _digests_in(expected) if _place_of(whole) in places}
        if wanted <= {part.digest for part in self.parts}:
            return []
        usual = [part for part in self.parts if part.is_needed and not _place_of(part.digest)]
        compared, _ = self.placed_parts(expected)
        odd = [part for part in (*usual, *compared) if part.digest not in wanted]
        return odd or [FinalPart(None, "", "a part of the state that is missing", is_needed=True)]

    def placed_parts(self, expected: str) -> tuple[list[FinalPart], list[FinalPart]]:
        """Return the parts outside modules and optimizers that are compared, and then the rest."""
        places = set(map(_place_of, _digests_in(expected)))
        compared: list[FinalPart] = []
        rest: list[FinalPart] = []
        for part in self.parts:
            if place := _place_of(part.digest):
                (compared if place in places else rest).append(part)
        return compared, rest

    def starts_as(self, other: "Result", until_ns: float) -> bool:
        """Return whether the weights were the other run's at the first steps before a time."""
        theirs = {opening.place: opening.digest for opening in other.openings}
        early = (opening for opening in self.openings if opening.t_ns < until_ns)
        return all(theirs.get(own.place, own.digest) == own.digest for own in early)
