"""A run's final state as digests, and how it differs from a fault-free run's."""

from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from npu_async.faults import digest

VERSION = "v2-"
VERSIONS = (digest.VERSION, VERSION)
_AFTER_PLACE = "="
_BY_SHAPES = VERSION + "shapes."
_DOWNLOAD = "+"  # between a download's digest and how often the job has had it by then
_MAX_DOWNLOADS = 10_000  # that are expected, so that a scenario file can hold them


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


def downloads_in(expected: str) -> set[str]:
    """Return the digests of the downloads that a result is expected to have."""
    return {whole for whole in _digests_in(expected) if _DOWNLOAD in whole}


def expects_a_state(expected: str) -> bool:
    """Return whether anything but downloads is expected."""
    return _digests_in(expected) != downloads_in(expected)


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


class Download(Struct, array_like=True, frozen=True):
    """A digest of values that a process has read from its device."""

    digest: str
    t_ns: int
    source: str | None


class Result(Struct, frozen=True):
    """What a run ended with, for comparing it with another."""

    parts: tuple[FinalPart, ...] = ()
    first_version: str | None = None  # what a scenario file of version 1 expects
    openings: tuple[Opening, ...] = ()
    error: str | None = None  # the exception that ended a program which had no coordinator
    # Of a job that never trains, in any process. A recovery may repeat some or move them to another
    # rank, so another run only has to have each as often.
    downloads: tuple[Download, ...] = ()

    @property
    def expected(self) -> str | None:
        """What a run with faults has to end with, in the form that a scenario file has."""
        needed = sorted({part.digest for part in self.parts if part.is_needed})
        needed += list(self._counted_downloads())[-_MAX_DOWNLOADS:]
        prefix = _BY_SHAPES if self._is_by_shapes else VERSION
        return prefix + ".".join(needed) if needed else None

    def _counted_downloads(self) -> dict[str, Download]:
        """Return the downloads, each under a digest that says which of its equals it is."""
        counts: Counter[str] = Counter()
        counted = {}
        for download in self.downloads:
            counts[download.digest] += 1
            counted[f"{download.digest}{_DOWNLOAD}{counts[download.digest]}"] = download
        return counted

    def downloads_as(self, other: "Result", until_ns: float) -> bool:
        """Return whether the other run has had all that this one downloaded before a time."""
        early = (whole for whole, own in self._counted_downloads().items() if own.t_ns < until_ns)
        return other._counted_downloads().keys() >= set(early)

    def has_the_downloads_of(self, other: "Result") -> bool:
        """Return whether both runs have downloaded the same values, in whatever order."""
        return self._counted_downloads().keys() == other._counted_downloads().keys()

    def without_downloads(self) -> "Result":
        return replace(self, downloads=())

    def missing_downloads(self, expected: str) -> str | None:
        """Say which of the expected downloads this run lacks, if it lacks any."""
        wanted, own = downloads_in(expected), self._counted_downloads()
        if not (missing := wanted - own.keys()):
            return None
        share = f"{len(missing):,} of the {len(wanted):,}"
        text = f"{share} values that it read from the device never came"
        had = {whole.partition(_DOWNLOAD)[0] for whole in wanted}
        odd = (download.source for download in own.values() if download.digest not in had)
        source = next(filter(None, odd), None) if len(wanted) < _MAX_DOWNLOADS else None
        return f"{text}; the first other value was read at {source}" if source else text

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
        state = _digests_in(expected) - downloads_in(expected)
        wanted = {whole for whole in state if _place_of(whole) in places}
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
